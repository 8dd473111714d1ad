"""From settings to the splits that a run works on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from promptopt.data.columns import names_a_label
from promptopt.data.examples import Example, Splits
from promptopt.data.extraction import Selection, extract, select
from promptopt.data.records import Reading
from promptopt.data.remarks import Remarks, counted, listed
from promptopt.data.sources import Source, read_source
from promptopt.data.splitting import repeat_warnings, split_by_share, split_by_shots
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.settings import DataSettings, HubSource, TaskSettings

PRESET_SHOTS = 16


@dataclass(frozen=True)
class Loaded:
    splits: Splits
    # For each slot, the column that filled it.
    columns: dict[str, str]
    notes: list[str]
    warnings: list[str]


def load_splits(
    data: DataSettings, task: TaskSettings, slots: Sequence[str], tables: Mapping[str, Table] | None = None
) -> Loaded:
    """`tables`, by split, replaces any source that the settings name."""
    reading = _reading(data, slots)
    if unknown := sorted(set(tables or ()) - {"train", "dev", "test"}):
        raise UserError(f"The splits are train, dev and test, not {listed(unknown)}.")
    source = read_source(data, task, reading) if tables is None else Source(tables)
    return _load(source, data, task, slots, reading.remarks)


def load_test(data: DataSettings, task: TaskSettings, slots: Sequence[str]) -> Loaded:
    """As `load_splits`, but a test file is enough. Train and dev are then empty."""
    reading = _reading(data, slots)
    remarks = reading.remarks
    source = read_source(data, task, reading)
    if "train" in source.tables:
        return _load(source, data, task, slots, remarks)
    if "test" not in source.tables:
        raise UserError("There is no data to evaluate on. Set data.test to a file of texts and labels.")
    selection = _select(source.tables["test"], None, _preset(source, data, task), data, task, slots)
    examples, labels = extract({"test": selection}, task, remarks)
    remarks.notes.insert(0, _describe(selection, labels))
    remarks.warnings.extend(repeat_warnings(examples))
    splits = Splits([], [], examples["test"], labels)
    return Loaded(splits, dict(selection.columns), remarks.notes, remarks.warnings)


def _reading(data: DataSettings, slots: Sequence[str]) -> Reading:
    return Reading(data.header, data.encoding, [name for name in (data.text, data.label, *slots) if name])


def _load(source: Source, data: DataSettings, task: TaskSettings, slots: Sequence[str], remarks: Remarks) -> Loaded:
    if "train" not in source.tables:
        raise UserError(
            "There is no training data. Set data.train to a file of texts and labels, or data.dir to a "
            "folder with a train file."
        )
    preset = _preset(source, data, task)
    selections = _select_all(source, preset, data, task, slots, remarks)
    if task.hub and not preset and task.hub.values != task.labels:
        train = selections["train"]
        if (train.columns.get("text"), train.label_column) == (task.hub.text, task.hub.label):
            remarks.warnings.append(
                f"{train.table.source}: took the labels as task={task.name}'s own. If this is a copy of "
                f"{task.hub.id}, whose labels differ, name its folder with data.hub instead."
            )
    examples, labels = extract(selections, task, remarks)
    remarks.notes.insert(0, _describe(selections["train"], labels))
    shots = data.shots or (PRESET_SHOTS if source.is_hub and task.hub else None)
    splits = arrange(examples, labels, shots, data.seed, remarks)
    return Loaded(splits, dict(selections["train"].columns), remarks.notes, remarks.warnings)


def _preset(source: Source, data: DataSettings, task: TaskSettings) -> HubSource | None:
    """The preset's columns and label values, if they describe this source."""
    hub = task.hub
    if hub is None or not source.is_hub or data.label not in (None, hub.label):
        return None
    if task.labels is not None and len(task.labels) != len(hub.values):
        raise UserError(
            f"task.labels has {len(task.labels)} labels, but task.hub.values has {len(hub.values)}. "
            "List one hub value for each label."
        )
    columns = next(iter(source.tables.values())).columns
    return hub if data.hub is None or (hub.label in columns and (data.text or hub.text) in columns) else None


def _select(
    table: Table,
    like: Selection | None,
    preset: HubSource | None,
    data: DataSettings,
    task: TaskSettings,
    slots: Sequence[str],
) -> Selection:
    if preset is None:
        return select(table, slots, data, task, like)
    data = data.model_copy(update={"text": data.text or preset.text, "label": preset.label})
    return select(table, slots, data, task, like, preset.values)


def _select_all(
    source: Source,
    preset: HubSource | None,
    data: DataSettings,
    task: TaskSettings,
    slots: Sequence[str],
    remarks: Remarks,
) -> dict[str, Selection]:
    """Train, then whichever of the other tables serve as dev and test."""
    tables = source.tables
    train = _select(tables["train"], None, preset, data, task, slots)
    selections = {"train": train}
    if "dev" in tables:
        selections["dev"] = _select(tables["dev"], train, preset, data, task, slots)
    if "test" in tables:
        # Competitions and benchmarks hide their test labels: the column is missing, empty or all -1.
        table = tables["test"]
        if data.test or not table.rows or names_a_label(table, train.label_column):
            test = _select(table, train, preset, data, task, slots)
            if data.test or not set(test.labels) <= {"", "-1"} or "-1" in set(train.labels) & set(test.labels):
                selections["test"] = test
        if "test" not in selections:
            remarks.notes.append(f"{table.source} has no labels, so it is not used")
    if "dev" in selections and "test" not in selections and (source.is_hub or "test" in tables):
        selections["test"] = selections.pop("dev")
        remarks.notes.append(f"Testing on {selections['test'].table.source}, and drawing dev from train")
    elif source.is_hub and task.hub:
        selections.pop("dev", None)
    return selections


def arrange(
    given: Mapping[str, list[Example]], labels: Sequence[str], shots: int | None, seed: int, remarks: Remarks
) -> Splits:
    pool, dev, test = given["train"], given.get("dev"), given.get("test")
    if dev is not None:
        train = pool
        if shots:
            train, dev = (split_by_shots(part, seed, shots, with_dev=False)[0] for part in (pool, dev))
        taken = f"Took {shots} a class from train and dev:" if shots else "Using"
        note = f"{taken} {len(train):,} train, {len(dev):,} dev, {len(test or ()):,} test rows"
    else:
        train, dev, rest = (
            split_by_shots(pool, seed, shots) if shots else split_by_share(pool, seed, with_test=test is None)
        )
        made = f"{len(train):,} train, {len(dev):,} dev"
        if test is None:
            test, note = rest, f"Split {counted(len(pool), 'row')} into {made}, {len(rest):,} test"
        else:
            note = f"Drew {made} from {counted(len(pool), 'training row')}; {len(test):,} test"
    remarks.notes.append(note)
    used = {"train": train, "dev": dev, "test": test or []}
    remarks.warnings.extend(repeat_warnings(given if len(given) == 1 else used))
    if not dev:
        dev = train
        remarks.warnings.append("No class has an example to spare, so dev is a copy of train. Add more rows.")
    sizes = Counter(example.label for example in pool)
    if shots and (few := [label for label in labels if sizes[label] < shots * (1 if "dev" in given else 2)]):
        remarks.warnings.append(f"Too few rows for data.shots={shots} of {listed(few)}: used what there is.")
    elif rare := [label for label in labels if sizes[label] < 3 and "dev" not in given]:
        remarks.warnings.append(
            f"Fewer than 3 rows have the label {listed(rare)}, too few to be in every split. "
            "Check the spelling, or add rows."
        )
    return Splits(train, dev, test or [], labels)


def _describe(selection: Selection, labels: Sequence[str]) -> str:
    table = selection.table
    texts = ", ".join(f"{slot} from {column!r}" for slot, column in selection.columns.items())
    header = "" if table.has_header else " (no header)"
    return (
        f"Read {counted(len(table.rows), 'row')} of {table.source}{header}: "
        f"{texts}, {counted(len(labels), 'label')} from {selection.label_column!r} ({listed(labels)})"
    )
