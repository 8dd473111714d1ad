"""The stream of rows that every file format is read into, for training and prediction alike."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar

from promptopt.data.limits import MAX_ROW_CHARS
from promptopt.data.remarks import Remarks
from promptopt.errors import UserError
from promptopt.settings import DataSettings

# How many rows decide the separator, the header and the columns. A pipe's reader is waiting, so it gets few.
SAMPLE_ROWS = 1000
PIPE_SAMPLE_ROWS = 100

# A row's number (or its file's name), and its cells by column.
Record = tuple[int | str, dict[str, Any]]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Reading:
    """What the caller knows about a file before it is opened."""

    header: bool | None = None
    encoding: str | None = None
    # Column names and paths that the user or the template asks for. They help to find the header.
    names: Sequence[str] = ()
    # Prediction needs no label, so its input may be plain lines, and of any size.
    labelled: bool = True
    sample_rows: int = SAMPLE_ROWS
    remarks: Remarks = field(default_factory=Remarks)
    separator: str | None = None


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
    # In a delimited file, a row that lacks its last columns may be broken. Elsewhere they are only empty.
    delimited: bool = False


def reading_for(data: DataSettings, names: Iterable[str | None], *, labelled: bool = True) -> Reading:
    wanted = [name for name in (data.text, data.label, *names) if name]
    return Reading(data.header, data.encoding, wanted, labelled, separator=data.separator)


def peek(items: Iterator[Item], count: int) -> tuple[list[Item], Iterator[Item]]:
    """The first few items, and an iterator over all. A mistake among them is raised only when it is reached."""
    sample: list[Item] = []
    length = 0
    try:
        for item in items:
            sample.append(item)
            length += len(str(item))
            if len(sample) >= count or length > 4 * MAX_ROW_CHARS:
                break
    except UserError as error:
        if not sample:
            raise
        items = _raising(error)
    return sample, chain(sample, items)


def _raising(error: UserError) -> Iterator[Any]:
    yield from ()
    raise error


def column_names(header: Iterable[str]) -> list[str]:
    """Distinct names, so that no column hides another: `column3` for a blank, `text (2)` for a repeat."""
    names: dict[str, None] = {}
    seen: Counter[str] = Counter()
    for position, cell in enumerate(header, 1):
        name = base = cell.strip() or f"column{position}"
        while name in names:
            seen[base] += 1
            name = f"{base} ({seen[base] + 1})"
        names[name] = None
    return list(names)
