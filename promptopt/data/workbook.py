"""Excel workbooks."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

from promptopt.data.cells import cell_text
from promptopt.data.grid import read_grid
from promptopt.data.header import Row, named_header
from promptopt.data.limits import check_size
from promptopt.data.records import Reading, Records
from promptopt.data.remarks import explained, listed, quoted

# Excel stores control characters, such as the CR of a line break, as `_x000D_`.
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")


def read_workbook(stream: BinaryIO, source: str, reading: Reading) -> Records:
    """Reads the first visible sheet that has a familiar header, or else the first that holds a table."""
    import openpyxl

    failure = f"{source} cannot be read as xlsx", "If it is a zip archive, unpack it. Otherwise save it again."

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some writers state too small a range, and the rows past it would be lost
        with explained(*failure):
            for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
                cells = (_ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell_text(value)) for value in values)
                if (row := Row(number, list(map(cell_text, cells)))).filled:
                    yield row

    # openpyxl warns about styles and extensions, which don't matter here.
    with explained(*failure), warnings.catch_warnings(action="ignore"), zipfile.ZipFile(stream) as archive:
        check_size(source, sum(member.file_size for member in archive.infolist()), unpacked=True)
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    merits = {
        sheet.title: (named_header(start, reading) is not None, sum(row.filled > 1 for row in start) > 2)
        for sheet in book.worksheets
        if sheet.sheet_state == "visible" and (start := list(islice(rows(sheet), 100)))
    }
    title = max(merits, key=merits.__getitem__, default=None)
    if others := [other for other in merits if other != title]:
        fix = "To use another, save it as a file of its own."
        reading.remarks.warn(f"{source}: read the sheet {quoted(str(title))}, and not {listed(others)}. {fix}")
    return read_grid(rows(book[title]) if title else (), source, reading, delimited=False)
