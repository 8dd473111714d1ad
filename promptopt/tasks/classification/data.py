"""The rows of a classification run, which may have labels for all of its classes, for some or for none."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from promptopt.data.examples import Splits
from promptopt.data.inputs import open_inputs
from promptopt.data.labels import label_key
from promptopt.data.loading import Loaded, load_splits
from promptopt.data.remarks import Remarks, counted, listed
from promptopt.data.sameness import one_of_each, text_key
from promptopt.data.table import Table
from promptopt.data.unlabelled import KEPT_ROWS, as_in_pool, sample_rows
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

# A label without examples needs this many unlabelled rows to be learned from.
ROWS_A_LABEL = 2


def load(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], tables: Mapping[str, Table] | None, for_eval: bool
) -> Loaded:
    named = data.train or data.dir or data.hub or data.root or task.hub
    if data.unlabelled and not (named or "train" in (tables or {}) or for_eval or task.name == "sample"):
        loaded = _without_labels(data, task, slots, tables)
    else:
        loaded = load_splits(data, task, slots, tables, for_eval)
    splits, warnings = _apart_from_the_pool(loaded.splits), list(loaded.warnings)
    rows = list(splits.unlabelled) if task.verbalizer == "fitted" or data.unlabelled or data.teacher else []
    present = {row.label for row in splits.train}
    if (missing := [label for label in splits.labels if label not in present]) and not for_eval:
        if task.verbalizer != "fitted":
            raise UserError(f"There is no example of {listed(missing)}. Add some, or set task.verbalizer=fitted.")
        if len(rows) < ROWS_A_LABEL * len(missing):
            raise UserError(
                f"There is no example of {listed(missing)}, and data.unlabelled has only {counted(len(rows), 'row')} "
                f"to learn {'it' if len(missing) == 1 else 'them'} from. Add rows, or change task.labels."
            )
        if present:
            warnings.append(f"There is no example of {listed(missing)}, so the unlabelled rows most like it stand in.")
    descriptions(task, splits.labels)
    kept = random.Random(data.seed).sample(rows, min(len(rows), KEPT_ROWS))
    return replace(loaded, splits=replace(splits, unlabelled=kept), warnings=warnings)


def descriptions(task: TaskSettings, labels: Sequence[str]) -> dict[str, str]:
    """`task.descriptions`, under the labels' own spellings and in their order."""
    spelled = {label_key(label): label for label in labels}
    given = {
        name if name in labels else spelled.get(label_key(name), name): text
        for name, text in (task.descriptions or {}).items()
    }
    if unknown := [name for name in given if name not in labels]:
        raise UserError(f"task.descriptions has {listed(unknown)}, but the labels are {listed(labels, 20)}.")
    return {label: " ".join(given[label].split()) for label in labels if label in given}


def _apart_from_the_pool(splits: Splits) -> Splits:
    """The pool keeps one row of each group of copies, and no copy of a labelled row."""
    if not splits.unlabelled:
        return splits
    train, dev, test = (as_in_pool(rows, splits.unlabelled) for rows in (splits.train, splits.dev, splits.test))
    pool = one_of_each(splits.unlabelled, [*train, *dev, *test])
    return replace(splits, train=train, dev=dev, test=test, unlabelled=pool)


def _without_labels(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], tables: Mapping[str, Table] | None
) -> Loaded:
    labels = task.labels or []
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise UserError("Without data.train, name two or more different classes, as in task.labels=[billing,login].")
    if task.verbalizer != "fitted" or data.dev:
        raise UserError("Without data.train, a run needs task.verbalizer=fitted, and no data.dev.")
    tested = Loaded(Splits([], [], [], labels), {}, [], [])
    if data.test or tables:
        tested = load_splits(data, task, slots, tables, True)
    inputs = open_inputs(str(data.unlabelled), slots, tested.columns, data)
    remarks = Remarks([f"The labels are {listed(labels, 20)}", *tested.notes], tested.warnings)
    rows = sample_rows(inputs, data, set(map(text_key, tested.splits.test)), (), remarks)
    splits = replace(tested.splits, unlabelled=rows)
    return Loaded(splits, inputs.slots, remarks.notes, remarks.warnings, tested.label_column)
