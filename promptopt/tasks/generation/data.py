"""Inputs with their reference outputs."""

from collections.abc import Sequence

from promptopt.data.cells import parsed
from promptopt.data.columns import asked_for, by_name, find_column, name_key, slot_columns, the_only
from promptopt.data.loading import LabelParser, Loaded, ParsedTable, load_rows
from promptopt.data.remarks import quoted
from promptopt.data.sources import Tables
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

# A name in an earlier set is preferred to any in a later one.
_REFERENCE_NAMES = (
    {"reference", "references"},
    {"answer", "answers", "output", "rewrite", "summary", "translation", "response", "completion", "expected"},
    {"target", "label", "gold"},
)


def load(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], tables: Tables | None, test_is_enough: bool
) -> Loaded:
    return load_rows(ReferenceParser(data, task, slots), tables, test_is_enough)


class ReferenceParser(LabelParser):
    """References take the place of labels here, so `data.label` names their column too."""

    role = "reference"

    def needs_table(self) -> bool:
        return True

    def parse(self, table: Table, first: ParsedTable | None) -> ParsedTable:
        asked = self.data.reference or self.data.label
        free = free_columns(table, self.data, self.slots)
        guesses = by_name(free, _REFERENCE_NAMES) or (free[-1:] if len(table.columns) == len(self.slots) + 1 else [])
        column = asked_for(table, asked, "data.reference") if asked else the_only(table, guesses, "reference")
        check_one_reference(table, column, is_asked_for=bool(asked))
        settings = self.data.model_copy(update={"label": column})
        columns = slot_columns(table, self.slots, settings, first.columns if first else {})
        return ParsedTable(table, columns, None, [[] if cell.strip() else None for cell in table.cells(column)], column)


def free_columns(table: Table, data: DataSettings, slots: Sequence[str]) -> list[str]:
    """This returns the columns that no slot and no setting has claimed as an input."""
    taken = [find_column(table, name) for name in (*slots, data.text)]
    return [column for column in table.columns if column not in taken]


def check_one_reference(table: Table, column: str, *, is_asked_for: bool) -> None:
    """A printed list may be several right answers or one output. It is the latter only if the user says so."""
    table.check_flat(column, "data.reference")
    is_plural = name_key(column).endswith(("answers", "references", "aliases"))
    for index, cell in enumerate(table.cells(column) if is_plural or not is_asked_for else ()):
        value = parsed(cell)
        is_list = isinstance(value, list) and cell.lstrip()[0] != "(" and (is_plural or str in map(type, value))
        if is_list or (is_plural and cell.startswith("{")):
            path = f"{column}.0" if is_list else f"{column}.text.0"
            other = "rename the column" if is_plural else f"set data.reference={column}"
            raise UserError(
                f"{table.place(index)}: {column!r} holds a list or an object, {quoted(cell)}, not one text. Set "
                f"data.reference to a path such as {path} or, if the whole cell is the wanted output, {other}."
            )
