"""Lines to rows of cells, without letting a stray quote swallow the rows after it."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from promptopt.data.decoding import Line
from promptopt.data.limits import MAX_ROW_CHARS
from promptopt.errors import UserError


@dataclass(frozen=True)
class Dialect:
    separator: str
    # Whether a space follows every separator, and so is no part of the cells.
    spaced: bool = False
    # The usual number of cells, and the values that repeat in each label-like column, once they are known.
    width: int | None = None
    categories: Mapping[int, frozenset[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    number: int
    cells: list[str]
    stray_quote: bool = False

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def split_rows(lines: Iterable[Line], dialect: Dialect, source: str) -> Iterator[Row]:
    """Rows by CSV's rules, numbered by their first line. A quote that breaks the rules stays as text."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARS))
    rest = iter(lines)
    returned: deque[Line] = deque()

    def take() -> Line | None:
        return returned.popleft() if returned else next(rest, None)

    def continued(taken: list[Line]) -> Iterator[str]:
        yield taken[0][1]
        length = len(taken[0][1])
        while length <= MAX_ROW_CHARS and (line := take()):
            taken.append(line)
            length += len(line[1])
            yield line[1]

    while line := take():
        number, text = line
        if '"' not in text:
            cells = text[:-1].split(dialect.separator)
            yield Row(number, [cell.lstrip(" ") for cell in cells] if dialect.spaced else cells)
            continue
        taken = [line]
        reader = csv.reader(continued(taken), delimiter=dialect.separator, skipinitialspace=dialect.spaced, strict=True)
        try:
            row = Row(number, next(reader))
        except csv.Error:
            row = _split_line(line, dialect)
            if sum(len(text) for _, text in taken) > MAX_ROW_CHARS and not _is_whole(row, dialect):
                raise UserError(
                    f"{source}, line {number} opens a quote that is not closed within the limit of "
                    f"{MAX_ROW_CHARS:,} characters a row. Close the quote, or shorten the row."
                ) from None
        else:
            if len(taken) > 1 and not _are_separate_rows(taken, dialect, source):
                yield row
                continue
            if len(taken) > 1 or not _is_whole(row, dialect):
                row = _split_line(line, dialect)
        returned.extendleft(reversed(taken[1:]))
        yield row


def _split_line(line: Line, dialect: Dialect) -> Row:
    """One line alone. A cell is unquoted only if its quotes are in order, allowing for spaces around them."""
    separator = re.escape(dialect.separator)
    pattern = re.compile(rf' *+"((?:[^"]++|"")*+)" *+(?:{separator}|\n)|([^{separator}\n]*+)(?:{separator}|\n)')
    cells, stray = [], False
    for match in pattern.finditer(line[1]):
        inside, bare = match.groups()
        if inside is None:
            cells.append(bare.lstrip(" ") if dialect.spaced else bare)
            stray = stray or cells[-1].startswith('"')
        else:
            cells.append(inside.replace('""', '"'))
    return Row(line[0], cells, stray)


def _is_whole(row: Row, dialect: Dialect) -> bool:
    return dialect.width is None or len(row.cells) == dialect.width


def _are_separate_rows(lines: list[Line], dialect: Dialect, source: str) -> bool:
    """Whether a valid cell of several lines is really two stray quotes with whole rows between them."""
    rows = [_split_line(line, dialect) for line in lines if line[1].strip()]
    if len({len(row.cells) for row in rows}) > 1 or len(rows[0].cells) < 2 or not _is_whole(rows[0], dialect):
        return False
    if dialect.width is None:
        return dialect.separator == "\t"
    labelled = [
        any(row.cells[column].strip().casefold() in values for column, values in dialect.categories.items())
        for row in rows
    ]
    if labelled[0] and labelled[-1]:
        return True
    # Commas are common in text, so they prove nothing. A tab on every line does, unless doubled quotes
    # show that the file was written by CSV's rules.
    if dialect.separator != "\t" or any('""' in text for _, text in lines):
        return sum(labelled) > max(len(rows) / 2, 1)
    if len(rows) > 2 or not dialect.categories:
        return True
    raise UserError(
        f"{source}, lines {lines[0][0]} to {lines[-1][0]} are either two rows with stray quotes, or one row "
        'with a tab and a line break in a quoted cell. Remove the quotes (") or the tab.'
    )
