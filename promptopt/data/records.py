"""The stream of rows that every file format is read into, for training and prediction alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

from promptopt.data.limits import MAX_ROW_CHARS
from promptopt.data.remarks import Remarks
from promptopt.errors import UserError
from promptopt.settings import DataSettings

Record = tuple[int | str, dict[str, Any]]  # a row's number (or its file's name), and its cells by column


@dataclass(frozen=True)
class Reading:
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


def reading_for(data: DataSettings, names: Iterable[str | None], *, labelled: bool = True) -> Reading:
    wanted = [name for name in (data.text, data.label, *names) if name]
    layout = (data.separator, data.quote == "single")
    return Reading(data.header, data.encoding, wanted, labelled, 1000 if labelled else 100, Remarks(), *layout)


def peek(items: Iterator[Any], most: int) -> tuple[list[Any], Iterator[Any]]:
    """The first few items, and an iterator over all. A mistake among them is raised only when it is reached."""
    sample, length = [], 0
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
