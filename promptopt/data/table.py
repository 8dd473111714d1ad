"""A whole table of text in memory, from a file or from a Python object."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from promptopt.data.cells import cell_text, is_nested
from promptopt.data.limits import check_length, check_rows
from promptopt.data.records import Record, Records, column_names
from promptopt.errors import UserError


@dataclass(frozen=True)
class Table:
    """`numbers` holds each row's number in `source`, counted in `unit`s, for messages."""

    source: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Sequence[int]
    unit: str = "row"
    has_header: bool = True
    # For columns of class numbers, the name of each number.
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # For columns that hold lists or objects, the index of the first such row.
    nested: Mapping[str, int] = field(default_factory=dict)
    # For rows that had too few cells, by index, how many they had.
    short: Mapping[int, int] = field(default_factory=dict)

    def cells(self, column: str, limit: int | None = None) -> list[str]:
        position = self.columns.index(column)
        return [row[position] for row in self.rows[:limit]]

    def place(self, index: int) -> str:
        return f"{self.source}, {self.unit} {self.numbers[index]}"


def collect(records: Records) -> Table:
    """Rows with nothing in them are left out."""
    columns = dict.fromkeys(records.columns)
    rows: list[list[str]] = []
    numbers: list[int] = []
    nested: dict[str, int] = {}
    short: dict[int, int] = {}
    for record in records.rows:
        for column, value in record.cells.items():
            columns.setdefault(column)
            if is_nested(value):
                nested.setdefault(column, len(rows))
        row = [cell_text(record.cells.get(column)) for column in columns]
        if not any(cell.strip() for cell in row):
            continue
        check_length(f"{records.source}, {records.unit} {record.number}", sum(map(len, row)))
        check_rows(records.source, len(rows) + 1)
        if record.short:
            short[len(rows)] = len(record.cells)
        rows.append(row)
        numbers.append(record.number)
    for row in rows:
        row.extend([""] * (len(columns) - len(row)))
    return Table(
        records.source,
        list(columns),
        rows,
        numbers,
        records.unit,
        records.has_header,
        records.class_names,
        nested,
        short,
    )


def table_from(obj: Any, name: str) -> Table:
    """A pandas DataFrame, a `datasets.Dataset`, a dict of columns or a list of dicts. Rows count from 1."""
    if isinstance(obj, Table):
        return obj
    if isinstance(obj, Mapping):
        return _from_columns(list(obj), list(obj.values()), name)
    if hasattr(obj, "features") and hasattr(obj, "num_rows") and not hasattr(obj, "iloc"):
        check_rows(name, obj.num_rows)
        columns = obj.with_format(None).to_dict()
        return _from_columns(list(columns), list(columns.values()), name, class_names(obj.features))
    if hasattr(obj, "iloc") and hasattr(obj, "columns"):
        check_rows(name, len(obj))
        values = [obj.iloc[:, position].tolist() for position in range(len(obj.columns))]
        return _from_columns(list(obj.columns), values, name)
    if isinstance(obj, str | bytes) or not isinstance(obj, Iterable):
        raise UserError(
            f"{name} is a {type(obj).__name__}. Pass a DataFrame, a Dataset, a dict of columns or a list of dicts."
        )
    return collect(Records(name, [], (_record(number, row, name) for number, row in enumerate(obj, 1))))


def class_names(features: Mapping[str, Any] | None) -> dict[str, Sequence[str]]:
    """The names of each ClassLabel column among a data set's features."""
    return {column: kind.names for column, kind in (features or {}).items() if hasattr(kind, "int2str")}


def _record(number: int, row: object, name: str) -> Record:
    if not isinstance(row, Mapping):
        raise UserError(
            f"{name}, row {number} is a {type(row).__name__}. Pass dicts, with keys such as text and label."
        )
    return Record(number, {str(key): value for key, value in row.items()})


def _from_columns(
    keys: Sequence[object], values: Sequence[Any], name: str, names: Mapping[str, Sequence[str]] | None = None
) -> Table:
    columns = column_names(map(str, keys))
    for column, cells in zip(columns, values, strict=True):
        if hasattr(cells, "num_rows"):
            raise UserError(f"{name} holds several splits. Pass one of them, such as {name}[{column!r}].")
        if isinstance(cells, str | bytes | Mapping | set) or not isinstance(cells, Iterable):
            raise UserError(f"{name}: the column {column!r} is a {type(cells).__name__}. Pass a list of cells.")
    lists = [list(cells) for cells in values]
    if len({len(cells) for cells in lists}) > 1:
        lengths = ", ".join(f"{column!r} has {len(cells)}" for column, cells in zip(columns, lists, strict=True))
        raise UserError(f"{name}: the columns differ in length ({lengths}). Give each a value a row.")
    rows = (
        Record(number, dict(zip(columns, row, strict=True))) for number, row in enumerate(zip(*lists, strict=True), 1)
    )
    return collect(Records(name, columns, rows, class_names=names or {}))
