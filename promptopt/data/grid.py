"""Rows of cells, from a delimited file or a sheet, as records under their column names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from promptopt.data.cells import tally
from promptopt.data.header import Row, find_header
from promptopt.data.records import Reading, Record, Records, column_names, peek
from promptopt.data.remarks import listed
from promptopt.errors import UserError

# The line that Markdown and database shells draw under a header.
_RULE = re.compile(r"[-:+ ]{6,}")
_FIX = 'Put quotes (") around a text that holds the separator. If it is a further column, name it in the header.'


def read_grid(rows: Iterable[Row], source: str, reading: Reading, *, delimited: bool = True) -> Records:
    """In a `delimited` grid a cell too many shifts the rest. In a sheet it is a note in the margin."""
    sample, rows = peek((row for row in rows if row.filled), reading.sample_rows)
    if not sample:
        return Records(source, [], iter(()))
    index = find_header(sample, source, reading)
    top, start = ([], 0) if index is None else (sample[index].cells, index + 1)
    start += bool(top and sample[start:] and _RULE.fullmatch("".join(sample[start].cells)))
    header, body = _trimmed(top), sample[start:]
    widths = sorted(len(_trimmed(row.cells)) for row in body) or [0]
    width = max(len(header), widths[len(widths) // 2] if delimited else widths[-1])
    if delimited and top and width > len(top):
        # R leaves its first column, of row numbers, out of the header.
        numbered = len({row.cells[0] for row in body if row.cells[0].isdigit()}) == len(body) > 1
        header = ["", *top] if numbered and width == len(top) + 1 else top
        width = len(header)
    columns = column_names(["text"] if not top and width == 1 else header + [""] * (width - len(header)))
    usual_length = Counter(len(row.cells) for row in body).most_common(1)[0][0] if body else width
    last_column = tally([row.cells[width - 1] for row in body if len(_trimmed(row.cells)) == width])

    def is_shifted(row: Row, cells: list[str]) -> bool:
        """Whether an unquoted separator has pushed cells into the wrong columns."""
        if len(cells) <= width:
            return len(row.cells) > max(usual_length, width) and width > 2
        label, spilled = (last_column[cell.strip().casefold()] for cell in (cells[width - 1], cells[-1]))
        return len(cells) > (len(top) or usual_length) or (spilled > 0 and label == 0)

    def records() -> Iterator[Record]:
        strays, spills = [], []
        for row in islice(rows, start, None):
            cells = _trimmed(row.cells)
            if width > 1 and cells == header:
                reading.remarks.note(f"{source}: skipped a repeat of the header in row {row.number}")
                continue
            if delimited and is_shifted(row, cells):
                problem = f"{source}, row {row.number} has {len(row.cells)} cells where {width} are expected"
                raise UserError(f"{problem}: {listed(row.cells, 4)}. {_FIX}")
            strays += [row.number] * row.stray_quote
            spills += [row.number] * (len(cells) > width)
            yield row.number, dict(zip(columns, row.cells, strict=False))
        if strays:
            reading.remarks.warn(f'{source}, row {strays[0]} has a stray quote ("). Such quotes were kept as text.')
        if spills:
            reading.remarks.warn(f"{source}: did not read cells in unnamed columns (row {listed(spills)}). {_FIX}")

    return Records(source, columns, records(), has_header=bool(top), delimited=delimited)


def _trimmed(cells: Sequence[str]) -> list[str]:
    return list(cells[: max((end for end, cell in enumerate(cells, 1) if cell.strip()), default=0)])
