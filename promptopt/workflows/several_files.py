"""`data.train=[a.csv,b.csv]`: several files, each read on its own, and joined by their columns' names."""

from collections.abc import Sequence
from dataclasses import replace

from promptopt.data.columns import find_column
from promptopt.data.limits import check_rows
from promptopt.data.records import reading_for
from promptopt.data.remarks import Remarks, listed
from promptopt.data.sources import Tables, read_source
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings


def joined_files(data: DataSettings, task: TaskSettings, slots: Sequence[str], remarks: Remarks) -> Tables:
    """One table for each split. Only the columns that all the training files have are kept."""
    assert isinstance(data.train, list)
    first, *later = data.train
    reading, alone = replace(reading_for(data, slots), remarks=remarks), dict.fromkeys(["dir", "root", "dev", "test"])
    tables = dict(read_source(data.model_copy(update={"train": first}), task, reading, None)[0])
    for name in later:
        for split, table in read_source(data.model_copy(update=alone | {"train": name}), task, reading, None)[
            0
        ].items():
            tables[split] = _joined(tables[split], table, len(slots) + 1) if split in tables else table
    return tables


def _joined(first: Table, second: Table, needed: int) -> Table:
    same = {column: other for column in first.columns if (other := find_column(second, column))}
    if len(same) < min(needed, len(first.columns)):
        raise UserError(
            f"{first.source} has the columns {listed(first.columns, 20)}, and {second.source} has "
            f"{listed(second.columns, 20)}. Give the text and the label the same names in each file of data.train."
        )
    source, parts = f"{first.source} and {second.source}", ((first, list(same)), (second, list(same.values())))
    rows = [row for table, columns in parts for row in zip(*map(table.cells, columns), strict=True)]
    check_rows(source, len(rows))
    numbers = [*first.numbers, *(f"{number} of {second.source}" for number in second.numbers)]
    nested = {column: second.nested[other] for column, other in same.items() if other in second.nested}
    return replace(
        first, source=source, columns=list(same), rows=rows, numbers=numbers, nested=nested | {**first.nested}
    )
