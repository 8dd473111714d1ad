"""Rows for the user's reward, which may need none."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress

from promptopt.data.columns import slot_columns
from promptopt.data.examples import Example, Splits
from promptopt.data.loading import Loaded
from promptopt.data.sources import read_source
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings
from promptopt.tasks.generation.data import Columns, read_examples, split_examples, start_reading


def load(
    data: DataSettings,
    task: TaskSettings,
    slots: Sequence[str],
    tables: Mapping[str, Table] | None = None,
    test_is_enough: bool = False,
) -> Loaded:
    """Every column becomes a field, since the reward may read any of them."""
    reading = start_reading(data, slots, needs_table=False)

    def extract(table: Table, like: Columns) -> tuple[list[Example], Columns]:
        columns = {column: column for column in table.columns}
        with nullcontext() if data.text else suppress(UserError):  # a reward without a task LM needs no slots
            filled = slot_columns(table, slots, data, like)
            for column in filled.values():
                table.check_flat(column, "data.text")
            columns |= filled
        return [Example(table.fields(row, columns), "") for row in range(len(table.rows))], columns

    given, columns = read_examples(read_source(data, task, reading, tables)[0], extract, reading)
    if not given:
        nothing, note = [Example({}, "")], "There is no data, so each prompt is scored once."
        return Loaded(Splits(nothing, nothing, [], []), {}, [note], reading.remarks.warnings)
    return split_examples(given, columns, slots, data, reading, test_is_enough)
