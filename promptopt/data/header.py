"""Finding the row of column names in a grid of cells, or that there is none."""

import re
from collections import Counter
from collections.abc import Sequence

from promptopt.data.cells import is_categorical, is_number, mean_words, tally, word_count
from promptopt.data.names import known_names, name_key
from promptopt.data.quoting import Row
from promptopt.data.records import Reading
from promptopt.data.remarks import counted, listed, quoted
from promptopt.errors import UserError

_SEARCHED_ROWS = 30


def find_header(rows: Sequence[Row], source: str, reading: Reading) -> int | None:
    """The header's index among the first rows of a file, none of them blank."""
    if reading.header is False:
        return None
    index = named_header(rows, reading)
    if index is None:
        index = _unnamed_header(rows, source, reading)
    if index:
        above = [" ".join(row.cells).strip() for row in rows[:index]]
        reading.remarks.warnings.append(
            f"{source}: skipped {counted(index, 'row')} above the header in row {rows[index].number}: "
            f"{listed(above, 3)}"
        )
    return index


def named_header(rows: Sequence[Row], reading: Reading) -> int | None:
    """The row with the most familiar names, unless taking it would pass over rows of data."""
    known = known_names(reading.names)
    narrowest = min(_usual_filled(rows), 2)
    best, best_score = None, 0
    for index, row in enumerate(rows[:_SEARCHED_ROWS]):
        # A label may be a familiar name too, such as `question`, but then it comes again.
        score = sum(name_key(cell) in known and not _recurs(row, column, rows) for column, cell in enumerate(row.cells))
        if score == 0 or score < best_score:
            continue
        if row.filled < narrowest:
            fits = index == 0 and len(row.cells) == len(rows[-1].cells) and not _has_header_below(rows)
        else:
            fits = score > 1 or all(above.filled < row.filled for above in rows[:index])
        if (fits and score > best_score) or (score == 1 and _ends_preamble(rows, index)):
            best, best_score = index, score
    return best


def looks_like_header(row: Row, below: Sequence[Row]) -> bool | None:
    """Compares a row with the columns under it. None when they do not tell."""
    if [cell.strip() for cell in row.cells] == [str(column) for column in range(max(len(row.cells), 2))]:
        return True  # pandas writes these for columns that have no names
    below = _others(row, below)
    # The columns in which the cell cannot be one of the values, and those in which it is only short.
    foreign = short = 0
    for column, cell in enumerate(row.cells):
        cells = _column(below, column)
        if not cell.strip() or not cells:
            continue
        if sum(map(is_number, cells)) >= 0.9 * len(cells):
            if is_number(cell):
                return False
            foreign += 1
        elif cell.strip().casefold() in tally(cells):
            return False
        elif is_categorical(cells):
            foreign += 1
        elif mean_words(cells) >= max(2 * word_count(cell), 3):
            short += 1
    if _are_names(row):
        return True if foreign or short else None
    # A survey's column names are whole questions.
    if foreign > 1:
        return True
    return None if foreign or short else False


def _unnamed_header(rows: Sequence[Row], source: str, reading: Reading) -> int | None:
    if all(row.filled == 1 for row in rows):
        return _lone_header(rows, source, reading)
    # One name may be missing, as it is above the index that pandas writes.
    narrowest = max(_usual_filled(rows) - 1, 2)
    wide = [index for index, row in enumerate(rows[:_SEARCHED_ROWS]) if row.filled >= narrowest] or [0]
    for index in wide[1:]:
        if _ends_preamble(rows, index):
            return index
    first = rows[wide[0]]
    verdict = reading.header or looks_like_header(first, rows[wide[0] + 1 :])
    if verdict is None:
        raise UserError(
            f"{source}: cannot tell whether row {first.number} ({listed(first.cells, 4)}) holds "
            "column names or data. Set data.header=true or data.header=false."
        )
    return wide[0] if verdict else None


def _lone_header(rows: Sequence[Row], source: str, reading: Reading) -> int | None:
    """With one column there is little to go on, and a row too many does less harm than a lost one."""
    name = "".join(rows[0].cells).strip()
    if reading.header or re.fullmatch(r"\w+_\w+", name):
        return 0
    if looks_like_header(rows[0], rows[1:]):
        reading.remarks.warnings.append(
            f"{source}: took {quoted(name)} for data. If it is the column's name, set data.header=true."
        )
    return None


def _ends_preamble(rows: Sequence[Row], index: int) -> bool:
    """The details of an export can be as wide as the table, but then a blank row sets them apart."""
    if index == 0 or rows[index].filled < 2:
        return False
    last = rows[index - 1]
    if rows[index].number <= last.number + 1 + sum(cell.count("\n") for cell in last.cells):
        return False
    below = rows[index + 1 :]
    has_data_above = any(_recurs(row, column, below) for row in rows[:index] for column in range(len(row.cells)))
    return not has_data_above and looks_like_header(rows[index], below) is True


def _has_header_below(rows: Sequence[Row]) -> bool:
    return len(rows) > 1 and rows[1].filled > 1 and looks_like_header(rows[1], rows[2:]) is True


def _recurs(row: Row, column: int, rows: Sequence[Row]) -> bool:
    cell = row.cells[column].strip()
    return any(other.strip() == cell for other in _column(_others(row, rows), column))


def _others(row: Row, rows: Sequence[Row]) -> list[Row]:
    """Joined files repeat their header, which does not make it data."""
    is_names = _are_names(row)
    return [other for other in rows if other is not row and not (is_names and other.cells == row.cells)]


def _are_names(row: Row) -> bool:
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    return all(0 < word_count(cell) <= 3 and cell[-1] not in ".!?。" for cell in cells)


def _usual_filled(rows: Sequence[Row]) -> int:
    counts = Counter(row.filled for row in rows)
    return max(counts, key=lambda filled: (counts[filled], filled))


def _column(rows: Sequence[Row], column: int) -> list[str]:
    return [row.cells[column] for row in rows if column < len(row.cells) and row.cells[column].strip()]
