"""The two formats that are not text: Parquet and Excel workbooks."""

import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

from promptopt.data.cells import cell_text
from promptopt.data.grid import Row, named_header, read_grid
from promptopt.data.limits import check_rows, check_size
from promptopt.data.records import Reading, Record, Records, column_names
from promptopt.data.remarks import explained, listed

_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # Excel stores a control character, such as CR, as `_x000D_`


def read_parquet(stream: BinaryIO, source: str, reading: Reading) -> Records:
    import pyarrow.parquet

    failure = f"{source} cannot be read as Parquet", "Write or download it again."
    with explained(*failure):
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns, names = column_names(file.schema_arrow.names), {}
    if reading.labelled:
        check_rows(source, file.metadata.num_rows)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(source, sum(group.total_byte_size for group in groups), unpacked=True)
    with suppress(TypeError, KeyError, ValueError, AttributeError):
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        names = {column: list(map(str, kind["names"])) for column, kind in features.items() if "names" in kind}

    def records() -> Iterator[Record]:
        with explained(*failure):
            batches = file.iter_batches(batch_size=512, use_threads=False)
            rows = (row for batch in batches for row in zip(*(each.to_pylist() for each in batch.columns), strict=True))
            yield from enumerate((dict(zip(columns, row, strict=True)) for row in rows), 1)

    return Records(source, columns, records(), class_names=names)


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
        reading.remarks.warnings.append(f"{source}: read the sheet {title!r}, and not {listed(others)}")
    return read_grid(rows(book[title]) if title else (), source, reading, delimited=False)
