"""The loader of rows: from settings to splits, with an account of every row that is left out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from promptopt.data.columns import find_column, label_column, names_a_label, note_unused_prose, slot_columns
from promptopt.data.examples import Example, Splits
from promptopt.data.inputs import open_inputs
from promptopt.data.labels import label_key, named_positions, natural_order, row_labels, spellings, tidy
from promptopt.data.nested import merge_flags
from promptopt.data.remarks import Remarks, counted, listed, quoted
from promptopt.data.sources import Tables, read_source
from promptopt.data.splitting import Given, arrange, text_key
from promptopt.data.table import MAX_CLASSES, Table, read_options
from promptopt.data.unlabelled import sample_rows
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

PRESET_SHOTS = 16
Chosen = dict[str, "Selection"]
SHOWN_LABELS = 20
# Fewer rows than this show no pattern.
FEWEST_ROWS = 10


@dataclass(frozen=True)
class Loaded:
    """A run's splits, the column that filled each slot, and what to tell the user about reading them."""

    splits: Splits
    columns: dict[str, str]
    notes: list[str]
    warnings: list[str]
    label_column: str | None = None
    kind: str | None = None  # the kind of task that the data calls for, if that is not the one in the settings


@dataclass(frozen=True)
class Selection:
    """A table, the columns to take from it, and each row's label as written (empty if it has none)."""

    table: Table
    columns: dict[str, str]
    label_column: str
    labels: Sequence[str]
    meaning: Mapping[str, str]  # what each value of the label column stands for, where it holds codes

    def example(self, index: int, label: str = "") -> Example:
        return Example(self.table.fields(index, self.columns), label)


def load_splits(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], tables: Tables | None = None, for_eval: bool = False
) -> Loaded:
    """`tables`, by split, replaces any source that the settings name. `for_eval` makes train optional."""
    options = read_options(data, slots)
    remarks, (tables, is_hub) = options.remarks, read_source(data, task, options, tables)
    if "train" not in tables:
        tables = {"test": tables["test"]} if for_eval and "test" in tables else {}
    chosen = _select_all(tables, is_hub, data, task, slots, remarks) if tables else {}
    examples, labels = _extract(chosen, task, data, remarks) if chosen else ({}, [])
    shots = data.shots or (PRESET_SHOTS if is_hub and task.hub else None)
    if "train" in examples:
        check_texts(examples["train"], labels, chosen["train"].table.source, chosen["train"].columns, data)
    splits = arrange(examples, labels, data.model_copy(update={"shots": shots}), remarks, for_eval)
    column = (first := next(iter(chosen.values()))).label_column
    read = f"{counted(len(first.table.rows), 'row')} of {first.table.source}"
    texts = ", ".join(f"{slot} from {column!r}" for slot, column in first.columns.items())
    classes = f"{counted(len(labels), 'label')} from {column!r}"
    remarks.notes.insert(0, f"Read {read}{'' if first.table.has_header else ' (no header)'}: {texts}, {classes}")
    rows = next(iter(examples.values()))
    remarks.notes.append(as_read(rows, labels, [[row.label] for row in rows]))
    note_unused_prose(first.table, [*first.columns.values(), column], remarks)
    splits = replace(splits, unlabelled=_unlabelled(chosen, splits, data, remarks) if splits.train else ())
    return Loaded(splits, first.columns, remarks.notes, remarks.warnings, column)


def usable_rows(
    table: Table, columns: Mapping[str, str], answer: tuple[str, str | None], answers: Sequence[str], remarks: Remarks
) -> list[int]:
    """The rows with a text and an answer. `answer` is its role and its column, which is None if rows need none."""
    (role, answer_column), texts, rows = answer, listed(list(columns.values())), range(len(table.rows))
    for column in columns.values():
        table.check_flat(column, "data.text")
    no_text = {at for at in rows if columns and not "".join(table.fields(at, columns).values()).strip()}
    no_answer = {at for at in rows if answer_column and not answers[at].strip()} - no_text
    for lacking, lack in ((no_text, f"text in {texts}"), (no_answer, f"{role} in {answer_column!r}")):
        if numbers := [table.numbers[at] for at in sorted(lacking)]:
            account = f"{table.source}: left out {counted(len(numbers), 'row')} with no {lack}"
            remarks.warnings.append(f"{account} ({table.unit} {listed(numbers)})")
    if not (usable := sorted(set(rows) - no_text - no_answer)):
        raise UserError(f"{remarks.warnings[-1]}, so no row is left. Fill them in, or set data.text and data.{role}.")
    return usable


def _select_all(
    tables: Tables, is_hub: bool, data: DataSettings, task: TaskSettings, slots: Sequence[str], remarks: Remarks
) -> Chosen:
    """Train, then whichever of the other tables serve as dev and test."""
    hub, names, chosen = task.hub, set(next(iter(tables.values())).columns), Chosen()
    # A preset's columns and label values hold for its own hub set, and for another that has those columns.
    has_columns = hub and {hub.label, data.text or hub.text} <= names
    if hub and is_hub and data.label in (None, hub.label) and (has_columns or not data.hub):
        data = data.model_copy(update={"text": data.text or hub.text, "label": hub.label})
    else:
        task = task.model_copy(update={"hub": None})
        if hub and has_columns and hub.values != task.labels and "train" in tables:
            fix = f"If this is a copy of {hub.id}, whose labels differ, name its folder with data.hub instead."
            remarks.warnings.append(f"{tables['train'].source}: took the labels as task={task.name}'s own. {fix}")
    for split, table in (tables if data.label else merge_flags(tables, remarks)).items():
        train = chosen.get("train")
        if train is None or split == "dev" or data.test:
            chosen[split] = _select(table, slots, data, task, train, remarks)
            continue
        # Competitions and benchmarks hide their test labels: the column is missing, empty or all -1.
        test = _select(table, slots, data, task, train, remarks) if names_a_label(table, train.label_column) else None
        if test and any(label and (label != "-1" or label in train.labels) for label in set(test.labels)):
            chosen[split] = test
        else:
            remarks.notes.append(f"{table.source} has no labels, so it is not used")
    if "dev" in chosen and "test" not in chosen and (is_hub or "test" in tables):
        chosen["test"] = chosen.pop("dev")
        remarks.notes.append(f"Testing on {chosen['test'].table.source}, and drawing dev from train")
    return {split: each for split, each in chosen.items() if not (split == "dev" and is_hub and hub)}


def _select(
    table: Table, slots: Sequence[str], data: DataSettings, task: TaskSettings, like: Selection | None, remarks: Remarks
) -> Selection:
    """`like` is the run's training table. `task.hub` is set only if it describes this table."""
    if not table.rows:
        found = f"only a header ({listed(table.columns)})" if table.columns else "no data"
        raise UserError(f"{table.source} is empty: it has {found}. It needs rows with a text and a label.")
    columns = slot_columns(table, slots, data, like.columns if like else {})
    column = label_column(table, data, columns.values(), like.label_column if like else None)
    if task.hub:
        values, names = task.hub.values, task.labels or task.hub.values
        if len(values) != len(names) or not set(table.cells(column)) <= {"", "-1", *values}:
            problem = f"{table.source} has the labels {listed(sorted(set(table.cells(column))))}, but task.hub.values"
            raise UserError(f"{problem} has {listed(values)} for {listed(names)}. Set it, or use task=classify.")
        meaning = {"-1": ""} | dict(zip(values, names, strict=True))
    else:
        meaning = dict(like.meaning if like else {}) | class_names_in(table, column, data, task)
    cells = named_positions(table, column, task.labels, remarks)
    cells = [meaning.get(tidy(cell), cell) for cell in cells] if meaning else cells
    labels = row_labels(table, column, cells, data, task.labels or table.class_names.get(column, ()), remarks)
    return Selection(table, columns, column, labels, meaning)


def class_names_in(table: Table, column: str, data: DataSettings, task: TaskSettings) -> dict[str, str]:
    """The name of each class number, unless the settings refer to the classes by their numbers."""
    names = {str(number): name for number, name in enumerate(table.class_names.get(column, ()))}
    beside = find_column(table, f"{column}_text") or find_column(table, f"{column}_name")
    # Words in a list follow the order of the numbers, and words in a map may be keyed by them.
    needs_numbers = data.label or isinstance(task.words, list) or any(map(str.isdigit, task.words or ()))
    if beside and not names and (task.labels or not needs_numbers):
        pairs = sorted(set(zip(map(tidy, table.cells(column)), map(tidy, table.cells(beside)), strict=True)))
        names = {number: name for number, name in pairs if name and number.isdigit()}
        is_one_to_one = all(label_key(names[number]) == label_key(name) for number, name in pairs if number in names)
        names = names if is_one_to_one and len(set(names.values())) == len(names) else {}
    keys = set(map(label_key, task.labels or ()))
    by_number = keys >= set(names) and not keys >= set(map(label_key, names.values()))
    return ({"-1": ""} if column in table.class_names else {}) | ({} if by_number else names)


def _extract(chosen: Chosen, task: TaskSettings, data: DataSettings, remarks: Remarks) -> tuple[Given, list[str]]:
    """The examples of each split, and the labels. Train has them all, unless unlabelled rows can stand in."""
    counts, usable, examples = Counter[str](), {}, {}
    for split, each in chosen.items():
        usable[split] = usable_rows(each.table, each.columns, ("label", each.label_column), each.labels, remarks)
        counts.update(each.labels[index] for index in usable[split])
    spelled = spellings(counts, task.labels, remarks)
    allowed = labels = list(task.labels or natural_order(set(spelled.values())))
    for split, each in chosen.items():
        where = f"{each.table.source}: the column {each.label_column!r}"
        if len(labels) > MAX_CLASSES:
            problem = f"{where} has {len(labels):,} different labels, over the limit of {MAX_CLASSES} classes"
            raise UserError(f"{problem}. Set data.label to the column of classes, or merge the rarer ones.")
        if strange := [index for index in usable[split] if spelled.get(each.labels[index]) not in allowed]:
            found = f"{each.table.place(strange[0])} has the label {quoted(each.labels[strange[0]])}"
            among = f"{'task.labels' if task.labels else 'the training labels'} ({listed(allowed, 20)})"
            raise UserError(f"{found}, which is not among {among}. Correct it, add it there, or set data.no_label.")
        examples[split] = [each.example(index, spelled[each.labels[index]]) for index in usable[split]]
        if split == "train" and not (task.labels and data.unlabelled):
            allowed = natural_order({example.label for example in examples[split]})
            if missing := [label for label in task.labels or () if label not in allowed]:
                raise UserError(f"{where} has no example of {listed(missing)}. Add some, or change task.labels.")
            if len(allowed) < 2:
                raise UserError(f"{where} has only {listed(allowed)}. Give at least two classes, or set data.label.")
    return examples, labels


def _unlabelled(chosen: Chosen, splits: Splits, data: DataSettings, remarks: Remarks) -> list[Example]:
    """The training rows without a label and the rows of data.unlabelled, less any text of dev or test."""
    train, *others = chosen.values()
    found = [train.example(index) for index, label in enumerate(train.labels) if not label]
    given = (each.example(index) for each in others for index in range(len(each.labels)))
    held_out = set(map(text_key, [*splits.dev, *splits.test, *given])) if found or data.unlabelled else set()
    found = [example for example in found if any(key := text_key(example)) and key not in held_out]
    if data.unlabelled:
        # A space as the separator would take the first word of each plain line for a label.
        settings = data.model_copy(update={"separator": None}) if data.separator in ("space", " ") else data
        inputs = open_inputs(data.unlabelled, list(train.columns), train.columns, settings)
        found += sample_rows(inputs, data, held_out, [*splits.train, *splits.dev, *splits.test], remarks)
    return found


def as_read(rows: Sequence[Example], labels: Sequence[str], given: Sequence[Sequence[str]]) -> str:
    """The labels with their counts, and the first row. `given` holds each row's labels."""
    counts = Counter(label for own in given for label in own)
    shown = ", ".join(f"{quoted(label)} {counts[label]:,}" for label in labels[:SHOWN_LABELS])
    if rest := labels[SHOWN_LABELS:]:
        shown += f", and {len(rest):,} more with {min(counts[x] for x in rest):,} to {max(counts[x] for x in rest):,}"
    texts = " ".join(quoted(text, 80) for text in rows[0].fields.values())
    return f"Labels: {shown}\nFirst row: {texts} -> {listed(given[0]) or 'no label'}"


def check_texts(
    rows: Sequence[Example], labels: Sequence[str], source: str, columns: Mapping[str, str], data: DataSettings
) -> None:
    """A column with hardly any different values holds no texts, unless it was asked for and they tell the labels."""
    texts = set(map(text_key, rows))
    if len(rows) < max(FEWEST_ROWS, 4 * len(texts)) or len(texts) > max(len(labels), 3):
        return
    is_meant = data.text or all(slot == column for slot, column in columns.items())
    if len(texts) == 1 or not is_meant or len({(text_key(row), row.label, row.reference) for row in rows}) > len(texts):
        found = "the same text" if len(texts) == 1 else f"only {len(texts)} different texts"
        raise UserError(
            f"{source}: all {len(rows):,} rows have {found} in {listed(list(columns.values()))}, such as "
            f"{quoted(' '.join(rows[0].fields.values()))}. Set data.text to the column of texts, or add other texts."
        )


def check_label_sets(given: Sequence[Sequence[str]], where: str, are_named: bool, remarks: Remarks) -> None:
    """With several labels a row. Labels that task.labels names are taken as meant."""
    if are_named or len(given) < FEWEST_ROWS:
        return
    counts = Counter(label for own in given for label in own)
    if always := [label for label, count in counts.items() if count == len(given)]:
        raise UserError(
            f"{where} gives every row the label {quoted(always[0])}, so there is nothing to learn about it. "
            "Set data.label to the right column or, if this is meant, list the labels in task.labels."
        )
    pairs = Counter(pair for own in given for pair in combinations(own, 2))
    if twins := [pair for pair, count in pairs.items() if 2 < count == counts[pair[0]] == counts[pair[1]]]:
        remarks.warnings.append(
            f"{where} never has {quoted(twins[0][0])} without {quoted(twins[0][1])}, or the reverse. "
            "If they are parts of one name, list the labels in task.labels."
        )
