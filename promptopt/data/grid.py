"""Rows of cells, from a delimited file or a sheet, to records under their column names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from promptopt.data.header import find_header
from promptopt.data.quoting import Row
from promptopt.data.records import Reading, Record, Records, column_names
from promptopt.data.remarks import listed
from promptopt.errors import UserError

# The line that Markdown and database shells draw under a header.
_RULE = re.compile(r"[-:+ ]{6,}")


def read_grid(rows: Iterable[Row], source: str, reading: Reading, *, delimited: bool) -> Records:
    """In a `delimited` grid a cell too many shifts the rest. In a sheet it is a note in the margin."""
    rest = (row for row in rows if row.filled)
    sample = list(islice(rest, reading.sample_rows))
    if not sample:
        return Records(source, [], iter(()))
    index = find_header(sample, source, reading)
    header = [] if index is None else _trimmed(sample[index].cells)
    body = sample if index is None else sample[index + 1 :]
    if header and body and _RULE.fullmatch("".join(body[0].cells)):
        body = body[1:]
    width = max(len(header), _data_width(body, delimited))
    if delimited and index is not None and width > len(sample[index].cells):
        header, width = _short_header(sample[index], body, width)
    names = ["text"] if index is None and width == 1 else header
    columns = column_names(names + [""] * (width - len(names)))
    usual_length = Counter(len(row.cells) for row in body).most_common(1)[0][0] if body else width

    def records() -> Iterator[Record]:
        warned = False
        for row in chain(body, rest):
            cells = _trimmed(row.cells)
            if width > 1 and cells == header:
                reading.remarks.notes.append(f"{source}: skipped a repeat of the header in row {row.number}")
                continue
            # An unquoted comma can push an empty last cell out, and the others into the wrong columns.
            shifted = len(row.cells) > max(usual_length, width) and width > 2
            if delimited and (len(cells) > width or shifted):
                raise UserError(
                    f"{source}, row {row.number} has {len(row.cells)} cells where {width} are expected: "
                    f'{listed(row.cells, 4)}. Put quotes (") around a text that holds the separator, and '
                    "double the quotes inside it. If it is a further column, name it in the header."
                )
            if row.stray_quote and not warned:
                warned = True
                reading.remarks.warnings.append(
                    f'{source}, row {row.number} has a stray quote ("). Such quotes were kept as text.'
                )
            names = columns if len(cells) <= width else column_names(columns + [""] * (len(cells) - width))
            short = delimited and len(row.cells) < width
            yield Record(row.number, dict(zip(names, row.cells, strict=False)), short)

    return Records(source, columns, records(), has_header=index is not None)


def _data_width(body: Sequence[Row], delimited: bool) -> int:
    widths = sorted(len(_trimmed(row.cells)) for row in body) or [0]
    return widths[len(widths) // 2] if delimited else widths[-1]


def _short_header(header: Row, body: Sequence[Row], width: int) -> tuple[list[str], int]:
    """R leaves its first column, of row numbers, out of the header. Anything else is a row too long."""
    numbered = len({row.cells[0] for row in body if row.cells[0].isdigit()}) == len(body) > 1
    if numbered and width == len(header.cells) + 1:
        return ["", *header.cells], width
    return header.cells, len(header.cells)


def _trimmed(cells: Sequence[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return list(cells[:end])
