"""A grid of cells becomes rows: splitting a text file's lines into cells, and finding the header of any grid."""

import csv
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from statistics import median_high, mode, multimode

from promptopt.data.columns import FAMILIAR_NAMES, is_categorical, is_number, mean_words, name_key, tally
from promptopt.data.examples import counted, listed, quoted
from promptopt.data.table import MAX_FILE_BYTES, MAX_ROW_CHARS, Line, ReadOptions, Table, TableRow, column_names, peek
from promptopt.errors import UserError

SAMPLE_ROWS = {True: 1000, False: 100}  # This many rows decide the layout of labelled data, and of streamed input.
_SEARCHED_ROWS = 30
_EXTRA_HEADERS = 3
_SEPARATORS = "\t;|,"  # A tie goes to the earliest, which is the rarest in prose.
_NO_SEPARATOR = "\x1f"  # No text holds this character, so a single column keeps its commas and loses its quoting.


@dataclass(frozen=True)
class GridRow:
    """The cells of one row, before the columns have names."""

    number: int
    cells: list[str]
    stray_quote: bool = False

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def read_grid(rows: Iterable[GridRow], table: Table, *, delimited: bool = True) -> Iterator[TableRow]:
    """In a `delimited` grid a cell too many shifts the rest. In a sheet it is a note in the margin."""
    labelled = table.options.labelled
    sample, rows = peek((row for row in rows if row.filled), SAMPLE_ROWS[labelled])
    top, start = _header(sample, table)
    header = _trimmed(top)
    body = [row.cells for row in sample[start:]]
    width = max(len(header), (median_high if delimited else max)([len(_trimmed(cells)) for cells in body] or [0]))
    if delimited and top and width > len(top):
        # R leaves its first column, of row numbers, out of the header.
        is_numbered = len({cells[0] for cells in body if cells[0].isdigit()}) == len(body) > 1
        header = ["", *top] if is_numbered else top
        width = len(header)
    table.has_header = bool(top)
    table.columns = column_names(["text"] if not top and width == 1 else header + [""] * (width - len(header)))
    usual_length = mode(map(len, body)) if body else width
    last_column = tally([cells[width - 1] for cells in body if len(_trimmed(cells)) == width])

    def is_shifted(row: GridRow, cells: list[str]) -> bool:
        """Tell whether an unquoted separator or line break has put cells into the wrong columns."""
        if len(cells) <= width:
            return len(row.cells) > max(usual_length, width) > 2 or (labelled and len(row.cells) == 1 < width)
        label, spilled = (last_column[cell.strip().casefold()] for cell in (cells[width - 1], cells[-1]))
        return len(cells) > (len(top) or usual_length) or (spilled > 0 and label == 0)

    oddities = defaultdict(list)
    for row in islice(rows, start, None):
        cells = _trimmed(row.cells)
        if delimited and is_shifted(row, cells):
            problem = f"row {row.number} has {counted(len(row.cells), 'cell')} where {width} are expected"
            fix = 'Put quotes (") around a text that holds the separator or a line break, and name every column.'
            if any(cell.lstrip().startswith("'") for cell in cells):
                fix += " If the file puts ' around its cells, set data.quote=single."
            raise UserError(f"{table.source}, {problem}: {listed(row.cells, 4)}. {fix}")
        if row.stray_quote:
            oddities['kept a stray quote (") as text'].append(row.number)
        if len(cells) > width:
            oddities["did not read the cells in unnamed columns"].append(row.number)
        if delimited and labelled and len(row.cells) < width:
            oddities["read missing cells as empty ones"].append(row.number)
        if width == 1 or cells != header:  # Files that were joined repeat their header.
            yield TableRow(row.number, dict(zip(table.columns, row.cells, strict=False)))
    for oddity, numbers in oddities.items():
        table.warn(oddity, numbers)


def _header(rows: Sequence[GridRow], table: Table) -> tuple[list[str], int]:
    """Return the header's cells, which are none if there is no header, and the index of the first row of data."""
    if not rows or table.options.data.header is False:
        return [], 0
    index, familiar = table_start(rows, table.options)
    top, *body = rows[index:]
    extra = _extra_headers(top, body)
    verdict: bool | None
    if familiar or table.options.data.header:
        verdict = True
    elif all(row.filled == 1 for row in rows):
        # One column gives little to go on. Reading its name as a text does less harm than losing a text.
        name = "".join(top.cells).strip()
        verdict = name.isidentifier() and "_" in name
        if not verdict and _is_header(top, body):
            table.warn(f"took {quoted(name)} for data. If it is a column name, set data.header=true.")
    else:
        verdict = bool(extra and _are_names(top)) or _is_header(top, body)
    if verdict is None:
        problem = f"cannot tell whether row {top.number} ({listed(top.cells, 4)}) holds column names or data"
        raise UserError(f"{table.source}: {problem}. Set data.header=true or data.header=false.")
    if not verdict:
        return [], 0
    if above := [" ".join(row.cells).strip() for row in rows[:index]]:
        table.warn(f"skipped {counted(index, 'row')} above the header: {listed(above, 3)}")
    if extra:
        table.note(f"skipped {counted(extra, 'more header row')}, such as {listed([*filter(None, body[0].cells)], 3)}")
    return top.cells, index + 1 + extra


def table_start(rows: Sequence[GridRow], options: ReadOptions) -> tuple[int, int]:
    """Return the index of the first row under any title, and how many familiar column names that row has."""
    known = FAMILIAR_NAMES.union(map(name_key, options.names))
    # A label may be a familiar name too, such as `question`, but then it comes again.
    scores = [
        sum(name_key(cell) in known and not _recurs(row, column, rows) for column, cell in enumerate(row.cells))
        for row in rows[:_SEARCHED_ROWS]
    ]
    if max(scores) > 1:
        return scores.index(max(scores)), max(scores)
    usual = max(multimode(row.filled for row in rows))
    # A header may leave a column unnamed, as pandas does with its index.
    first, *later = [at for at in range(len(scores)) if usual > 1 and rows[at].filled >= max(usual - 1, 2)] or [0]
    first = next((at for at in later if _ends_preamble(rows, at)), first)
    if scores[first]:
        return first, 1
    # One familiar name is enough in a row that is wider than all above it, unless that row is a title.
    for at, row in enumerate(rows[:_SEARCHED_ROWS]):
        if scores[at] and all(above.filled < row.filled for above in rows[:at]):
            is_padded = len(row.cells) == len(rows[-1].cells)
            if row.filled >= min(usual, 2) or (is_padded and not _is_header(rows[first], rows[first + 1 :])):
                return at, 1
    return first, 0


def _is_header(row: GridRow, below: Sequence[GridRow]) -> bool | None:
    """Compare a row with the columns under it. The result is None when they do not tell."""
    if [cell.strip() for cell in row.cells] == [str(column) for column in range(max(len(row.cells), 2))]:
        return True  # pandas writes these for columns that have no names.
    # Count the cells that cannot be a value of their column, and those that are only shorter than its values.
    foreign = short = 0
    for column, cell in enumerate(row.cells):
        if not cell.strip() or not (cells := _other_cells(row, column, below)):
            continue
        is_numeric = sum(map(is_number, cells)) >= 0.9 * len(cells)
        if is_number(cell) if is_numeric else cell.strip().casefold() in tally(cells):
            return False
        if is_numeric or is_categorical(cells):
            foreign += 1
        elif mean_words(cells) >= max(2 * mean_words([cell]), 3):
            short += 1
    if _are_names(row):
        return True if foreign or short else None
    # A survey's column names are whole questions, so long cells can still be a header.
    return True if foreign > 1 else None if foreign or short else False


def _extra_headers(top: GridRow, body: Sequence[GridRow]) -> int:
    """Count the rows under the header that hold no data: a rule, or a survey's second set of column names."""
    below = body[_EXTRA_HEADERS:]

    def is_extra(row: GridRow) -> bool:
        if re.fullmatch(r"[-:+ ]{6,}", "".join(row.cells)):
            return True
        columns = (_other_cells(row, column, below) for column, cell in enumerate(row.cells) if not is_number(cell))
        missing_numbers = sum(len(cells) == len(below) and all(map(is_number, cells)) for cells in columns)
        names = zip(map(name_key, top.cells), map(name_key, row.cells), strict=False)
        repeats = any(name and name == cell for name, cell in names)
        is_odd = repeats or missing_numbers > (0 if row.filled > 2 else 1)
        return len(top.cells) > 1 and len(below) > 3 and is_odd and _is_header(row, below) is True

    # Qualtrics marks the last of its header rows.
    marked = [at for at, row in enumerate(body[:_EXTRA_HEADERS], 1) if row.cells[0].startswith('{"ImportId"')]
    return marked[0] if marked else len(list(takewhile(is_extra, body[:_EXTRA_HEADERS])))


def _ends_preamble(rows: Sequence[GridRow], index: int) -> bool:
    """Tell whether a blank row sets a header apart from details above it, such as an export's date."""
    last, row, *below = rows[index - 1 :]
    if row.number <= last.number + 1 + "".join(last.cells).count("\n"):
        return False
    has_data_above = any(_recurs(above, at, below) for above in rows[:index] for at in range(len(above.cells)))
    return not has_data_above and _is_header(row, below) is True


def _recurs(row: GridRow, column: int, rows: Sequence[GridRow]) -> bool:
    return row.cells[column].strip() in map(str.strip, _other_cells(row, column, rows))


def _other_cells(row: GridRow, column: int, rows: Sequence[GridRow]) -> list[str]:
    """Return the column's filled cells in the other rows, less the copies of a header that joined files have."""
    is_names = _are_names(row)
    others = (other.cells for other in rows if other is not row and not (is_names and other.cells == row.cells))
    return [cells[column] for cells in others if column < len(cells) and cells[column].strip()]


def _are_names(row: GridRow) -> bool:
    return all(0 < mean_words([cell]) <= 3 and cell[-1] not in ".!?。" for cell in map(str.strip, row.cells) if cell)


def _trimmed(cells: Sequence[str]) -> list[str]:
    return list(cells[: max((end for end, cell in enumerate(cells, 1) if cell.strip()), default=0)])


def read_delimited(lines: Iterator[Line], table: Table, suffix: str) -> Iterator[TableRow]:
    """Read a text file as a table with the separator that fits it best, or else as one text a line."""
    options = table.options
    data = options.data
    sample, lines = peek(lines, SAMPLE_ROWS[options.labelled])
    given = {"tab": "\t", "\\t": "\t", "space": " "}.get(str(data.separator), data.separator)
    if sample and (excel_hint := re.fullmatch(r'(?i)"?sep=([^" ])"?[,;\t]*\n', sample[0][1])):
        given = given or excel_hint[1]
        sample = sample[1:]
        next(lines)
    texts = [text.strip() for _, text in sample if text.strip()]
    single = _Dialect(_NO_SEPARATOR, [], options)
    if given and given not in _SEPARATORS and (split := _split_at_label(texts, lines, given, single)):
        return read_grid(split, table)
    tried = [_Dialect(separator, sample, options) for separator in given or _SEPARATORS]
    best = max((each for each in tried if each.width), key=lambda each: each.rank(suffix), default=single)
    if options.labelled and not (given or best.familiar) and (best.regular < 0.9 or best.spaced):
        _check_unusual_separator(texts, table.source)
    is_table_file = options.labelled or bool(data.header) or suffix in (".csv", ".tsv", ".tab")
    names = {"text", *map(name_key, options.names), *(FAMILIAR_NAMES if is_table_file else ())}
    starts_with_name = data.header is not False and bool(texts) and name_key(texts[0]) in names
    if (given and best.regular > 0.5) or best.is_table(is_table_file, starts_with_name):
        return read_grid(best.split(lines), table)
    if is_table_file or starts_with_name:
        return read_grid(single.split(lines), table)
    table.unit = "line"
    table.has_header = False
    return (TableRow(number, {"text": text[:-1]}) for number, text in lines if text.strip())


class _Dialect:
    """A way to split lines into cells, and how well it fits a sample of them."""

    def __init__(self, separator: str, sample: Sequence[Line], options: ReadOptions) -> None:
        self.separator = separator
        self.options = options
        self.quote = "'" if options.data.quote == "single" else '"'
        self.width = 0  # the usual number of cells
        self.labels: set[tuple[int, str]] = set()  # the position and the value of cells that look like labels
        self.spaced = False  # whether a space follows every separator, and so is no part of the cells
        rows = [row for row in self.split(iter(sample)) if row.filled]
        later = [cell for row in rows for cell in row.cells[1:] if cell]  # Those that needed quotes may lack the space.
        if {cell[0] for cell in later if cell[0] == " " or not {separator, self.quote} & set(cell)} == {" "}:
            self.spaced = True
            rows = [row for row in self.split(iter(sample)) if row.filled]
        self.width = mode([len(row.cells) for row in rows if len(row.cells) > 1] or [0])
        self.whole = [row for row in rows if len(row.cells) == self.width]
        start, familiar = table_start(rows, options) if self.width and options.data.header is not False else (0, 0)
        self.header = rows[start].cells if familiar and len(rows[start].cells) > 1 else []
        self.is_titled = start > 0
        self.familiar = familiar if self.header else 0  # how many of the header's names are familiar
        for position, cells in enumerate(zip(*(row.cells for row in self.whole), strict=True)):
            if is_categorical(cells[bool(self.header) :]):
                self.labels |= {(position, cell) for cell in tally(cells)}
        # This is the share of rows that have the usual width, in which one with a stray quote counts half.
        good = sum(0.5 if row.stray_quote else 1 for row in self.whole)
        self.regular = min(good / max(len(rows[start:] if self.header else rows), 1), 1)

    def rank(self, suffix: str) -> tuple[bool, bool, bool, bool, float]:
        """Two familiar column names settle the separator. One may be chance, as in the title `Reviews, March`."""
        fits_suffix = suffix in (".tsv", ".tab") and self.separator == "\t" and self.regular > 0.5
        return self.familiar > 1, self.regular > 0.5, self.familiar > 0, fits_suffix, self.regular

    def is_table(self, is_table_file: bool, starts_with_name: bool) -> bool:
        """Prose has commas too, so where plain lines are possible a table needs more than a separator."""
        if self.options.labelled:
            return bool(self.header) or self.regular > 0.5
        is_asked_for = not {"text", *map(name_key, self.options.names)}.isdisjoint(map(name_key, self.header))
        ends = self.header[1:] or [row.cells[-1] for row in self.whole]
        is_tight = not self.spaced and not any(cell.startswith(" ") for cell in ends)
        if self.regular <= 0.5:
            return is_asked_for and is_tight
        if self.header and (is_asked_for or is_tight or (is_table_file and not self.is_titled)):
            return True
        first, *rest = self.whole
        has_header = self.options.data.header is None and not self.spaced and _is_header(first, rest) is True
        has_tabs = self.separator == "\t"
        if starts_with_name:
            return has_header
        if not is_table_file:
            return (has_tabs and self.regular == 1) or (has_header and self.regular >= 0.8)
        has_numbers = any(all(is_number(row.cells[end]) for row in rest or [first]) for end in (0, -1))
        has_labels = bool(self.labels) and self.regular == 1 and len(self.whole) >= 8
        return any((self.options.data.header, has_tabs, has_header, has_numbers, is_tight, has_labels))

    def split(self, lines: Iterator[Line]) -> Iterator[GridRow]:
        """Yield rows by CSV's rules. Where those fail, the row's first line is read alone, and the others again."""
        csv.field_size_limit(MAX_FILE_BYTES)
        again: deque[Line] = deque()
        taken: list[Line] = []
        failures = []  # A bad line is reported only after the rows before it.

        def texts(length: int = 0) -> Iterator[str]:
            try:
                while length <= 4 * MAX_ROW_CHARS and (line := again.popleft() if again else next(lines, None)):
                    taken.append(line)
                    length += len(line[1])
                    yield line[1]
            except UserError as error:
                failures.append(error)

        while (cells := self._parse(texts(), self.spaced)) is not None or taken:
            if cells is not None and self._is_one_row(cells, taken):
                yield GridRow(taken[0][0], cells)
            else:
                again.extendleft(reversed(taken[1:]))
                yield self._single_line(*taken[0])
            taken.clear()
        if failures:
            raise failures[0]

    def unquoted(self, cell: str) -> str:
        return (self._parse([cell.strip(" ")]) or [cell])[0] if cell.lstrip(" ").startswith(self.quote) else cell

    def _parse(self, texts: Iterable[str], spaced: bool = False) -> list[str] | None:
        reader = csv.reader(texts, delimiter=self.separator, quotechar=self.quote, skipinitialspace=spaced, strict=True)
        try:
            return next(reader, None)
        except csv.Error:
            return None

    def _single_line(self, number: int, text: str) -> GridRow:
        """Spaces around a quoted cell are a slip of typing. Any other misplaced quote is part of the text."""
        tight = re.sub(rf"{self.quote} +(?={re.escape(self.separator)}|$)", self.quote, text)
        if (cells := self._parse([tight], spaced=True)) is not None:
            return GridRow(number, cells)
        cells = [self.unquoted(cell.lstrip(" ") if self.spaced else cell) for cell in text[:-1].split(self.separator)]
        return GridRow(number, cells, stray_quote=True)

    def _is_one_row(self, cells: list[str], lines: list[Line]) -> bool:
        """Two stray quotes on different lines are valid CSV too, but would merge all the rows between them."""
        if len(lines) == 1:
            return self.width in (0, len(cells)) or self.quote not in lines[0][1]
        rows = [self._single_line(*line).cells for line in lines if line[1].strip()]
        if len(rows[0]) < 2 or any(len(row) != (self.width or len(rows[0])) for row in rows):
            return True
        # Tabs are rare in text, and doubled quotes show that a CSV library wrote the file.
        if self.separator == "\t" and not any(2 * self.quote in text for _, text in lines):
            return False
        labelled = [any((at, cell.strip().casefold()) in self.labels for at, cell in enumerate(row)) for row in rows]
        return not (labelled[0] and labelled[-1]) and sum(labelled) <= max(len(rows) / 2, 1)


def _split_at_label(
    sample: Sequence[str], lines: Iterator[Line], separator: str, single: _Dialect
) -> Iterator[GridRow] | None:
    """Split at the end where the labels are, since the text may hold the separator too. A CSV gives None."""
    usual = median_high(counts := [text.count(separator) for text in sample] or [0])
    if usual == 0 or (len(separator) == 1 and separator != " " and (usual > 1 or 0 in counts)):
        return None
    first, last = ({text.split(separator)[end] for text in sample} for end in (0, -1))
    split = str.split if separator == " " or len(first) <= len(last) else str.rsplit
    most = 1 if usual == 1 or separator == " " else -1
    parts = ((number, split(text.strip(), separator, most)) for number, text in lines)
    return (GridRow(number, [single.unquoted(cell.strip()) for cell in cells]) for number, cells in parts)


def _check_unusual_separator(sample: Sequence[str], source: str) -> None:
    """Stop at a file whose labels stand beside a separator that is too doubtful to be guessed."""
    for separator in (" ", "@", ":::", "::", "~", "^", "#", " - ", ":"):
        # Any first word stands before a space, so there a label has to look like a code.
        shape = r"[-+]?\d+|[A-Z_]{2,}|\w+:\w+" if separator == " " else r"\w[\w ./:&+-]{0,30}"
        for end in (0,) if separator == " " else (0, -1):
            labels = [text.split(separator)[end].strip() for text in sample if separator in text]
            if sum(1 for each in labels if re.fullmatch(shape, each)) > 0.8 * len(sample) and is_categorical(labels):
                problem = f"{source} has a text and a label parted by {separator!r}, as in {quoted(sample[0], 80)}"
                raise UserError(f"{problem}. Set data.separator={'space' if separator == ' ' else repr(separator)}.")
