"""Rows under column names, as a stream of records or as a whole table, and the limits on their size."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from typing import Any

from promptopt.data.cells import cell_text, is_nested
from promptopt.data.remarks import Remarks, explained
from promptopt.errors import UserError
from promptopt.settings import DataSettings

MAX_FILE_BYTES = 250_000_000
MAX_ROWS = 1_000_000
MAX_ROW_CHARS = 1_000_000
MAX_STORED_ROW = 16 * MAX_ROW_CHARS  # With its escapes, a legal row takes less room than this in any file.
MAX_CLASSES = 200
MAX_UNPACKED_BYTES = 1_000_000_000  # an xlsx or Parquet file of a legal size can unpack to many times that
_FIX = "Save a sample of its rows: a few thousand are plenty to learn a prompt."
Line = tuple[int, str]  # a line of text with its number
Record = tuple[int | str, dict[str, Any]]  # a row's number (or its file's name), and its cells by column


def check_size(source: str, size: int, *, unpacked: bool = False) -> None:
    limit = MAX_UNPACKED_BYTES if unpacked else MAX_FILE_BYTES
    verb = "unpacks to" if unpacked else "is"
    if size > limit:
        raise UserError(f"{source} {verb} {size / 1e6:,.0f} MB, over the limit of {limit / 1e6:,.0f} MB. {_FIX}")


def check_rows(source: str, count: int) -> None:
    if count > MAX_ROWS:
        raise UserError(f"{source} has more rows than the limit of {MAX_ROWS:,}. {_FIX}")


def check_length(place: str, length: int) -> None:
    if length > MAX_ROW_CHARS:
        raise UserError(f"{place} is longer than the limit of {MAX_ROW_CHARS:,} characters. Shorten or remove it.")


@dataclass(frozen=True)
class ReadOptions:
    """What the caller knows about a file before it is opened."""

    header: bool | None = None
    encoding: str | None = None
    names: Sequence[str] = ()  # the columns and paths that the user or the template asks for
    labelled: bool = True  # input that needs no label may be plain lines, and of any size
    sample_rows: int = 1000  # how many rows decide the separator and the header
    remarks: Remarks = field(default_factory=Remarks)
    separator: str | None = None
    single_quotes: bool = False


@dataclass(frozen=True)
class Records:
    """The rows of one source, read as they are asked for. Later JSON records may have more than `columns`."""

    source: str
    columns: Sequence[str]
    rows: Iterator[Record]
    unit: str = "row"
    has_header: bool = True
    is_json: bool = False
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)


def read_options(data: DataSettings, names: Iterable[str | None], *, labelled: bool = True) -> ReadOptions:
    wanted = [name for name in (data.text, data.label, *names) if name]
    layout = (data.separator, data.quote == "single")
    return ReadOptions(data.header, data.encoding, wanted, labelled, 1000 if labelled else 100, Remarks(), *layout)


def peek(items: Iterator[Any], most: int) -> tuple[list[Any], Iterator[Any]]:
    """The first few items, and an iterator over all. A mistake among them is raised only when it is reached."""
    sample = []
    length = 0
    try:
        for item in islice(items, most):
            sample.append(item)
            if (length := length + len(str(item))) > 4 * MAX_ROW_CHARS:
                break
    except UserError as error:
        items = map(_throw, [error]) if sample else _throw(error)
    return sample, chain(sample, items)


def _throw(error: UserError) -> Any:
    raise error


def column_names(header: Iterable[str]) -> list[str]:
    """Distinct names, so that no column hides another: `column3` for a blank, `text (2)` for a repeat."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        base = cell.strip() or f"column{position}"
        names[next(name for name in chain([base], (f"{base} ({n})" for n in count(2))) if name not in names)] = None
    return list(names)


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

    def only(self, kept: Sequence[int]) -> "Table":
        return replace(self, rows=[self.rows[at] for at in kept], numbers=[self.numbers[at] for at in kept])

    def check_flat(self, column: str, key: str) -> None:
        if number := self.nested.get(column):
            problem = f"{self.source}, {self.unit} {number}: {column!r} holds a list or an object, not one text"
            raise UserError(f"{problem}. Set {key} to another column, or to a path such as {column}.0.")


def collect(records: Records, *, is_limited: bool = True) -> Table:
    """Rows with nothing in them are left out. `is_limited` refuses a row that is too long."""
    columns = dict.fromkeys(records.columns)
    rows = []
    numbers = []
    nested: dict[str, int | str] = {}
    size = 0
    for number, cells in records.rows:
        columns |= dict.fromkeys(cells)
        nested = {column: number for column, value in cells.items() if is_nested(value)} | nested
        # A file may store a repeated value once, and so does this.
        row = [sys.intern(cell_text(cells.get(column))) for column in columns]
        if any(map(str.strip, row)):
            rows.append(row)
            numbers.append(number)
            length = sum(map(len, row))
            size += length
            check_length(f"{records.source}, {records.unit} {number}", length if is_limited else 0)
            check_size(records.source, size, unpacked=True)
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
            batches = obj.with_format("arrow").iter(64)
            rows = enumerate((row for batch in batches for row in batch.to_pylist()), 1)
            return collect(Records(name, obj.column_names, rows, class_names=class_names(obj.features)))
        if not hasattr(obj, "items"):
            return collect(Records(name, [], enumerate(({str(k): v for k, v in row.items()} for row in obj), 1)))
        columns = column_names(map(str, obj.keys()))
        lists = [cells for _, cells in obj.items()]
        if any(isinstance(cells, str | bytes | Mapping | set) or hasattr(cells, "with_format") for cells in lists):
            raise TypeError("a column is not a list of cells")
        if len(set(map(len, lists := list(map(list, lists))))) > 1:
            raise ValueError(f"the columns differ in length: {dict(zip(columns, map(len, lists), strict=True))}")
        rows = enumerate((dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)), 1)
        return collect(Records(name, columns, rows))


def class_names(features: Mapping[str, Any] | None) -> dict[str, Sequence[str]]:
    """The names of each ClassLabel column among a data set's features."""
    return {column: kind.names for column, kind in (features or {}).items() if hasattr(kind, "int2str")}


def unpacked_bytes(array: Any) -> int:
    """The size of an Arrow array once each repeated value is a copy of its own."""
    import pyarrow.compute

    if pyarrow.types.is_dictionary(array.type) and array.type.value_type in ("string", "binary", "large_string"):
        return pyarrow.compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    if pyarrow.types.is_struct(array.type):
        return sum(map(unpacked_bytes, array.flatten()))
    return (
        unpacked_bytes(array.flatten())
        if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray)
        else array.nbytes
    )
