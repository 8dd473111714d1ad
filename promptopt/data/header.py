"""Finding the row of column names in a grid of cells, or that there is none."""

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
        # A label may be a familiar name too, such as `question`, but then it comes again below.
        score = sum(
            name_key(cell) in known
            and not any(other.cells != row.cells for other in _rows_with(rows, column, cell))
            for column, cell in enumerate(row.cells)
        )
        narrower_above = all(above.filled < row.filled for above in rows[:index])
        follows_gap = index > 0 and row.number > rows[index - 1].number + 1 and _are_names(row)
        if score > best_score and (
            (row.filled >= narrowest and (score > 1 or narrower_above or (follows_gap and narrowest > 1)))
            or (index == 0 and len(row.cells) == len(rows[-1].cells) and not _has_header_below(rows))
        ):
            best, best_score = index, score
    return best


def looks_like_header(row: Row, below: Sequence[Row]) -> bool | None:
    """Compares a row with the columns under it. None when they do not tell."""
    if [cell.strip() for cell in row.cells] == [str(column) for column in range(max(len(row.cells), 2))]:
        return True  # pandas writes these for columns that have no names
    stands_out = False
    for column, cell in enumerate(row.cells):
        cells = _column(below, column)
        if not cell.strip() or not cells:
            continue
        if sum(map(is_number, cells)) >= 0.9 * len(cells):
            if is_number(cell):
                return False
            stands_out = True
        elif cell.strip().casefold() in tally(cells):
            return False
        elif is_categorical(cells) or mean_words(cells) >= max(2 * word_count(cell), 3):
            stands_out = True
    if _are_names(row):
        return True if stands_out else None
    return None if stands_out else False


def _unnamed_header(rows: Sequence[Row], source: str, reading: Reading) -> int | None:
    width = _usual_filled(rows)
    wide = [
        index
        for index, row in enumerate(rows[:_SEARCHED_ROWS])
        if row.filled >= max(width - 1, min(width, 2))
    ]
    first = wide[0] if wide else 0
    # Details of an export can be as wide as the table, but a blank row then sets them apart.
    for index in wide[1:]:
        if looks_like_header(rows[index - 1], rows[index + 1 :]) is False and width > 2:
            break
        if rows[index].number > rows[index - 1].number + 1 and width > 1:
            above_is_data = any(_shares_category(row, rows[index + 1 :]) for row in rows[:index])
            if not above_is_data and looks_like_header(rows[index], rows[index + 1 :]):
                return index
    verdict = reading.header or looks_like_header(rows[first], rows[first + 1 :])
    if verdict is None:
        raise UserError(
            f"{source}: cannot tell whether row {rows[first].number} ({listed(rows[first].cells, 4)}) holds "
            "column names or data. Set data.header=true or data.header=false."
        )
    if verdict and width == 1 and not reading.header:
        reading.remarks.warnings.append(
            f"{source}: took {quoted(' '.join(rows[first].cells))} for a column name. "
            "If it is data, set data.header=false."
        )
    return first if verdict else None


def _has_header_below(rows: Sequence[Row]) -> bool:
    return len(rows) > 1 and rows[1].filled > 1 and looks_like_header(rows[1], rows[2:]) is True


def _shares_category(row: Row, below: Sequence[Row]) -> bool:
    return any(cell.strip() and _rows_with(below, column, cell) for column, cell in enumerate(row.cells))


def _are_names(row: Row) -> bool:
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    return all(0 < word_count(cell) <= 3 and cell[-1] not in ".!?。" for cell in cells)


def _usual_filled(rows: Sequence[Row]) -> int:
    counts = Counter(row.filled for row in rows)
    return max(counts, key=lambda filled: (counts[filled], filled))


def _column(rows: Sequence[Row], column: int) -> list[str]:
    return [row.cells[column] for row in rows if column < len(row.cells) and row.cells[column].strip()]


def _rows_with(rows: Sequence[Row], column: int, cell: str) -> list[Row]:
    return [row for row in rows if column < len(row.cells) and row.cells[column].strip() == cell.strip()]
