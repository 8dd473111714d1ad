"""Lines as rows of cells, parsed by the `csv` module."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from promptopt.data.header import Row
from promptopt.data.limits import MAX_FILE_BYTES, MAX_ROW_CHARS, check_length
from promptopt.data.lines import Line
from promptopt.errors import UserError


@dataclass(frozen=True)
class Dialect:
    """How a file separates its cells, and what its rows usually look like once that is known."""

    separator: str
    # Whether a space follows every separator, and so is no part of the cells.
    spaced: bool = False
    width: int | None = None
    # The position and the value of cells that look like labels.
    labels: Collection[tuple[int, str]] = ()


def split_rows(lines: Iterator[Line], dialect: Dialect, source: str) -> Iterator[Row]:
    """Rows, numbered by their first line. A line whose quotes break CSV's rules is split at every separator."""
    csv.field_size_limit(MAX_FILE_BYTES)
    returned: deque[Line] = deque()
    taken: list[Line] = []
    failures: list[UserError] = []

    def texts() -> Iterator[str]:
        length = 0
        try:
            while length <= MAX_ROW_CHARS and (line := returned.popleft() if returned else next(lines, None)):
                taken.append(line)
                length += len(line[1])
                yield line[1]
        except UserError as error:
            failures.append(error)  # it is raised after the rows before it

    while (cells := _parse(texts(), dialect.separator, dialect.spaced)) is not None or taken:
        if cells is not None and _is_one_row(cells, taken, dialect):
            yield Row(taken[0][0], cells)
        else:
            row = _single_line(taken[0], dialect)
            if len(row.cells) != (dialect.width or len(row.cells)):
                check_length(f"{source}, line {row.number}", sum(len(text) for _, text in taken))
            returned.extendleft(reversed(taken[1:]))
            yield row
        taken.clear()
    if failures:
        raise failures[0]


def unquoted(cell: str) -> str:
    return (_parse([cell.strip(" ")], "\x1f") or [cell])[0] if cell.lstrip(" ").startswith('"') else cell


def _parse(texts: Iterable[str], separator: str, spaced: bool = False) -> list[str] | None:
    try:
        return next(csv.reader(texts, delimiter=separator, skipinitialspace=spaced, strict=True), None)
    except csv.Error:
        return None


def _single_line(line: Line, dialect: Dialect) -> Row:
    """Spaces around a quoted cell are a slip of typing. Any other misplaced quote is part of the text."""
    number, text = line
    tight = re.sub(rf'" +(?={re.escape(dialect.separator)}|$)', '"', text)
    if (cells := _parse([tight], dialect.separator, spaced=True)) is not None:
        return Row(number, cells)
    cells = [unquoted(cell.lstrip(" ") if dialect.spaced else cell) for cell in text[:-1].split(dialect.separator)]
    return Row(number, cells, stray_quote=True)


def _is_one_row(cells: list[str], lines: list[Line], dialect: Dialect) -> bool:
    """Two stray quotes on different lines are valid CSV too, but would merge all the rows between them."""
    if len(lines) == 1:
        return dialect.width in (None, len(cells)) or '"' not in lines[0][1]
    rows = [_single_line(line, dialect).cells for line in lines if line[1].strip()]
    if len(rows[0]) < 2 or any(len(row) != (dialect.width or len(rows[0])) for row in rows):
        return True
    # Tabs are rare in text, and doubled quotes show that a CSV library wrote the file.
    if dialect.separator == "\t" and not any('""' in text for _, text in lines):
        return False
    labelled = [any((at, cell.strip().casefold()) in dialect.labels for at, cell in enumerate(row)) for row in rows]
    return not (labelled[0] and labelled[-1]) and sum(labelled) <= max(len(rows) / 2, 1)
