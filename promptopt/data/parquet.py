"""Parquet files, with the class names that `datasets` stores in them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from promptopt.data.limits import check_rows, check_size
from promptopt.data.records import Reading, Record, Records, column_names
from promptopt.data.remarks import explained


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
