"""A whole table of text in memory, from a file or from a Python object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from promptopt.data.cells import cell_text, is_nested
from promptopt.data.limits import check_rows
from promptopt.data.records import Records, column_names
from promptopt.data.remarks import explained
from promptopt.errors import UserError


@dataclass(frozen=True)
class Table:
    """Rows of text under column names. For messages, `numbers` holds each row's place in `source`, in `unit`s."""

    source: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Sequence[int | str]
    unit: str = "row"
    has_header: bool = True
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for columns of class numbers
    nested: Mapping[str, int | str] = field(default_factory=dict)  # by column, the first row with a list or an object

    def cells(self, column: str, limit: int | None = None) -> list[str]:
        position = self.columns.index(column)
        return [row[position] for row in self.rows[:limit]]

    def place(self, index: int) -> str:
        return f"{self.source}, {self.unit} {self.numbers[index]}"

    def fields(self, index: int, columns: Mapping[str, str]) -> dict[str, str]:
        return {slot: self.rows[index][self.columns.index(column)] for slot, column in columns.items()}

    def check_flat(self, column: str, key: str) -> None:
        if number := self.nested.get(column):
            problem = f"{self.source}, {self.unit} {number}: {column!r} holds a list or an object, not one text"
            raise UserError(f"{problem}. Set {key} to another column, or to a path such as {column}.0.")


def collect(records: Records) -> Table:
    """Rows with nothing in them are left out."""
    columns, rows, numbers, nested = dict.fromkeys(records.columns), [], [], dict[str, int | str]()
    for number, cells in records.rows:
        columns |= dict.fromkeys(cells)
        nested = {column: number for column, value in cells.items() if is_nested(value)} | nested
        if any(map(str.strip, row := [cell_text(cells.get(column)) for column in columns])):
            rows.append(row)
            numbers.append(number)
            check_rows(records.source, len(rows))
    rows = [row + [""] * (len(columns) - len(row)) for row in rows]
    table = Table(records.source, list(columns), rows, numbers, records.unit, records.has_header)
    return replace(table, class_names=records.class_names, nested=nested)


def table_from(obj: Any, name: str) -> Table:
    """A pandas DataFrame, a `datasets.Dataset`, a dict of columns or a list of dicts. Rows count from 1."""
    if isinstance(obj, Table):
        return obj
    fix = "Pass a DataFrame, a Dataset (one split), a dict of equally long lists, or a list of dicts."
    with explained(f"{name} cannot be read as a table", fix):
        if hasattr(obj, "with_format") and not isinstance(obj, Mapping):
            check_rows(name, obj.num_rows)
            return replace(table_from(obj.with_format(None).to_dict(), name), class_names=class_names(obj.features))
        if not hasattr(obj, "items"):
            return collect(Records(name, [], enumerate(({str(k): v for k, v in row.items()} for row in obj), 1)))
        columns, lists = column_names(map(str, obj.keys())), [cells for _, cells in obj.items()]
        if any(isinstance(cells, str | bytes | Mapping | set) or hasattr(cells, "with_format") for cells in lists):
            raise TypeError("a column is not a list of cells")
        if len(set(map(len, lists := list(map(list, lists))))) > 1:
            raise ValueError(f"the columns differ in length: {dict(zip(columns, map(len, lists), strict=True))}")
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True))
        return collect(Records(name, columns, enumerate(rows, 1)))


def class_names(features: Mapping[str, Any] | None) -> dict[str, Sequence[str]]:
    """The names of each ClassLabel column among a data set's features."""
    return {column: kind.names for column, kind in (features or {}).items() if hasattr(kind, "int2str")}
