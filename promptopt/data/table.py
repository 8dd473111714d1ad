"""Rows under column names, what their cells hold, and the limits on their size."""

import ast
import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from typing import Any

from promptopt.data.examples import Remarks, listed
from promptopt.errors import UserError
from promptopt.settings import DataSettings

MAX_FILE_BYTES = 250_000_000
MAX_UNPACKED_BYTES = 1_000_000_000  # An xlsx or Parquet file of a legal size can unpack to many times that.
MAX_ROWS = 1_000_000
MAX_ROW_CHARS = 1_000_000
MAX_STORED_ROW = 16 * MAX_ROW_CHARS  # With its escapes, a legal row takes less room than this in any file.
MAX_CLASSES = 200
_SAMPLE_IT = "Save a sample of its rows: a few thousand are plenty to learn a prompt."
Line = tuple[int, str]  # a line of text with its number


@dataclass(frozen=True)
class ReadOptions:
    """What the caller knows about a file before it is opened."""

    data: DataSettings = field(default_factory=DataSettings)
    columns: Sequence[str | None] = ()  # those that the task expects
    labelled: bool = True  # Input that needs no label may be plain lines, and of any size.
    remarks: Remarks = field(default_factory=Remarks)

    @property
    def names(self) -> list[str]:
        """These are the columns and paths that the user or the task asks for."""
        return [name for name in (self.data.text, self.data.label, self.data.reference, *self.columns) if name]


@dataclass(frozen=True, slots=True)
class TableRow:
    """A row's cells by column, with JSON and Parquet values as they were."""

    number: int | str  # or the name of its file
    cells: dict[str, Any]


@dataclass(eq=False)
class Table:
    """The rows of one source. A reader yields the rows, and sets the other fields as it learns them."""

    source: str
    options: ReadOptions = field(default_factory=ReadOptions)
    columns: list[str] = field(default_factory=list)
    rows: list[TableRow] = field(default_factory=list)
    unit: str = "row"  # what the rows' numbers count
    has_header: bool = True
    is_json: bool = False
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for columns of class numbers

    def filled(self, rows: Iterable[TableRow]) -> "Table":
        """Return the table with all of a reader's rows that are not empty, if they are within the limits."""
        kept = []
        size = 0
        for row in rows:
            text = "".join(map(cell_text, row.cells.values()))
            if text.strip():
                kept.append(row)
                size += len(text)
                check_length(self.place(row.number), len(text))
                check_size(self.source, size, unpacked=True)
                check_rows(self.source, len(kept))
        return self.with_rows(kept)

    def with_rows(self, rows: list[TableRow]) -> "Table":
        columns = dict.fromkeys(chain(self.columns, (column for row in rows for column in row.cells)))
        return replace(self, columns=list(columns), rows=rows)

    def cells(self, column: str, limit: int | None = None) -> list[str]:
        return [cell_text(row.cells.get(column)) for row in self.rows[:limit]]

    def is_nested(self, column: str) -> bool:
        """The first row decides. A list further down is that row's mistake, and no reason to pass over the column."""
        return any(is_nested(row.cells.get(column)) for row in self.rows[:1])

    def text(self, row: TableRow, column: str, key: str = "data.text") -> str:
        """Return a cell that must be one text. `key` is the setting that chooses its column."""
        cell = row.cells.get(column)
        if not isinstance(cell, str) and is_nested(cell):
            problem = f"{self.place(row.number)}: {column!r} holds a list or an object, not one text"
            raise UserError(f"{problem}. Set {key} to another column, or to a path such as {column}.0.")
        return cell_text(cell)

    def fields(self, row: TableRow, slots: Mapping[str, str]) -> dict[str, str]:
        return {slot: self.text(row, column) for slot, column in slots.items()}

    def place(self, number: int | str) -> str:
        return f"{self.source}, {self.unit} {number}"

    def note(self, message: str) -> None:
        self.options.remarks.notes.append(f"{self.source}: {message}")

    def warn(self, message: str, numbers: Sequence[int | str] = ()) -> None:
        rows = f" ({self.unit} {listed(numbers)})" if numbers else ""
        self.options.remarks.warnings.append(f"{self.source}: {message}{rows}")


def cell_text(value: object) -> str:
    """Missing values are empty. The text `NA` is not missing."""
    if isinstance(value, str):
        text = str.replace(value, "\r\n", "\n") if "\r" in value else str.__str__(value)
        # Half an emoji, left where a text was cut, can be neither tokenized nor written to a file.
        return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)
    if hasattr(value, "tolist"):
        return cell_text(value.tolist())
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, float):
        return "" if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return cell_text(value.decode(errors="replace"))
    if isinstance(value, bool) or is_nested(value):
        return cell_text(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)


def is_nested(value: object) -> bool:
    return isinstance(value, list | tuple | set | Mapping) or getattr(value, "ndim", 0) > 0


def parsed(value: object) -> Any:
    """Return a list or an object that JSON, Python or NumPy printed as itself, and any other value as it is."""
    if isinstance(value, list | dict) or not re.fullmatch(r"(?s)[\[{(].*[\]})]", text := cell_text(value).strip()):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        literal = ast.literal_eval(re.sub(r"(?<=['\"])\s+(?=['\"])", ", ", text))  # NumPy prints no commas.
        return list(literal) if isinstance(literal, tuple | set) else literal if is_nested(literal) else value
    return value


def column_names(header: Iterable[str]) -> list[str]:
    """Return distinct names, so that no column hides another: `column3` for a blank, `text (2)` for a repeat."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        base = cell.strip() or f"column{position}"
        names[next(name for name in chain([base], (f"{base} ({n})" for n in count(2))) if name not in names)] = None
    return list(names)


def peek(items: Iterator[Any], most: int) -> tuple[list[Any], Iterator[Any]]:
    """Return the first few items, and an iterator over all. A mistake among them is raised only when it is reached."""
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


@contextmanager
def explained(problem: str, fix: str, caught: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Turn whatever a library raises on bad input into a UserError."""
    try:
        yield
    except UserError:
        raise
    except caught as error:
        raise UserError(f"{problem} ({' '.join(str(error.__cause__ or error).split())[:400]}). {fix}") from None


def check_size(source: str, size: int, *, unpacked: bool = False) -> None:
    limit = MAX_UNPACKED_BYTES if unpacked else MAX_FILE_BYTES
    if size > limit:
        verb = "unpacks to" if unpacked else "is"
        raise UserError(f"{source} {verb} {size / 1e6:,.0f} MB, over the limit of {limit / 1e6:,.0f} MB. {_SAMPLE_IT}")


def check_rows(source: str, count: int) -> None:
    if count > MAX_ROWS:
        raise UserError(f"{source} has more rows than the limit of {MAX_ROWS:,}. {_SAMPLE_IT}")


def check_length(place: str, length: int) -> None:
    if length > MAX_ROW_CHARS:
        raise UserError(f"{place} is longer than the limit of {MAX_ROW_CHARS:,} characters. Shorten or remove it.")
