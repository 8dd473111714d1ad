"""`data.train=[a.csv,b.csv]`: several files, each read on its own, and joined into one table."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from promptopt.data.columns import find_column, label_column, slot_columns
from promptopt.data.labels import UNDECIDED, class_names_in, label_key, tidy
from promptopt.data.nested import is_annotated, merge_flags
from promptopt.data.remarks import Remarks, counted, listed
from promptopt.data.sameness import folded
from promptopt.data.sources import Tables, read_source
from promptopt.data.table import Table, check_rows, read_options
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings
from promptopt.tasks import task_of


def joined_files(data: DataSettings, task: TaskSettings, remarks: Remarks) -> Tables:
    """One table for each split. Files with labels may differ in layout. Others are joined by their columns' names."""
    assert isinstance(data.train, list)
    kind = task_of(task.kind)
    slots = kind.slots(task)
    options = replace(read_options(data, slots), remarks=remarks)
    alone = dict.fromkeys(["dir", "root", "dev", "test"])
    tables: dict[str, Table] = {}
    like: dict[str, str] = {}
    meaning: dict[str, str] = {}
    for name in data.train:
        found = read_source(data.model_copy(update={"train": name} | (alone if tables else {})), task, options, None)[0]
        for split, table in (found if kind.generates or data.label else merge_flags(found, remarks)).items():
            if not table.rows:
                raise UserError(f"{table.source} is empty. Remove it from the settings.")
            if not kind.generates:
                own = _columns(table, slots, data, like)
                meaning |= class_names_in(table, own[""], data, task.model_copy(update={"hub": None}))
                # The settings must still find their columns in the joined table.
                like = like or own | {
                    role: asked for role, asked in (("text", data.text), ("", data.label)) if asked and role in own
                }
                # With several labels a row, an empty cell says that none fits. A later file may be half filled, though.
                is_complete = split not in tables and "[]" not in table.cells(own[""]) and not is_annotated(table)
                table = _reduced(table, own, like, meaning | {"": "[]" if is_complete else "#N/A"})
                if split in tables:
                    tables[split] = _without_corrected(tables[split], table, remarks)
            tables[split] = _joined(tables[split], table, len(slots) + 1) if split in tables else table
    return tables


def _columns(table: Table, slots: Sequence[str], data: DataSettings, like: Mapping[str, str]) -> dict[str, str]:
    """The column of each slot and, under the empty name, of the labels."""
    if like:
        # A number names a column of the first file only, unless this one has a column of that name.
        data = data.model_copy(update={key: find_column(table, getattr(data, key)) for key in ("text", "label")})
    columns = slot_columns(table, slots, data, like)
    return columns | {"": label_column(table, data, columns.values(), like.get(""))}


def _reduced(table: Table, own: Mapping[str, str], names: Mapping[str, str], meaning: Mapping[str, str]) -> Table:
    """Only the texts and the labels, under the first file's names, with class numbers replaced by their names."""
    *texts, labels = map(table.cells, own.values())
    rows = list(zip(*texts, (meaning.get(tidy(cell) or cell.strip(), cell) for cell in labels), strict=True))
    nested = {names[role]: table.nested[column] for role, column in own.items() if column in table.nested}
    return replace(table, columns=list(names.values()), rows=rows, nested=nested, class_names={}, has_header=True)


def _without_corrected(earlier: Table, later: Table, remarks: Remarks) -> Table:
    """A text that a later file labels in another way loses its earlier label. Each row ends with its label."""
    now = defaultdict(set)
    for row in (row for row in later.rows if tidy(row[-1]) and not UNDECIDED.fullmatch(label_key(row[-1]))):
        now[tuple(map(folded, row[:-1]))].add(label_key(row[-1]))
    labels = [(label_key(row[-1]), now.get(tuple(map(folded, row[:-1])))) for row in earlier.rows]
    kept = [at for at, (own, new) in enumerate(labels) if not new or own in new]
    if count := len(earlier.rows) - len(kept):
        remarks.notes.append(f"{later.source} replaces the label of {counted(count, 'row')} of {earlier.source}")
    return earlier.only(kept)


def _joined(first: Table, second: Table, needed: int) -> Table:
    same = {column: other for column in first.columns if (other := find_column(second, column))}
    if len(same) < min(needed, len(first.columns)):
        raise UserError(
            f"{first.source} has the columns {listed(first.columns, 20)}, and {second.source} has "
            f"{listed(second.columns, 20)}. Give the columns the same names in each file of data.train."
        )
    source = f"{first.source} and {second.source}"
    parts = ((first, list(same)), (second, list(same.values())))
    rows = [row for table, columns in parts for row in zip(*map(table.cells, columns), strict=True)]
    check_rows(source, len(rows))
    numbers = [*first.numbers, *(f"{number} of {second.source}" for number in second.numbers)]
    nested = {column: second.nested[other] for column, other in same.items() if other in second.nested}
    return replace(
        first, source=source, columns=list(same), rows=rows, numbers=numbers, nested=nested | {**first.nested}
    )
