"""The tables of a run to labelled examples, with an account of every row that is left out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from promptopt.data.columns import label_column, slot_columns
from promptopt.data.examples import Example
from promptopt.data.labels import label_key, natural_order, spellings, tidy
from promptopt.data.limits import MAX_CLASSES
from promptopt.data.remarks import Remarks, counted, listed, quoted
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings


@dataclass(frozen=True)
class Selection:
    """A table, the columns to take from it, and each row's label as written (empty if it has none)."""

    table: Table
    columns: Mapping[str, str]
    label_column: str
    labels: Sequence[str]


def select(
    table: Table,
    slots: Sequence[str],
    data: DataSettings,
    task: TaskSettings,
    like: Selection | None = None,
    hub_values: Sequence[str] | None = None,
) -> Selection:
    """`like` is the run's training table. `hub_values` are a preset's raw labels, in `task.labels` order."""
    if not table.rows:
        found = f"only a header ({listed(table.columns)})" if table.columns else "no data"
        raise UserError(f"{table.source} is empty: it has {found}. It needs rows with a text and a label.")
    columns = slot_columns(table, slots, data, like.columns if like else {})
    column = label_column(table, data, list(columns.values()), like.label_column if like else None)
    cells = table.cells(column)
    if hub_values is not None:
        meaning = dict(zip(hub_values, task.labels or hub_values, strict=True))
        for index, cell in enumerate(cells):
            if cell not in meaning and cell not in ("", "-1"):
                raise UserError(
                    f"{table.place(index)} has the label {quoted(cell)}, but task={task.name} expects "
                    f"{listed(hub_values, 20)}. For another set, use task=classify, or set task.hub.values."
                )
        meaning = {"-1": ""} | meaning
    else:
        meaning = _class_meaning(table.class_names.get(column), task.labels)
    labels = [meaning.get(cell, cell) for cell in cells]
    blank = {label for label in set(labels) if not tidy(label)}
    return Selection(table, columns, column, ["" if label in blank else label for label in labels])


def _class_meaning(names: Sequence[str] | None, fixed: Sequence[str] | None) -> dict[str, str]:
    if names is None:
        return {}
    numbers = [str(number) for number in range(len(names))]
    keys = {label_key(label) for label in fixed or ()}
    by_number = keys >= set(numbers) and not keys >= {label_key(name) for name in names}
    return {"-1": ""} | ({} if by_number else dict(zip(numbers, names, strict=True)))


def extract(
    selections: Mapping[str, Selection], task: TaskSettings, remarks: Remarks
) -> tuple[dict[str, list[Example]], list[str]]:
    """The examples of each split, and the labels. When there is a train split, it has them all."""
    usable = {
        split: usable_rows(each.table, each.columns, ("label", each.label_column), each.labels, remarks)
        for split, each in selections.items()
    }
    counts = Counter(selections[split].labels[index] for split in usable for index in usable[split])
    first = next(iter(selections.values()))
    _check_class_count(len(task.labels or {label_key(label) for label in counts}), first, task)
    spelled = spellings(counts, task.labels, remarks)
    labels = list(task.labels or natural_order(list(set(spelled.values()))))
    examples: dict[str, list[Example]] = {}
    allowed, problem, fix = set(labels), f"task.labels ({listed(labels, 20)})", "add it to task.labels"
    for split, selection in selections.items():
        table = selection.table
        positions = {slot: table.columns.index(column) for slot, column in selection.columns.items()}
        examples[split] = []
        for index in usable[split]:
            label = spelled.get(selection.labels[index])
            if label is None or label not in allowed:
                raise UserError(
                    f"{table.place(index)} has the label {quoted(selection.labels[index])} in the column "
                    f"{selection.label_column!r}, which is not among {problem}. Correct the row, or {fix}."
                )
            fields = {slot: table.rows[index][position] for slot, position in positions.items()}
            examples[split].append(Example(fields, label))
        if split == "train":
            allowed = {example.label for example in examples[split]}
            _check_train(allowed, selection, task)
            problem = f"the training labels ({listed(natural_order(list(allowed)), 20)})"
            fix = "add examples of it to data.train"
    return examples, labels


def usable_rows(
    table: Table, columns: Mapping[str, str], answer: tuple[str, str | None], answers: Sequence[str], remarks: Remarks
) -> list[int]:
    """The rows with a text and an answer. `answer` is its role and its column, which is None if rows need none."""
    role, answer_column = answer
    positions = [table.columns.index(column) for column in columns.values()]
    needed = max([*positions, table.columns.index(answer_column) if answer_column else 0]) + 1
    for index, count in table.short.items():
        if count < needed:
            raise UserError(
                f"{table.place(index)} has {counted(count, 'cell')} where {len(table.columns)} are expected: "
                f"{listed(table.rows[index][:count], 4)}. Complete or remove the row. A text with a line "
                'break needs quotes (") around it.'
            )
    usable, no_text, no_label = [], [], []
    for index, row in enumerate(table.rows):
        if positions and not any(row[position].strip() for position in positions):
            no_text.append(index)
        elif answer_column and not answers[index].strip():
            no_label.append(index)
        else:
            usable.append(index)
    texts = listed(list(columns.values()))
    if not usable:
        also = f" and a {role} in {answer_column!r}" if answer_column else ""
        raise UserError(
            f"{table.source} has no row with a text in {texts}{also}. "
            f"Its columns are {listed(table.columns, 30)}. Fill them in, or set data.text and data.{role}."
        )
    for indices, account in (
        (no_text, f"left out {counted(len(no_text), 'row')} with no text in {texts}"),
        (no_label, f"left out {counted(len(no_label), 'row')} with no {role} in {answer_column!r}"),
        (
            list(table.short),
            f"read {counted(len(table.short), 'row')} with too few cells as ending in empty ones",
        ),
    ):
        if indices:
            numbers = listed([table.numbers[index] for index in indices])
            remarks.warnings.append(f"{table.source}: {account} ({table.unit} {numbers})")
    return usable


def _check_class_count(count: int, selection: Selection, task: TaskSettings) -> None:
    if count > MAX_CLASSES:
        where = "task.labels" if task.labels else f"{selection.table.source}: the column {selection.label_column!r}"
        raise UserError(
            f"{where} has {count:,} different labels, over the limit of {MAX_CLASSES} classes. "
            "Set data.label to the column of classes, or merge the rarer ones."
        )


def _check_train(found: set[str], selection: Selection, task: TaskSettings) -> None:
    source = selection.table.source
    if missing := [label for label in task.labels or () if label not in found]:
        raise UserError(
            f"{source} has no example of {listed(missing)}. Add some, or take the label out of task.labels."
        )
    if len(found) < 2:
        raise UserError(
            f"{source}: every row has the label {listed(list(found))} in {selection.label_column!r}, and "
            "training needs at least two classes. Add examples of another, or set data.label."
        )
