"""Finding the row of column names in a grid of cells, or that there is none."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from promptopt.data.cells import is_categorical, is_number, mean_words, tally, word_count
from promptopt.data.names import known_names, name_key
from promptopt.data.records import Reading
from promptopt.data.remarks import counted, listed, quoted
from promptopt.errors import UserError

_SEARCHED_ROWS = 30


@dataclass(frozen=True)
class Row:
    """The cells of one row of a grid, before the columns have names."""

    number: int
    cells: list[str]
    stray_quote: bool = False

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def find_header(rows: Sequence[Row], source: str, reading: Reading) -> int | None:
    """The header's index among the first rows of a file, none of them blank."""
    if reading.header is False:
        return None
    if (index := named_header(rows, reading)) is None:
        index = _unfamiliar_header(rows, source, reading)
    if index:
        above = listed([" ".join(row.cells).strip() for row in rows[:index]], 3)
        skipped = f"skipped {counted(index, 'row')} above the header in row {rows[index].number}"
        reading.remarks.warn(f"{source}: {skipped}: {above}")
    return index


def named_header(rows: Sequence[Row], reading: Reading) -> int | None:
    """The row with the most familiar names, unless taking it would pass over rows of data."""
    known, narrowest = known_names(reading.names), min(_usual_filled(rows), 2)
    best, best_score = None, 0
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
            best, best_score = index, score
    return best


def looks_like_header(row: Row, below: Sequence[Row]) -> bool | None:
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
        elif mean_words(cells) >= max(2 * word_count(cell), 3):
            short += 1
    if _are_names(row):
        return True if foreign or short else None
    # A survey's column names are whole questions, so long cells can still be a header.
    return True if foreign > 1 else None if foreign or short else False


def _unfamiliar_header(rows: Sequence[Row], source: str, reading: Reading) -> int | None:
    if all(row.filled == 1 for row in rows):
        # One column gives little to go on. Reading its name as a text does less harm than losing a text.
        if reading.header or re.fullmatch(r"\w+_\w+", name := "".join(rows[0].cells).strip()):
            return 0
        if looks_like_header(rows[0], rows[1:]):
            fix = "If it is the column's name, set data.header=true."
            reading.remarks.warn(f"{source}: took {quoted(name)} for data. {fix}")
        return None
    # One name may be missing, as it is above the index that pandas writes.
    narrowest = max(_usual_filled(rows) - 1, 2)
    first, *later = [index for index, row in enumerate(rows[:_SEARCHED_ROWS]) if row.filled >= narrowest] or [0]
    if index := next((index for index in later if _ends_preamble(rows, index)), None):
        return index
    if (verdict := reading.header or looks_like_header(rows[first], rows[first + 1 :])) is None:
        problem = f"cannot tell whether row {rows[first].number} ({listed(rows[first].cells, 4)}) holds column names"
        raise UserError(f"{source}: {problem} or data. Set data.header=true or data.header=false.")
    return first if verdict else None


def _ends_preamble(rows: Sequence[Row], index: int) -> bool:
    """Whether this row is a header that a blank row sets apart from details above it, such as an export's date."""
    row, last, below = rows[index], rows[index - 1], rows[index + 1 :]
    if index == 0 or row.filled < 2 or row.number <= last.number + 1 + "".join(last.cells).count("\n"):
        return False
    has_data_above = any(_recurs(above, at, below) for above in rows[:index] for at in range(len(above.cells)))
    return not has_data_above and looks_like_header(row, below) is True


def _recurs(row: Row, column: int, rows: Sequence[Row]) -> bool:
    return row.cells[column].strip() in map(str.strip, _other_cells(row, column, rows))


def _other_cells(row: Row, column: int, rows: Sequence[Row]) -> list[str]:
    """The column's filled cells in the other rows. Joined files repeat their header, so such copies don't count."""
    is_names = _are_names(row)
    others = (other.cells for other in rows if other is not row and not (is_names and other.cells == row.cells))
    return [cells[column] for cells in others if column < len(cells) and cells[column].strip()]


def _are_names(row: Row) -> bool:
    return all(0 < word_count(cell) <= 3 and cell[-1] not in ".!?。" for cell in map(str.strip, row.cells) if cell)


def _usual_filled(rows: Sequence[Row]) -> int:
    counts = Counter(row.filled for row in rows)
    return max(counts, key=lambda filled: (counts[filled], filled))
