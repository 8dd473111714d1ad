"""Rows to predict on, streamed in order from a file or standard input."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from promptopt.data.cells import cell_text, is_nested
from promptopt.data.columns import slot_columns
from promptopt.data.files import open_records
from promptopt.data.nested import inner_cells
from promptopt.data.remarks import listed
from promptopt.data.sources import expand
from promptopt.data.table import check_length, collect, peek, read_options
from promptopt.errors import UserError
from promptopt.settings import DataSettings


@dataclass(frozen=True)
class InputRow:
    """One row: all of its `cells`, with JSON and Parquet values as they were, and the text for each slot."""

    cells: dict[str, object]
    fields: dict[str, str]


@dataclass(frozen=True)
class Inputs:
    """An open file of rows. A bad row raises only once `rows` reaches it, and `warnings` grows until the end."""

    columns: list[str]
    is_json: bool
    rows: Iterator[InputRow]
    warnings: list[str]
    slots: dict[str, str]  # the column that fills each


def open_inputs(path: str, slots: Sequence[str], preferred: Mapping[str, str], data: DataSettings) -> Inputs:
    """`path` may be `-`. `preferred` holds the column that filled each slot in training."""
    options = read_options(data, [*preferred.values(), *slots], labelled=False)
    records = open_records(None if path == "-" else expand(path), options)
    warnings = options.remarks.warnings
    sample, everything = peek(records.rows, options.sample_rows)
    if not sample:
        return Inputs(list(records.columns) or list(slots), records.is_json, iter(()), warnings, {})
    columns = list(dict.fromkeys([*records.columns, *(column for _, cells in sample for column in cells)]))
    flat_sample = ((number, cells | inner_cells(cells, options.names)) for number, cells in sample)
    start = collect(replace(records, rows=flat_sample), is_limited=False)
    # A list far down a column is that row's mistake, and no reason to pass over the column.
    start = replace(start, nested={each: number for each, number in start.nested.items() if number == sample[0][0]})
    chosen = slot_columns(start, slots, data, preferred)
    blank: dict[str, object] = {} if records.is_json else dict.fromkeys(columns, "")  # JSON rows keep their own keys

    def rows() -> Iterator[InputRow]:
        warned = False
        names = listed(list(chosen.values()))
        for number, cells in everything:
            place = f"{records.source}, {records.unit} {number}"
            flat = cells | inner_cells(cells, options.names)
            if any(is_nested(flat.get(column)) for column in chosen.values()):
                raise UserError(f"{place}: {names} holds a list or an object. Correct the row, or set data.text.")
            fields = {slot: cell_text(flat.get(column)) for slot, column in chosen.items()}
            check_length(place, sum(map(len, fields.values())))
            if not warned and (warned := not any(map(str.strip, fields.values()))):
                warnings.append(f"{place} has no text in {names}.")
            yield InputRow(blank | cells, fields)

    return Inputs(columns, records.is_json, rows(), warnings, chosen)
