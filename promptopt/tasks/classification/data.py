"""The rows of a classification run, which may have labels for all of its classes, for some or for none."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from promptopt.data.examples import Example, Splits
from promptopt.data.inputs import open_inputs
from promptopt.data.labels import label_key
from promptopt.data.loading import Loaded, load_splits
from promptopt.data.remarks import counted, listed
from promptopt.data.splitting import text_key
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

# A run keeps a sample of at most this many unlabelled rows.
KEPT_UNLABELLED = 2000
# A label without examples needs this many unlabelled rows to be learned from.
ROWS_A_LABEL = 2


def load(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], tables: Mapping[str, Table] | None, for_eval: bool
) -> Loaded:
    fitted, labelled = (
        task.verbalizer == "fitted",
        tables or data.train or data.dir or data.hub or data.root or task.hub,
    )
    if data.unlabelled and not (labelled or for_eval or task.name == "sample"):
        loaded = _without_labels(data, task, slots)
    else:
        loaded = load_splits(
            data if fitted else data.model_copy(update={"unlabelled": None}), task, slots, tables, for_eval
        )
    splits, warnings = loaded.splits, list(loaded.warnings)
    rows = list(splits.unlabelled) if fitted else []
    if data.unlabelled and not (fitted or for_eval):
        warnings.append("data.unlabelled has no effect, because only task.verbalizer=fitted uses it.")
    present = {row.label for row in splits.train}
    if (missing := [label for label in splits.labels if label not in present]) and not for_eval:
        if len(set(map(text_key, rows))) < ROWS_A_LABEL * len(missing):
            raise UserError(
                f"There is no example of {listed(missing)}, and data.unlabelled has only {counted(len(rows), 'row')} "
                f"to learn {'it' if len(missing) == 1 else 'them'} from. Add rows, or change task.labels."
            )
        if present:
            warnings.append(f"There is no example of {listed(missing)}, so the unlabelled rows most like it stand in.")
    descriptions(task, splits.labels)
    kept = random.Random(data.seed).sample(rows, min(len(rows), KEPT_UNLABELLED))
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


def _without_labels(data: DataSettings, task: TaskSettings, slots: Sequence[str]) -> Loaded:
    labels = task.labels or list(task.descriptions or ())
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise UserError("Without data.train, name two or more different classes, as in task.labels=[billing,login].")
    if task.verbalizer != "fitted" or data.dev:
        raise UserError("Without data.train, a run needs task.verbalizer=fitted, and no data.dev.")
    given = task.model_copy(update={"labels": labels})
    tested = (
        load_splits(data, given, slots, None, True) if data.test else Loaded(Splits([], [], [], labels), {}, [], [])
    )
    inputs = open_inputs(str(data.unlabelled), slots, tested.columns, data)
    held_out, rows = set(map(text_key, tested.splits.test)), [Example(row.fields, "") for row in inputs.rows]
    rows = [row for row in rows if any(key := text_key(row)) and key not in held_out]
    note = f"Read {counted(len(rows), 'unlabelled row')} of {data.unlabelled}, for the labels {listed(labels)}"
    splits = replace(tested.splits, unlabelled=rows)
    return Loaded(splits, inputs.slots, [note, *tested.notes], inputs.warnings + tested.warnings, tested.label_column)
