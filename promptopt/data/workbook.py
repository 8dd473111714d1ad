"""Excel workbooks."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

from promptopt.data.cells import cell_text
from promptopt.data.grid import read_grid
from promptopt.data.header import named_header
from promptopt.data.limits import check_size
from promptopt.data.quoting import Row
from promptopt.data.records import Reading, Records
from promptopt.data.remarks import listed, quoted
from promptopt.errors import UserError

# Excel stores control characters, such as the CR of a line break, as `_x000D_`.
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")


def read_workbook(stream: BinaryIO, source: str, reading: Reading) -> Records:
    import openpyxl

    try:
        with zipfile.ZipFile(stream) as archive:
            check_size(source, sum(member.file_size for member in archive.infolist()), unpacked=True)
        with warnings.catch_warnings():
            # They are about styles and extensions, which don't matter here.
            warnings.simplefilter("ignore")
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    except UserError:
        raise
    except Exception as error:
        raise _unreadable(source, error) from None
    starts = {
        sheet.title: start
        for sheet in book.worksheets
        if sheet.sheet_state == "visible" and (start := list(islice(_rows(sheet, source), 100)))
    }
    if not starts:
        return Records(source, [], iter(()))

    def promise(title: str) -> tuple[bool, bool]:
        start = starts[title]
        return named_header(start, reading) is not None, sum(row.filled > 1 for row in start) > 2

    title = max(starts, key=promise)
    if others := [other for other in starts if other != title]:
        reading.remarks.warnings.append(
            f"{source}: read the sheet {quoted(title)}, and not {listed(others)}. "
            "To use another, save it as a file of its own."
        )
    return read_grid(_rows(book[title], source), source, reading, delimited=False)


def _rows(sheet: Any, source: str) -> Iterator[Row]:
    # Some writers state too small a range, and the rows past it would be lost.
    sheet.reset_dimensions()
    try:
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            row = Row(number, [_text(value) for value in values])
            if row.filled:
                yield row
    except Exception as error:
        raise _unreadable(source, error) from None


def _text(value: object) -> str:
    return cell_text(_ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell_text(value)))


def _unreadable(source: str, error: Exception) -> UserError:
    return UserError(
        f"{source} cannot be read as an xlsx workbook ({error}). "
        "If it is a zip archive, unpack it; otherwise save it again as xlsx or CSV."
    )
