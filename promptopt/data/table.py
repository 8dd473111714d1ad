"""A whole table of text in memory, from a file or from a Python object."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from promptopt.data.cells import cell_text, is_nested
from promptopt.data.limits import check_rows
from promptopt.data.records import Records, column_names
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
    # For columns of class numbers, the name of each number.
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # For columns that hold lists or objects, which are kept as JSON, the number of the first such row.
    nested: Mapping[str, int | str] = field(default_factory=dict)
    # For rows that had too few cells, by number, how many they had.
    short: Mapping[int | str, int] = field(default_factory=dict)

    def cells(self, column: str, limit: int | None = None) -> list[str]:
        position = self.columns.index(column)
        return [row[position] for row in self.rows[:limit]]

    def place(self, index: int) -> str:
        return f"{self.source}, {self.unit} {self.numbers[index]}"

    def fields(self, index: int, columns: Mapping[str, str]) -> dict[str, str]:
        return {slot: self.rows[index][self.columns.index(column)] for slot, column in columns.items()}

    def check_flat(self, column: str, key: str) -> None:
        if column in self.nested:
            place = f"{self.source}, {self.unit} {self.nested[column]}"
            raise UserError(
                f"{place}: {column!r} holds a list or an object, not one text. Set {key} to a path into it."
            )

    def only(self, indices: Sequence[int]) -> "Table":
        return replace(self, rows=[self.rows[at] for at in indices], numbers=[self.numbers[at] for at in indices])


def collect(records: Records) -> Table:
    """Rows with nothing in them are left out."""
    columns = dict.fromkeys(records.columns)
    rows: list[list[str]] = []
    numbers, short = [], {}
    nested: dict[str, int | str] = {}
    for number, cells in records.rows:
        columns |= dict.fromkeys(cells)
        nested = {column: number for column, value in cells.items() if is_nested(value)} | nested
        row = [cell_text(cells.get(column)) for column in columns]
        if any(map(str.strip, row)):
            rows.append(row)
            numbers.append(number)
            check_rows(records.source, len(rows))
            if records.delimited and len(cells) < len(columns):
                short[number] = len(cells)
    for row in rows:
        row.extend([""] * (len(columns) - len(row)))
    table = Table(records.source, list(columns), rows, numbers, records.unit, records.has_header)
    return replace(table, class_names=records.class_names, nested=nested, short=short)


def table_from(obj: Any, name: str) -> Table:
    """A pandas DataFrame, a `datasets.Dataset`, a dict of columns or a list of dicts. Rows count from 1."""
    if isinstance(obj, Table):
        return obj
    if hasattr(obj, "iloc") and hasattr(obj, "columns"):
        return _from_columns([(key, cells.tolist()) for key, cells in obj.items()], name)
    if isinstance(obj, Mapping):
        return _from_columns(list(obj.items()), name)
    if hasattr(obj, "features") and hasattr(obj, "num_rows"):
        check_rows(name, obj.num_rows)
        return replace(table_from(obj.with_format(None).to_dict(), name), class_names=class_names(obj.features))
    rows = list(obj) if isinstance(obj, Iterable) and not isinstance(obj, str | bytes) else [obj]
    if strange := [type(row).__name__ for row in rows if not isinstance(row, Mapping)]:
        fix = "Pass a DataFrame, a Dataset, a dict of columns or a list of dicts with keys such as text and label."
        raise UserError(f"{name} holds a {strange[0]}. {fix}")
    return collect(Records(name, [], enumerate(({str(key): row[key] for key in row} for row in rows), 1)))


def class_names(features: Mapping[str, Any] | None) -> dict[str, Sequence[str]]:
    """The names of each ClassLabel column among a data set's features."""
    return {column: kind.names for column, kind in (features or {}).items() if hasattr(kind, "int2str")}


def _from_columns(pairs: Sequence[tuple[object, Any]], name: str) -> Table:
    lists = {}
    for column, (_, cells) in zip(column_names(str(key) for key, _ in pairs), pairs, strict=True):
        if hasattr(cells, "num_rows"):
            raise UserError(f"{name} holds several splits. Pass one of them, such as {name}[{column!r}].")
        if isinstance(cells, str | bytes | Mapping | set) or not isinstance(cells, Iterable):
            raise UserError(f"{name}: the column {column!r} is a {type(cells).__name__}. Pass a list of cells.")
        lists[column] = list(cells)
    if len(set(map(len, lists.values()))) > 1:
        lengths = ", ".join(f"{column!r} has {len(cells)}" for column, cells in lists.items())
        raise UserError(f"{name}: the columns differ in length ({lengths}). Give each a value a row.")
    rows = (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))
    return collect(Records(name, list(lists), enumerate(rows, 1)))
