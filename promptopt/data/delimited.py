"""Text files that are tables or plain lines: which of the two, and with what separator."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_high, mode

from promptopt.data.cells import is_categorical, is_number, tally
from promptopt.data.columns import known_names, name_key
from promptopt.data.grid import GridRow, looks_like_header, named_header, read_grid
from promptopt.data.remarks import quoted
from promptopt.data.table import MAX_FILE_BYTES, MAX_ROW_CHARS, Line, ReadOptions, Records, peek
from promptopt.errors import UserError

_SEPARATORS = "\t;|,"  # a tie goes to the earliest, which is the rarest in prose
_NO_SEPARATOR = "\x1f"  # no text holds this character, so a single column keeps its commas and loses its quoting
_FASTTEXT = re.compile(r"(?<!\S)__label__(\S+)(?: , )?")


@dataclass(frozen=True)
class _Dialect:
    """A way to split a file's lines into cells, with what it made of the first lines."""

    separator: str
    spaced: bool = False  # whether a space follows every separator, and so is no part of the cells
    rows: Sequence[GridRow] = ()
    header: int | None = None  # the row that holds familiar column names
    width: int = 0  # the usual number of cells
    regular: float = 0  # the share of rows of that width, in which one with a stray quote counts half
    labels: Collection[tuple[int, str]] = ()  # the position and the value of cells that look like labels


def read_delimited(lines: Iterator[Line], source: str, suffix: str, options: ReadOptions) -> Records:
    sample, lines = peek(lines, options.sample_rows)
    given = {"tab": "\t", "\\t": "\t", "space": " "}.get(str(options.separator), options.separator)
    if sample and (excel_hint := re.fullmatch(r'(?i)"?sep=([^" ])"?[,;\t]*\n', sample[0][1])):
        given = given or excel_hint[1]
        sample = sample[1:]
        next(lines)
        suffix = ".csv"
    texts = [text.strip() for _, text in sample if text.strip()]
    if 2 * sum(1 for text in texts if _FASTTEXT.search(text)) > len(texts):
        tagged = ((n, {"text": _FASTTEXT.sub("", text).strip(), "label": _FASTTEXT.findall(text)}) for n, text in lines)
        return Records(source, ["text", "label"], (row for row in tagged if any(row[1].values())), "line")
    if given and given not in _SEPARATORS and (rows := _split_at_label(texts, lines, given)):
        return read_grid(rows, source, options)
    tried = [dialect for separator in given or _SEPARATORS if (dialect := _try(sample, separator, options))]
    best = max(tried, key=lambda dialect: _rank(dialect, suffix, options), default=_Dialect(_NO_SEPARATOR))
    if options.labelled and not given and best.header is None and (best.regular < 0.9 or best.spaced):
        _check_unusual_separator(texts, source)
    is_table_file = options.labelled or suffix in (".csv", ".tsv", ".tab")
    names = known_names(options.names) if is_table_file else {"text", *map(name_key, options.names)}
    starts_with_name = options.header is not False and bool(texts) and name_key(texts[0]) in names
    if (given and best.regular > 0.5) or _is_table(best, is_table_file, starts_with_name, options):
        return read_grid(_split_rows(lines, best), source, options)
    if is_table_file or starts_with_name or options.header:
        return read_grid(_split_rows(lines, _Dialect(_NO_SEPARATOR)), source, options)
    return Records(source, ["text"], ((n, {"text": text[:-1]}) for n, text in lines if text.strip()), "line", False)


def read_single_quoted(lines: Iterator[Line], source: str, suffix: str, options: ReadOptions) -> Records:
    """The two kinds of quote change places while the cells are split."""
    swap = str.maketrans("'\"", "\"'")
    found = read_delimited(((number, text.translate(swap)) for number, text in lines), source, suffix, options)
    rows = ((n, {key.translate(swap): str(cell).translate(swap) for key, cell in row.items()}) for n, row in found.rows)
    return replace(found, columns=[name.translate(swap) for name in found.columns], rows=rows)


def _try(sample: Sequence[Line], separator: str, options: ReadOptions) -> _Dialect | None:
    rows = [row for row in _split_rows(iter(sample), _Dialect(separator)) if row.filled]
    if not (width := mode([len(row.cells) for row in rows if len(row.cells) > 1] or [0])):
        return None
    later = [cell for row in rows for cell in row.cells[1:] if cell]  # those that needed quotes may lack the space
    if spaced := {cell[0] for cell in later if cell[0] == " " or not {separator, '"'} & set(cell)} == {" "}:
        rows = [row for row in _split_rows(iter(sample), _Dialect(separator, spaced)) if row.filled]
        width = mode([len(row.cells) for row in rows if len(row.cells) > 1] or [width])
    header = None if options.header is False else named_header(rows, options)
    header = header if header is not None and len(rows[header].cells) > 1 else None
    whole = [row for row in rows if len(row.cells) == width]
    columns = enumerate(zip(*(row.cells for row in whole), strict=True))
    labels = {(n, cell) for n, cells in columns if is_categorical(cells[header is not None :]) for cell in tally(cells)}
    regular = sum(0.5 if row.stray_quote else 1 for row in whole) / len(rows[header or 0 :])
    return _Dialect(separator, spaced, rows, header, width, min(regular, 1), labels)


def _rank(dialect: _Dialect, suffix: str, options: ReadOptions) -> tuple[bool, bool, bool, bool, float]:
    """Two familiar column names settle the separator. One may be chance, as in the title `Reviews, March`."""
    header = [] if dialect.header is None else dialect.rows[dialect.header].cells
    familiar = len(known_names(options.names).intersection(map(name_key, header)))
    fits_suffix = suffix in (".tsv", ".tab") and dialect.separator == "\t" and dialect.regular > 0.5
    return familiar > 1, dialect.regular > 0.5, familiar > 0, fits_suffix, dialect.regular


def _is_table(dialect: _Dialect, is_table_file: bool, starts_with_name: bool, options: ReadOptions) -> bool:
    """Prose has commas too, so where plain lines are possible a table needs more than a separator."""
    if dialect.header is not None:
        names = dialect.rows[dialect.header].cells
        has_prose_commas = any(name.startswith(" ") for name in names[1:])
        is_tight = not (has_prose_commas or dialect.spaced)
        is_asked_for = not {"text", *map(name_key, options.names)}.isdisjoint(map(name_key, names))
        if options.labelled or (is_asked_for and is_tight):
            return True
        if dialect.regular > 0.5 and (is_asked_for or is_tight or (is_table_file and dialect.header == 0)):
            return dialect.header == 0 or not has_prose_commas
    if options.labelled or dialect.regular <= 0.5:
        return dialect.regular > 0.5
    whole = [row for row in dialect.rows if len(row.cells) == dialect.width]
    has_tabs = dialect.separator == "\t"
    has_header = options.header is None and not dialect.spaced and looks_like_header(whole[0], whole[1:]) is True
    if starts_with_name:
        return has_header
    if not is_table_file:
        return bool(options.header) or (has_tabs and dialect.regular == 1) or (has_header and dialect.regular >= 0.8)
    has_numbers = any(all(is_number(row.cells[end]) for row in whole[1:] or whole) for end in (0, -1))
    is_tight = not dialect.spaced and all(not row.cells[-1].startswith(" ") for row in whole)
    has_labels = bool(dialect.labels) and dialect.regular == 1 and len(whole) >= 8
    return any((options.header, has_tabs, has_header, has_numbers, is_tight, has_labels))


def _split_rows(lines: Iterator[Line], dialect: _Dialect) -> Iterator[GridRow]:
    """Rows by CSV's rules. Where those fail, the row's first line is read alone, and the others are read again."""
    csv.field_size_limit(MAX_FILE_BYTES)
    again: deque[Line] = deque()
    taken: list[Line] = []
    failures = []  # a bad line is reported only after the rows before it

    def texts(length: int = 0) -> Iterator[str]:
        try:
            while length <= 4 * MAX_ROW_CHARS and (line := again.popleft() if again else next(lines, None)):
                taken.append(line)
                length += len(line[1])
                yield line[1]
        except UserError as error:
            failures.append(error)

    while (cells := _parse(texts(), dialect.separator, dialect.spaced)) is not None or taken:
        if cells is not None and _is_one_row(cells, taken, dialect):
            yield GridRow(taken[0][0], cells)
        else:
            again.extendleft(reversed(taken[1:]))
            yield _single_line(taken[0], dialect)
        taken.clear()
    if failures:
        raise failures[0]


def _parse(texts: Iterable[str], separator: str, spaced: bool = False) -> list[str] | None:
    try:
        return next(csv.reader(texts, delimiter=separator, skipinitialspace=spaced, strict=True), None)
    except csv.Error:
        return None


def _single_line(line: Line, dialect: _Dialect) -> GridRow:
    """Spaces around a quoted cell are a slip of typing. Any other misplaced quote is part of the text."""
    number, text = line
    tight = re.sub(rf'" +(?={re.escape(dialect.separator)}|$)', '"', text)
    if (cells := _parse([tight], dialect.separator, spaced=True)) is not None:
        return GridRow(number, cells)
    cells = [_unquoted(cell.lstrip(" ") if dialect.spaced else cell) for cell in text[:-1].split(dialect.separator)]
    return GridRow(number, cells, stray_quote=True)


def _is_one_row(cells: list[str], lines: list[Line], dialect: _Dialect) -> bool:
    """Two stray quotes on different lines are valid CSV too, but would merge all the rows between them."""
    if len(lines) == 1:
        return dialect.width in (0, len(cells)) or '"' not in lines[0][1]
    rows = [_single_line(line, dialect).cells for line in lines if line[1].strip()]
    if len(rows[0]) < 2 or any(len(row) != (dialect.width or len(rows[0])) for row in rows):
        return True
    # Tabs are rare in text, and doubled quotes show that a CSV library wrote the file.
    if dialect.separator == "\t" and not any('""' in text for _, text in lines):
        return False
    labelled = [any((at, cell.strip().casefold()) in dialect.labels for at, cell in enumerate(row)) for row in rows]
    return not (labelled[0] and labelled[-1]) and sum(labelled) <= max(len(rows) / 2, 1)


def _unquoted(cell: str) -> str:
    return (_parse([cell.strip(" ")], _NO_SEPARATOR) or [cell])[0] if cell.lstrip(" ").startswith('"') else cell


def _split_at_label(sample: Sequence[str], lines: Iterator[Line], separator: str) -> Iterator[GridRow] | None:
    """Splits at the end where the labels are, since the text may hold the separator too. None for a CSV."""
    usual = median_high(counts := [text.count(separator) for text in sample] or [0])
    if usual == 0 or (len(separator) == 1 and separator != " " and (usual > 1 or 0 in counts)):
        return None
    first, last = ({text.split(separator)[end] for text in sample} for end in (0, -1))
    split = str.split if separator == " " or len(first) <= len(last) else str.rsplit
    most = 1 if usual == 1 or separator == " " else -1
    return (GridRow(n, [_unquoted(cell.strip()) for cell in split(text.strip(), separator, most)]) for n, text in lines)


def _check_unusual_separator(sample: Sequence[str], source: str) -> None:
    """Stops at a file whose labels stand beside a separator that is too doubtful to be guessed."""
    for separator in (" ", "@", ":::", "::", "~", "^", "#", " - ", ":"):
        # Any first word stands before a space, so there a label has to look like a code.
        shape = r"[-+]?\d+|[A-Z_]{2,}|\w+:\w+" if separator == " " else r"\w[\w ./:&+-]{0,30}"
        for end in (0,) if separator == " " else (0, -1):
            labels = [text.split(separator)[end].strip() for text in sample if separator in text]
            if sum(1 for each in labels if re.fullmatch(shape, each)) > 0.8 * len(sample) and is_categorical(labels):
                problem = f"{source} has a text and a label parted by {separator!r}, as in {quoted(sample[0], 80)}"
                raise UserError(f"{problem}. Set data.separator={'space' if separator == ' ' else repr(separator)}.")
