"""The stream of rows that every file format is read into, for training and prediction alike."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from promptopt.data.remarks import Remarks

# How many rows decide the separator, the header and the columns. A pipe's reader is waiting, so it gets few.
SAMPLE_ROWS = 1000
PIPE_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Reading:
    """What the caller knows about a file before it is opened."""

    header: bool | None = None
    encoding: str | None = None
    # Column names that the user or the template asks for. They help to find the header.
    names: Sequence[str] = ()
    # Prediction needs no label, so its input may be plain lines, and of any size.
    labelled: bool = True
    sample_rows: int = SAMPLE_ROWS
    remarks: Remarks = field(default_factory=Remarks)


@dataclass(frozen=True)
class Record:
    number: int
    cells: dict[str, object]
    # A delimited row with too few cells lacks the last columns, which is not the same as empty cells.
    short: bool = False


@dataclass(frozen=True)
class Records:
    """`columns` come from the first rows: later JSON records may have more."""

    source: str
    columns: Sequence[str]
    rows: Iterator[Record]
    unit: str = "row"
    has_header: bool = True
    is_json: bool = False
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)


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
