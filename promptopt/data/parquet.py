"""Parquet files, with the class names that `datasets` stores in them."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from promptopt.data.limits import check_rows, check_size
from promptopt.data.records import Reading, Record, Records, column_names
from promptopt.errors import UserError


def read_parquet(stream: BinaryIO, source: str, reading: Reading) -> Records:
    import pyarrow
    import pyarrow.parquet

    failures = (pyarrow.ArrowException, OSError, ValueError, OverflowError)
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        schema = file.schema_arrow
    except failures as error:
        raise _unreadable(source, error) from None
    if reading.labelled:
        check_rows(source, file.metadata.num_rows)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(source, sum(group.total_byte_size for group in groups), unpacked=True)
    columns = column_names(schema.names)

    def records() -> Iterator[Record]:
        number = 0
        try:
            for batch in file.iter_batches(batch_size=512, use_threads=False):
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    yield Record(number, dict(zip(columns, values, strict=True)))
        except failures as error:
            raise _unreadable(source, error) from None

    return Records(source, columns, records(), class_names=_class_names(schema))


def _class_names(schema: Any) -> dict[str, list[str]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: [str(name) for name in feature["names"]]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _unreadable(source: str, error: Exception) -> UserError:
    return UserError(f"{source} cannot be read as Parquet ({str(error).strip()}). Write or download it again.")
