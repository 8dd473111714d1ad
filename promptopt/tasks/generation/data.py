"""Inputs with their reference outputs, and the steps of reading that every task with generated text shares."""

from collections.abc import Callable, Mapping, Sequence

from promptopt.data.columns import asked_for, by_name, find_column, note_unused_prose, slot_columns, the_only
from promptopt.data.examples import Example
from promptopt.data.loading import Loaded, usable_rows
from promptopt.data.remarks import counted
from promptopt.data.sources import read_source
from promptopt.data.splitting import Given, arrange
from promptopt.data.table import ReadOptions, Table, read_options
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

# For each slot or other role, such as `reference`, the column that fills it.
Columns = dict[str, str]
# Takes a table and the columns that the first table used, and gives its examples and its own columns.
Extractor = Callable[[Table, Columns], tuple[list[Example], Columns]]

# A name in an earlier set is preferred to any in a later one.
_REFERENCE_NAMES = (
    {"reference", "references"},
    {"answer", "answers", "output", "rewrite", "summary", "translation", "response", "completion", "expected"},
    {"target", "label", "gold"},
)


def load(
    data: DataSettings,
    task: TaskSettings,
    slots: Sequence[str],
    tables: Mapping[str, Table] | None = None,
    test_is_enough: bool = False,
) -> Loaded:
    options = start_reading(data, slots, needs_table=True)

    def extract(table: Table, like: Columns) -> tuple[list[Example], Columns]:
        reference = _reference_column(table, data, slots)
        table.check_flat(reference, "data.reference")
        columns = slot_columns(table, slots, data.model_copy(update={"label": reference}), like)
        references = table.cells(reference)
        rows = usable_rows(table, columns, ("reference", reference), references, options.remarks)
        examples = [Example(table.fields(row, columns), "", references[row].strip()) for row in rows]
        return examples, columns | {"reference": reference}

    given, columns = read_examples(read_source(data, task, options, tables)[0], extract, options)
    return split_examples(given, columns, slots, data, options, test_is_enough)


def start_reading(data: DataSettings, slots: Sequence[str], *, needs_table: bool) -> ReadOptions:
    """A file may be plain lines, unless the task or a setting asks for a second column."""
    is_table = needs_table or bool(data.label or data.reference)
    usual = ["reference", "answer"] if is_table else []
    options = read_options(data, [data.reference, *slots, *usual], labelled=is_table)
    if data.unlabelled:
        options.remarks.warnings.append("data.unlabelled has no effect, because only classification uses it")
    return options


def read_examples(tables: Mapping[str, Table], extract: Extractor, options: ReadOptions) -> tuple[Given, Columns]:
    """The examples of each table, and the columns of the first."""
    given: Given = {}
    columns: Columns = {}
    for split, table in tables.items():
        if not table.rows:
            raise UserError(f"{table.source} is empty. It needs a row for each input.")
        given[split], found = extract(table, columns)
        if not columns:
            columns, roles = found, ", ".join(f"{role} from {column!r}" for role, column in found.items())
            options.remarks.notes.append(f"Read {counted(len(table.rows), 'row')} of {table.source}: {roles}")
            note_unused_prose(table, columns.values(), options.remarks)
    return given, columns


def split_examples(
    given: Given, columns: Columns, slots: Sequence[str], data: DataSettings, options: ReadOptions, test_is_enough: bool
) -> Loaded:
    splits = arrange(given, [], data, options.remarks, test_is_enough)
    filled = {slot: column for slot, column in columns.items() if slot in slots}
    return Loaded(splits, filled, options.remarks.notes, options.remarks.warnings)


def free_columns(table: Table, data: DataSettings, slots: Sequence[str]) -> list[str]:
    """The columns that no slot and no setting has claimed as an input."""
    taken = [find_column(table, name) for name in (*slots, data.text)]
    return [column for column in table.columns if column not in taken]


def _reference_column(table: Table, data: DataSettings, slots: Sequence[str]) -> str:
    """References take the place of labels here, so `data.label` names them too."""
    if asked := data.reference or data.label:
        return asked_for(table, asked, "data.reference")
    free = free_columns(table, data, slots)
    last = free[-1:] if len(table.columns) == len(slots) + 1 else []
    return the_only(table, by_name(free, _REFERENCE_NAMES) or last, "reference")
