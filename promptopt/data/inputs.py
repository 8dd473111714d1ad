"""Rows to predict on, streamed in order from a file or standard input."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from promptopt.data.cells import cell_text, is_nested
from promptopt.data.columns import slot_columns
from promptopt.data.files import open_records
from promptopt.data.limits import check_length
from promptopt.data.records import PIPE_SAMPLE_ROWS, Reading
from promptopt.data.remarks import listed
from promptopt.data.sources import expand
from promptopt.data.table import collect
from promptopt.errors import UserError
from promptopt.settings import DataSettings


@dataclass(frozen=True)
class InputRow:
    # Every column of the input, with JSON and Parquet values as they were.
    cells: dict[str, object]
    # The text for each slot.
    fields: dict[str, str]


@dataclass(frozen=True)
class Inputs:
    """A mistake far down the file is raised while `rows` is read, and `warnings` can grow until it ends."""

    columns: list[str]
    is_json: bool
    rows: Iterator[InputRow]
    warnings: list[str] = field(default_factory=list)


def open_inputs(path: str, slots: Sequence[str], preferred: Mapping[str, str], data: DataSettings) -> Inputs:
    """`path` may be `-`. `preferred` holds the column that filled each slot in training."""
    names = [name for name in (data.text, data.label, *preferred.values(), *slots) if name]
    reading = Reading(data.header, data.encoding, names, labelled=False)
    records = open_records(None if path == "-" else expand(path), reading)
    sample = list(islice(records.rows, PIPE_SAMPLE_ROWS))
    warnings = reading.remarks.warnings
    if not sample:
        return Inputs(list(records.columns) or list(slots), records.is_json, iter(()), warnings)
    start = collect(replace(records, rows=iter(sample)))
    chosen = slot_columns(start, slots, data, preferred)
    # JSON records each keep their own keys.
    blank: dict[str, object] = {} if records.is_json else dict.fromkeys(start.columns, "")

    def rows() -> Iterator[InputRow]:
        warned = False
        for record in chain(sample, records.rows):
            place = f"{records.source}, {records.unit} {record.number}"
            fields = {}
            for slot, column in chosen.items():
                if is_nested(value := record.cells.get(column)):
                    raise UserError(
                        f"{place}: {column!r} holds a list or an object, not one text. "
                        "Correct the row, or set data.text to another column."
                    )
                fields[slot] = cell_text(value)
            check_length(place, sum(map(len, fields.values())))
            if not warned and not any(text.strip() for text in fields.values()):
                warned = True
                warnings.append(
                    f"{place} has no text in {listed(list(chosen.values()))}. "
                    "Such rows are kept, but their predictions mean nothing."
                )
            yield InputRow(blank | record.cells, fields)

    return Inputs(list(start.columns), records.is_json, rows(), warnings)
