"""From settings to the splits that a classification run works on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from promptopt.data.columns import names_a_label, note_unused_prose
from promptopt.data.examples import Example, Splits
from promptopt.data.extraction import Selection, extract, select
from promptopt.data.inputs import open_inputs
from promptopt.data.label_cells import merge_flags
from promptopt.data.records import reading_for
from promptopt.data.remarks import Remarks, counted, listed
from promptopt.data.sources import read_source
from promptopt.data.splitting import arrange, text_key
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings, TaskSettings

PRESET_SHOTS = 16


@dataclass(frozen=True)
class Loaded:
    """A run's splits, the column that filled each slot, and what to tell the user about reading them."""

    splits: Splits
    columns: dict[str, str]
    notes: list[str]
    warnings: list[str]


def load_test(data: DataSettings, task: TaskSettings, slots: Sequence[str]) -> Loaded:
    """As `load_splits`, but a test file is enough. Train and dev are then empty."""
    return load_splits(data.model_copy(update={"unlabelled": None}), task, slots, test_is_enough=True)


def load_splits(
    data: DataSettings,
    task: TaskSettings,
    slots: Sequence[str],
    tables: Mapping[str, Table] | None = None,
    test_is_enough: bool = False,
) -> Loaded:
    """`tables`, by split, replaces any source that the settings name."""
    reading = reading_for(data, slots)
    remarks = reading.remarks
    tables, is_hub = read_source(data, task, reading, tables)
    if "train" not in tables:
        tables = {"test": tables["test"]} if test_is_enough and "test" in tables else {}
    selections = _select_all(tables, is_hub, data, task, slots, remarks) if tables else {}
    examples, labels = extract(selections, task, remarks) if selections else ({}, [])
    if is_hub and task.hub and not data.shots:
        data = data.model_copy(update={"shots": PRESET_SHOTS})
    splits = arrange(examples, labels, data, remarks, test_is_enough)
    first = next(iter(selections.values()))
    table, texts = first.table, ", ".join(f"{slot} from {column!r}" for slot, column in first.columns.items())
    read = f"Read {counted(len(table.rows), 'row')} of {table.source}" + " (no header)" * (not table.has_header)
    remarks.notes.insert(
        0, f"{read}: {texts}, {counted(len(labels), 'label')} from {first.label_column!r} ({listed(labels)})"
    )
    note_unused_prose(table, [*first.columns.values(), first.label_column], remarks)
    if splits.train:
        splits = replace(splits, unlabelled=_unlabelled(selections, splits, data, remarks))
    return Loaded(splits, first.columns, remarks.notes, remarks.warnings)


def _select_all(
    tables: Mapping[str, Table],
    is_hub: bool,
    data: DataSettings,
    task: TaskSettings,
    slots: Sequence[str],
    remarks: Remarks,
) -> dict[str, Selection]:
    """Train, then whichever of the other tables serve as dev and test."""
    hub, names = task.hub, next(iter(tables.values())).columns
    # A preset's columns and label values hold for its own hub set, and for another that has those columns.
    if (
        hub
        and is_hub
        and data.label in (None, hub.label)
        and (not data.hub or {hub.label, data.text or hub.text} <= set(names))
    ):
        if task.labels is not None and len(task.labels) != len(hub.values):
            raise UserError(f"task.hub.values needs one value for each of the {len(task.labels)} task.labels.")
        data = data.model_copy(update={"text": data.text or hub.text, "label": hub.label})
    else:
        task = task.model_copy(update={"hub": None})
        if hub and hub.values != task.labels and {hub.text, hub.label} <= set(names) and "train" in tables:
            fix = f"If this is a copy of {hub.id}, whose labels differ, name its folder with data.hub instead."
            remarks.warn(f"{tables['train'].source}: took the labels as task={task.name}'s own. {fix}")
    tables = tables if data.label else merge_flags(tables, remarks)
    chosen: dict[str, Selection] = {}
    for split, table in tables.items():
        train = chosen.get("train")
        # Competitions and benchmarks hide their test labels: the column is missing, empty or all -1.
        may_hide = train if split == "test" and not data.test and table.rows else None
        if not may_hide or names_a_label(table, may_hide.label_column):
            chosen[split] = select(table, slots, data, task, train, remarks)
        if may_hide and (
            split not in chosen or set(chosen[split].labels) <= {"", "-1"} - (set(may_hide.labels) - {""})
        ):
            chosen.pop(split, None)
            remarks.note(f"{table.source} has no labels, so it is not used")
    if "dev" in chosen and "test" not in chosen and (is_hub or "test" in tables):
        chosen["test"] = chosen.pop("dev")
        remarks.note(f"Testing on {chosen['test'].table.source}, and drawing dev from train")
    elif is_hub and hub:
        chosen.pop("dev", None)
    return chosen


def _unlabelled(
    chosen: Mapping[str, Selection], splits: Splits, data: DataSettings, remarks: Remarks
) -> Sequence[Example]:
    """The training rows without a label and the rows of data.unlabelled, less any text of dev or test."""
    train, *others = chosen.values()
    found = [train.example(index, "") for index, label in enumerate(train.labels) if not label]
    if data.unlabelled:
        # A space as the separator would take the first word of each plain line for a label.
        settings = data.model_copy(update={"separator": None}) if data.separator in ("space", " ") else data
        inputs = open_inputs(data.unlabelled, list(train.columns), train.columns, settings)
        found += [Example(row.fields, "") for row in inputs.rows]
        remarks.warnings.extend(inputs.warnings)
    given = (each.example(index, "") for each in others for index in range(len(each.labels)))
    held_out = set(map(text_key, [*splits.dev, *splits.test, *given])) if found else set()
    return tuple(example for example in found if any(key := text_key(example)) and key not in held_out)
