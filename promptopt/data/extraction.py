"""The tables of a run as labelled examples, with an account of every row that is left out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from promptopt.data.columns import find_column, label_column, slot_columns
from promptopt.data.examples import Example
from promptopt.data.label_cells import row_labels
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
    columns: dict[str, str]
    label_column: str
    labels: Sequence[str]
    # What each raw value of the label column stands for, where it is a code.
    meaning: Mapping[str, str]

    def example(self, index: int, label: str) -> Example:
        return Example(self.table.fields(index, self.columns), label)


def select(
    table: Table, slots: Sequence[str], data: DataSettings, task: TaskSettings, like: Selection | None, remarks: Remarks
) -> Selection:
    """`like` is the run's training table. `task.hub` is set only if it describes this table."""
    if not table.rows:
        found = f"only a header ({listed(table.columns)})" if table.columns else "no data"
        raise UserError(f"{table.source} is empty: it has {found}. It needs rows with a text and a label.")
    columns = slot_columns(table, slots, data, like.columns if like else {})
    column = label_column(table, data, columns.values(), like.label_column if like else None)
    cells = table.cells(column)
    if task.hub:
        meaning = {"": "", "-1": ""} | dict(zip(task.hub.values, task.labels or task.hub.values, strict=True))
        if strange := next((cell for cell in cells if cell not in meaning), None):
            found = f"{table.place(cells.index(strange))} has the label {quoted(strange)}"
            fix = "For another set, use task=classify, or set task.hub.values."
            raise UserError(f"{found}, but task={task.name} expects {listed(task.hub.values, 20)}. {fix}")
    else:
        meaning = dict(like.meaning if like else {}) | _class_names(table, column, data, task)
    cells = [meaning.get(tidy(cell), cell) for cell in cells] if meaning else cells
    labels = row_labels(table, column, cells, data, task.labels or table.class_names.get(column, ()), remarks)
    return Selection(table, columns, column, labels, meaning)


def _class_names(table: Table, column: str, data: DataSettings, task: TaskSettings) -> dict[str, str]:
    """The name of each class number, unless the settings refer to the classes by their numbers."""
    names = {str(number): name for number, name in enumerate(table.class_names.get(column, ()))}
    unlabelled = {"-1": ""} if names else {}
    beside = find_column(table, f"{column}_text") or find_column(table, f"{column}_name")
    words_by_number = isinstance(task.words, list) or (
        isinstance(task.words, dict) and all(map(str.isdigit, task.words))
    )
    if beside and not names and (task.labels or not (data.label or words_by_number)):
        pairs = set(zip(map(tidy, table.cells(column)), map(tidy, table.cells(beside)), strict=True))
        names = {number: name for number, name in sorted(pairs) if name and number.lstrip("-").isdigit()}
        if (
            not len(names)
            == len(set(map(label_key, names.values())))
            == len({(n, label_key(t)) for n, t in pairs if n and t})
        ):
            return {}
    keys = set(map(label_key, task.labels or ()))
    by_number = keys >= set(names) and not keys >= set(map(label_key, names.values()))
    return unlabelled | ({} if by_number else names)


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
    where = f"{first.table.source}: the column {first.label_column!r}"
    if (count := len(task.labels or set(map(label_key, counts)))) > MAX_CLASSES:
        problem = f"has {count:,} different labels, over the limit of {MAX_CLASSES} classes"
        fix = "Set data.label to the column of classes, or merge the rarer ones."
        raise UserError(f"{'task.labels' if task.labels else where} {problem}. {fix}")
    spelled = spellings(counts, task.labels, remarks)
    allowed = labels = list(task.labels or natural_order(list(set(spelled.values()))))
    examples: dict[str, list[Example]] = {}
    for split, each in selections.items():
        for index in usable[split]:
            if spelled.get(each.labels[index]) not in allowed:
                found = f"{each.table.place(index)} has the label {quoted(each.labels[index])} in {each.label_column!r}"
                among, key = ("task.labels",) * 2 if task.labels else ("the training labels", "data.train")
                fix = f"Correct the row, add the label to {key}, or name it in data.no_label if it means no label."
                raise UserError(f"{found}, which is not among {among} ({listed(allowed, 20)}). {fix}")
        examples[split] = [each.example(index, spelled[each.labels[index]]) for index in usable[split]]
        if split == "train":
            allowed = natural_order(list({example.label for example in examples[split]}))
            if missing := [label for label in task.labels or () if label not in allowed]:
                raise UserError(f"{where} has no example of {listed(missing)}. Add some, or change task.labels.")
            if len(allowed) < 2:
                fix = "Training needs at least two classes. Add examples of another, or set data.label."
                raise UserError(f"{where} has only the label {listed(allowed)}. {fix}")
    return examples, labels


def usable_rows(
    table: Table, columns: Mapping[str, str], answer: tuple[str, str | None], answers: Sequence[str], remarks: Remarks
) -> list[int]:
    """The rows with a text and an answer. `answer` is its role and its column, which is None if rows need none."""
    (role, answer_column), texts = answer, listed(list(columns.values()))
    for column in columns.values():
        table.check_flat(column, "data.text")
    positions = [table.columns.index(column) for column in columns.values()]
    last = max([*positions, table.columns.index(answer_column) if answer_column else 0])
    usable: list[int] = []
    accounts: dict[str, list[int | str]] = {}
    for index, (number, row) in enumerate(zip(table.numbers, table.rows, strict=True)):
        if (count := table.short.get(number)) and count <= last:
            problem = f"{table.place(index)} has {counted(count, 'cell')} where {len(table.columns)} are expected"
            fix = 'Complete or remove the row. A text with a line break needs quotes (") around it.'
            raise UserError(f"{problem}: {listed(row[:count], 4)}. {fix}")
        if count:
            accounts.setdefault("read ROWS with too few cells as ending in empty ones", []).append(number)
        if positions and not any(row[position].strip() for position in positions):
            accounts.setdefault(f"left out ROWS with no text in {texts}", []).append(number)
        elif answer_column and not answers[index].strip():
            accounts.setdefault(f"left out ROWS with no {role} in {answer_column!r}", []).append(number)
        else:
            usable.append(index)
    if not usable:
        wanted = f"a text in {texts}" + f" and a {role} in {answer_column!r}" * bool(answer_column)
        raise UserError(f"{table.source} has no row with {wanted}. Fill them in, or set data.text and data.{role}.")
    for account, numbers in accounts.items():
        account = account.replace("ROWS", counted(len(numbers), "row"), 1)
        remarks.warn(f"{table.source}: {account} ({table.unit} {listed(numbers)})")
    return usable
