"""Rows for the user's reward, which may need none."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress

from promptopt.data.columns import slot_columns
from promptopt.data.examples import Example, Splits
from promptopt.data.loading import LabelParser, Loaded, ParsedTable, load_rows
from promptopt.data.sources import Tables
from promptopt.data.splitting import Given
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings


def load(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], tables: Tables | None, test_is_enough: bool
) -> Loaded:
    if tables or data.train or data.dev or data.test or data.dir or data.root or data.hub or task.hub:
        return load_rows(FieldParser(data, task, slots), tables, test_is_enough)
    nothing = [Example({}, "")]
    warnings = ["data.unlabelled has no effect, because a reward does not use it"] if data.unlabelled else []
    return Loaded(Splits(nothing, nothing, [], []), {}, ["There is no data, so each prompt is scored once."], warnings)


class FieldParser(LabelParser):
    """Every column becomes a field and every row is kept, since the reward may read any of them."""

    def parse(self, table: Table, first: ParsedTable | None) -> ParsedTable:
        columns = {column: column for column in table.columns}
        with nullcontext() if self.data.text else suppress(UserError):  # A reward without a task LM needs no slots.
            filled = slot_columns(table, self.slots, self.data, first.columns if first else {})
            for column in filled.values():
                table.check_flat(column, "data.text")
            columns |= filled
        return ParsedTable(table, columns, None, [[]] * len(table.rows))

    def examples(self, parsed: Mapping[str, ParsedTable]) -> tuple[Given, list[str]]:
        return {split: list(map(each.example, range(len(each.labels)))) for split, each in parsed.items()}, []
