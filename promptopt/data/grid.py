"""Rows of cells, from a delimited file or a sheet: finding their header, and naming their columns by it."""

import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median_high, mode, multimode
from typing import Any, BinaryIO

from promptopt.data.cells import cell_text, is_categorical, is_number, mean_words, tally
from promptopt.data.columns import known_names, name_key
from promptopt.data.remarks import counted, explained, listed, quoted
from promptopt.data.table import (
    MAX_STORED_ROW,
    ReadOptions,
    Record,
    Records,
    check_length,
    check_size,
    column_names,
    peek,
)
from promptopt.errors import UserError

_SEARCHED_ROWS = 30
_EXTRA_HEADERS = 3
_FIX = 'Put quotes (") around a text that holds the separator or a line break, and name every column in the header.'
_SINGLE_QUOTES = f"If the file puts ' around its cells, set data.quote=single. Otherwise: {_FIX}"
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # Excel stores a control character, such as CR, as `_x000D_`


@dataclass(frozen=True)
class GridRow:
    """The cells of one row of a grid, before the columns have names."""

    number: int
    cells: list[str]
    stray_quote: bool = False

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def read_grid(rows: Iterable[GridRow], source: str, options: ReadOptions, *, delimited: bool = True) -> Records:
    """In a `delimited` grid a cell too many shifts the rest. In a sheet it is a note in the margin."""
    sample, rows = peek((row for row in rows if row.filled), options.sample_rows)
    index = _find_header(sample, source, options) if sample and options.header is not False else None
    top = [] if index is None else sample[index].cells
    start = 0 if index is None else index + 1
    if index:
        above = listed([" ".join(row.cells).strip() for row in sample[:index]], 3)
        options.remarks.warnings.append(f"{source}: skipped {counted(index, 'row')} above the header: {above}")
    if top and sample[start:] and re.fullmatch(r"[-:+ ]{6,}", "".join(sample[start].cells)):
        start += 1  # Markdown and database shells draw a line under the header
    if extra := _extra_headers(top, sample[start:]):
        more = f"{counted(extra, 'more header row')}, such as {listed(list(filter(None, sample[start].cells)), 3)}"
        options.remarks.notes.append(f"{source}: skipped {more}")
        start += extra
    header = _trimmed(top)
    body = sample[start:]
    width = max(len(header), (median_high if delimited else max)([len(_trimmed(row.cells)) for row in body] or [0]))
    if delimited and top and width > len(top):
        # R leaves its first column, of row numbers, out of the header.
        numbered = len({row.cells[0] for row in body if row.cells[0].isdigit()}) == len(body) > 1
        header = ["", *top] if numbered and width == len(top) + 1 else top
        width = len(header)
    columns = column_names(["text"] if not top and width == 1 else header + [""] * (width - len(header)))
    usual_length = mode([len(row.cells) for row in body] or [width])
    last_column = tally([row.cells[width - 1] for row in body if len(_trimmed(row.cells)) == width])

    def is_broken(row: GridRow, cells: list[str]) -> bool:
        """Whether an unquoted separator or line break has put cells into the wrong columns."""
        if len(cells) <= width:
            return len(row.cells) > max(usual_length, width) > 2 or (options.labelled and len(row.cells) == 1 < width)
        label, spilled = (last_column[cell.strip().casefold()] for cell in (cells[width - 1], cells[-1]))
        return len(cells) > (len(top) or usual_length) or (spilled > 0 and label == 0)

    def records() -> Iterator[Record]:
        oddities: dict[str, list[int]] = {}
        for row in islice(rows, start, None):
            cells = _trimmed(row.cells)
            if delimited and is_broken(row, cells):
                problem = f"row {row.number} has {counted(len(row.cells), 'cell')} where {width} are expected"
                fix = _SINGLE_QUOTES if any(cell.lstrip().startswith("'") for cell in cells) else _FIX
                raise UserError(f"{source}, {problem}: {listed(row.cells, 4)}. {fix}")
            for oddity, applies in (
                ('kept a stray quote (") as text', row.stray_quote),
                ("did not read the cells in unnamed columns", len(cells) > width),
                ("read missing cells as empty ones", delimited and options.labelled and len(row.cells) < width),
            ):
                if applies:
                    oddities.setdefault(oddity, []).append(row.number)
            if width == 1 or cells != header:  # files that were joined repeat their header
                yield row.number, dict(zip(columns, row.cells, strict=False))
        options.remarks.warnings.extend(f"{source}: {each} (row {listed(oddities[each])})" for each in oddities)

    return Records(source, columns, records(), has_header=bool(top))


def named_header(rows: Sequence[GridRow], options: ReadOptions) -> int | None:
    """The row with the most familiar names, unless taking it would pass over rows of data."""
    known = known_names(options.names)
    narrowest = min(max(multimode(row.filled for row in rows)), 2)
    best = None
    best_score = 0
    for index, row in enumerate(rows[:_SEARCHED_ROWS]):
        # A label may be a familiar name too, such as `question`, but then it comes again.
        score = sum(name_key(cell) in known and not _recurs(row, column, rows) for column, cell in enumerate(row.cells))
        if score == 0 or score < best_score:
            continue
        if row.filled < narrowest:
            is_title = len(rows) > 1 and rows[1].filled > 1 and looks_like_header(rows[1], rows[2:])
            fits = index == 0 and len(row.cells) == len(rows[-1].cells) and not is_title
        else:
            fits = score > 1 or all(above.filled < row.filled for above in rows[:index])
        if (fits and score > best_score) or (score == 1 and _ends_preamble(rows, index)):
            best = index
            best_score = score
    return best


def looks_like_header(row: GridRow, below: Sequence[GridRow]) -> bool | None:
    """Compares a row with the columns under it. None when they do not tell."""
    if [cell.strip() for cell in row.cells] == [str(column) for column in range(max(len(row.cells), 2))]:
        return True  # pandas writes these for columns that have no names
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


def _find_header(rows: Sequence[GridRow], source: str, options: ReadOptions) -> int | None:
    if (index := named_header(rows, options)) is not None:
        return index
    if all(row.filled == 1 for row in rows):
        # One column gives little to go on. Reading its name as a text does less harm than losing a text.
        if options.header or re.fullmatch(r"\w+_\w+", name := "".join(rows[0].cells).strip()):
            return 0
        if looks_like_header(rows[0], rows[1:]):
            options.remarks.warnings.append(f"{source}: took {quoted(name)} for data. If not, set data.header=true.")
        return None
    narrowest = max(max(multimode(row.filled for row in rows)) - 1, 2)  # pandas gives its index column no name
    first, *later = [index for index, row in enumerate(rows[:_SEARCHED_ROWS]) if row.filled >= narrowest] or [0]
    if index := next((index for index in later if _ends_preamble(rows, index)), None):
        return index
    if _extra_headers(rows[first].cells, rows[first + 1 :]) and _are_names(rows[first]):
        return first
    if (verdict := options.header or looks_like_header(rows[first], rows[first + 1 :])) is None:
        problem = f"cannot tell whether row {rows[first].number} ({listed(rows[first].cells, 4)}) holds column names"
        raise UserError(f"{source}: {problem} or data. Set data.header=true or data.header=false.")
    return first if verdict else None


def _extra_headers(top: Sequence[str], body: Sequence[GridRow]) -> int:
    """How many rows under the header describe the columns again, as in a survey's export."""
    below = body[_EXTRA_HEADERS:]

    def is_header(row: GridRow) -> bool:
        if all(re.fullmatch(r'\{"ImportId".*\}', cell) for cell in row.cells if cell):
            return True
        columns = [_other_cells(row, column, below) for column, cell in enumerate(row.cells) if cell.strip()]
        has_numbers = any(cells and all(map(is_number, cells)) for cells in columns)
        repeats_a_name = any(
            name and name_key(name) == name_key(cell) for name, cell in zip(top, row.cells, strict=False)
        )
        # SurveyMonkey leaves its second header empty above the ids and the dates.
        blanks = [_other_cells(row, column, below) for column, cell in enumerate(row.cells) if not cell.strip()]
        lacks_numbers = sum(len(cells) == len(below) and all(map(is_number, cells)) for cells in blanks) > 1
        return (repeats_a_name or lacks_numbers or (has_numbers and row.filled > 2)) and looks_like_header(
            row, below
        ) is True

    found = [at for at, row in enumerate(body[:_EXTRA_HEADERS], 1) if len(top) > 1 and below[3:] and is_header(row)]
    # A row of data may stand before the repeated header of a joined file.
    is_run = found == list(range(1, len(found) + 1)) or "ImportId" in "".join(body[found[-1] - 1].cells)
    return found[-1] if found and is_run else 0


def _ends_preamble(rows: Sequence[GridRow], index: int) -> bool:
    """Whether this row is a header that a blank row sets apart from details above it, such as an export's date."""
    row = rows[index]
    last = rows[index - 1]
    below = rows[index + 1 :]
    if index == 0 or row.filled < 2 or row.number <= last.number + 1 + "".join(last.cells).count("\n"):
        return False
    has_data_above = any(_recurs(above, at, below) for above in rows[:index] for at in range(len(above.cells)))
    return not has_data_above and looks_like_header(row, below) is True


def _recurs(row: GridRow, column: int, rows: Sequence[GridRow]) -> bool:
    return row.cells[column].strip() in map(str.strip, _other_cells(row, column, rows))


def _other_cells(row: GridRow, column: int, rows: Sequence[GridRow]) -> list[str]:
    """The column's filled cells in the other rows. Joined files repeat their header, so such copies don't count."""
    is_names = _are_names(row)
    others = (other.cells for other in rows if other is not row and not (is_names and other.cells == row.cells))
    return [cells[column] for cells in others if column < len(cells) and cells[column].strip()]


def _are_names(row: GridRow) -> bool:
    return all(0 < mean_words([cell]) <= 3 and cell[-1] not in ".!?。" for cell in map(str.strip, row.cells) if cell)


def _trimmed(cells: Sequence[str]) -> list[str]:
    return list(cells[: max((end for end, cell in enumerate(cells, 1) if cell.strip()), default=0)])


def read_workbook(stream: BinaryIO, source: str, options: ReadOptions) -> Records:
    """Reads the first visible sheet that has a familiar header, or else the first that holds a table."""
    import openpyxl

    failure = f"{source} cannot be read as xlsx", "If it is a zip archive, unpack it. Otherwise save it again."

    def rows(sheet: Any) -> Iterator[GridRow]:
        sheet.reset_dimensions()  # some writers state too small a range, and the rows past it would be lost
        with explained(*failure):
            for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
                check_length(f"{source}, row {number}", sum(len(value) for value in values if isinstance(value, str)))
                cells = (_ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell_text(value)) for value in values)
                if (row := GridRow(number, list(map(cell_text, cells)))).filled:
                    yield row

    # openpyxl warns about styles and extensions, which don't matter here.
    with explained(*failure), warnings.catch_warnings(action="ignore"), zipfile.ZipFile(stream) as archive:
        check_size(source, sum(member.file_size for member in archive.infolist()), unpacked=True)
        for member in (archive.open(name) for name in archive.namelist() if name.endswith(".xml")):
            # openpyxl would hold a cell of any length in memory, several times over.
            while chunk := member.read(MAX_STORED_ROW):
                check_length(f"A cell of {source}", 0 if b"<" in chunk else len(chunk))
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    merits = {
        sheet.title: (named_header(start, options) is not None, sum(row.filled > 1 for row in start) > 2)
        for sheet in book.worksheets
        if sheet.sheet_state == "visible" and (start := list(islice(rows(sheet), 100)))
    }
    title = max(merits, key=merits.__getitem__, default=None)
    if others := [other for other in merits if other != title]:
        options.remarks.warnings.append(f"{source}: read the sheet {title!r}, and not {listed(others)}")
    return read_grid(rows(book[title]) if title else (), source, options, delimited=False)
