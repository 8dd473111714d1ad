"""The rows of any kind of task, from one file or several. A classifier may have examples of all, some or no classes."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from promptopt.data.columns import find_column, label_column, slot_columns
from promptopt.data.examples import Example, Splits
from promptopt.data.generating import FieldParser, ReferenceParser, StyleParser
from promptopt.data.inputs import open_inputs
from promptopt.data.label_sets import LabelSetParser
from promptopt.data.labels import UNDECIDED, class_names_in, descriptions, label_key, tidy
from promptopt.data.loading import ClassParser, Loaded
from promptopt.data.nested import is_annotated, merge_flags
from promptopt.data.remarks import Remarks, counted, listed
from promptopt.data.sameness import folded, one_of_each, text_key
from promptopt.data.sources import Tables, read_source
from promptopt.data.table import Table, check_rows, read_options
from promptopt.data.unlabelled import KEPT_ROWS, as_in_pool, sample_rows
from promptopt.errors import SeveralLabels, UserError
from promptopt.settings import DataSettings, TaskSettings

# A label without examples needs this many unlabelled rows to be learned from.
ROWS_A_LABEL = 2
PARSERS = {"multilabel": LabelSetParser, "generate": ReferenceParser, "style": StyleParser, "custom": FieldParser}


def read_rows(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], tables: Tables | None, test_is_enough: bool
) -> Loaded:
    """Training data that plainly has several labels a row is read as for `multilabel`, and `Loaded.kind` says so."""
    if task.kind in PARSERS:
        return PARSERS[task.kind](data, task, slots).load(tables, test_is_enough)
    parser = ClassParser(data, task, slots)
    has_train = data.train or data.dir or data.hub or data.root or task.hub or "train" in (tables or {})
    try:
        if data.unlabelled and not (has_train or test_is_enough or task.name == "sample"):
            loaded = _without_labels(parser, tables)
        else:
            loaded = parser.load(tables, test_is_enough)
    except SeveralLabels:
        may_switch = task.verbalizer == "fitted" and not (test_is_enough or task.words)
        if may_switch and (several := LabelSetParser(data, task, slots).load_if_certain(tables)):
            return several
        raise
    return _with_pool(loaded, data, task, test_is_enough)


def _with_pool(loaded: Loaded, data: DataSettings, task: TaskSettings, test_is_enough: bool) -> Loaded:
    """The pool keeps one row of each group of copies, and no copy of a labelled row."""
    splits = loaded.splits
    rows: list[Example] = []
    if splits.unlabelled:
        train, dev, test = (as_in_pool(part, splits.unlabelled) for part in (splits.train, splits.dev, splits.test))
        splits = replace(splits, train=train, dev=dev, test=test)
        if task.verbalizer == "fitted" or data.unlabelled or data.teacher:
            rows = one_of_each(splits.unlabelled, [*train, *dev, *test])
    present = {row.label for row in splits.train}
    if (missing := [label for label in splits.labels if label not in present]) and not test_is_enough:
        if task.verbalizer != "fitted":
            raise UserError(f"There is no example of {listed(missing)}. Add some, or set task.verbalizer=fitted.")
        if len(rows) < ROWS_A_LABEL * len(missing):
            raise UserError(
                f"There is no example of {listed(missing)}, and data.unlabelled has only {counted(len(rows), 'row')} "
                f"to learn {'it' if len(missing) == 1 else 'them'} from. Add rows, or change task.labels."
            )
        if present:
            warning = f"There is no example of {listed(missing)}, so the unlabelled rows most like it stand in."
            loaded.warnings.append(warning)
    descriptions(task, splits.labels)
    kept = random.Random(data.seed).sample(rows, min(len(rows), KEPT_ROWS))
    return replace(loaded, splits=replace(splits, unlabelled=kept))


def _without_labels(parser: ClassParser, tables: Tables | None) -> Loaded:
    data = parser.data
    task = parser.task
    labels = task.labels or []
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise UserError("Without data.train, name two or more different classes, as in task.labels=[billing,login].")
    if task.verbalizer != "fitted" or data.dev:
        raise UserError("Without data.train, a run needs task.verbalizer=fitted, and no data.dev.")
    tested = Loaded(Splits([], [], [], labels), {}, [], [])
    if data.test or tables:
        tested = parser.load(tables, True)
    inputs = open_inputs(str(data.unlabelled), parser.slots, tested.columns, data)
    remarks = Remarks([f"The labels are {listed(labels, 20)}", *tested.notes], tested.warnings)
    rows = sample_rows(inputs, data, set(map(text_key, tested.splits.test)), (), remarks)
    splits = replace(tested.splits, unlabelled=rows)
    return Loaded(splits, inputs.slots, remarks.notes, remarks.warnings, tested.label_column)


def joined_files(data: DataSettings, task: TaskSettings, slots: Sequence[str], remarks: Remarks) -> Tables:
    """Join the files of `data.train=[a.csv,b.csv]`. Those with labels may differ in layout, and others go by names."""
    assert isinstance(data.train, list)
    options = replace(read_options(data, slots), remarks=remarks)
    alone = dict.fromkeys(["dir", "root", "dev", "test"])
    tables: dict[str, Table] = {}
    like: dict[str, str] = {}
    meaning: dict[str, str] = {}
    for name in data.train:
        found = read_source(data.model_copy(update={"train": name} | (alone if tables else {})), task, options, None)[0]
        for split, table in (found if task.generates or data.label else merge_flags(found, remarks)).items():
            if not table.rows:
                raise UserError(f"{table.source} is empty. Remove it from the settings.")
            if not task.generates:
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
    """Return the column of each slot and, under the empty name, of the labels."""
    if like:
        # A number names a column of the first file only, unless this one has a column of that name.
        data = data.model_copy(update={key: find_column(table, getattr(data, key)) for key in ("text", "label")})
    columns = slot_columns(table, slots, data, like)
    return columns | {"": label_column(table, data, columns.values(), like.get(""))}


def _reduced(table: Table, own: Mapping[str, str], names: Mapping[str, str], meaning: Mapping[str, str]) -> Table:
    """Keep the texts and the labels, under the first file's names, with class numbers replaced by their names."""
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
