"""A run's rows: read from the user's files or a teacher's run, and kept in the run's folder, which outlives both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path

from promptopt.config.compose import settings_for_rows
from promptopt.config.overrides import Overrides
from promptopt.data.examples import Example, Remarks, Splits, counted, listed
from promptopt.data.loading import Loaded, read_rows
from promptopt.data.sameness import are_copies, one_of_each, text_key, unseen
from promptopt.data.sources import Tables, open_inputs
from promptopt.data.splitting import FEWEST_A_LABEL, sample_rows, with_test_limit, with_unseen_test
from promptopt.errors import UserError
from promptopt.prompts.prompt import Template
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.loading import read_export
from promptopt.runs.records import StoredData
from promptopt.runs.storage import read_record, write_atomically
from promptopt.settings import Settings, TaskSettings


def template_slots(task: TaskSettings) -> list[str]:
    """Return the template's slots that the data must fill."""
    slots = Template.parse(task.template, task.generates).slots if task.template else ["text"]
    if task.kind == "generate" and not slots:
        raise UserError("task.template needs {text}, or another column's name, for the input.")
    if task.kind == "style" and slots != ["text"]:
        raise UserError("For style transfer, {text} must be the only slot for data in task.template.")
    return slots


def read_splits(settings: Settings, tables: Tables | None = None, test_is_enough: bool = False) -> Loaded:
    """`tables` replaces any source that the settings name. With `test_is_enough`, train and dev may be empty."""
    data = settings.data
    task = settings.task
    slots = template_slots(task)
    if data.teacher and not test_is_enough:
        has_train = any((data.train, data.dev, data.dir, data.root, data.hub, task.hub)) or "train" in (tables or {})
        own = read_rows(data, task, slots, tables, not has_train) if has_train or data.test or tables else None
        loaded = _student_rows(settings, own)
    else:
        loaded = read_rows(data, task, slots, tables, test_is_enough)
    remarks = Remarks(loaded.notes, loaded.warnings)
    loaded = replace(loaded, splits=with_test_limit(loaded.splits, data.max_test, remarks))
    loaded.announce()
    return loaded


def read_new_run(settings: Settings, typed: Overrides, tables: Tables | None = None) -> tuple[Settings, Loaded]:
    """Return the settings as the rows call for them, and the rows. `typed` are the overrides behind `settings`."""
    loaded = read_splits(settings, tables)
    return settings_for_rows(settings, typed, loaded), loaded


def by_split(splits: Splits) -> dict[str, list[Example]]:
    return {"train": list(splits.train), "dev": list(splits.dev), "test": list(splits.test)}


def store_splits(folder: RunFolder, splits: Splits) -> None:
    def rows(parts: Mapping[str, Sequence[Example]]) -> dict[str, list[tuple[dict[str, str], str]]]:
        return {name: [(dict(e.fields), e.label) for e in examples] for name, examples in parts.items()}

    parts = by_split(splits)
    references = {name: [e.reference for e in each] for name, each in parts.items() if any(e.reference for e in each)}
    stored = StoredData(
        splits=rows(parts),
        references=references,
        styles=rows(splits.styles),
        unlabelled=[dict(row.fields) for row in splits.unlabelled],
        test_was_drawn=splits.test_was_drawn,
    )
    write_atomically(folder.data_file, stored.model_dump_json())


def stored_splits(folder: RunFolder) -> Splits:
    stored = read_record(folder.data_file, StoredData)

    def examples(name: str) -> list[Example]:
        references = chain(stored.references.get(name, ()), repeat(""))
        return [Example(*row, reference) for row, reference in zip(stored.splits[name], references, strict=False)]

    styles = {name: [Example(*row) for row in rows] for name, rows in stored.styles.items()}
    labels = folder.manifest().labels
    unlabelled = [Example(fields, "") for fields in stored.unlabelled]
    return Splits(
        examples("train"), examples("dev"), examples("test"), labels, styles, unlabelled, stored.test_was_drawn
    )


def teacher_of(settings: Settings, splits: Splits) -> Export:
    """Where the student is tested on rows that joined the teacher's fit, this is the teacher from before they did."""
    folder = RunFolder(Path(str(settings.data.teacher)).expanduser())
    if folder.held_out_export_file.is_file() and any(are_copies(splits.test, stored_splits(folder).test)):
        return read_record(folder.held_out_export_file, Export)
    return read_export(folder.path)


def _student_rows(settings: Settings, own: Loaded | None) -> Loaded:
    """`own` is what the settings name. The teacher's run gives the labelled and unlabelled rows that they do not."""
    data = settings.data
    folder = RunFolder(Path(str(data.teacher)).expanduser())
    manifest = folder.manifest()
    theirs = stored_splits(folder)
    export = read_export(folder.path)
    if export.task != "classify":
        raise UserError(f"data.teacher must be a classifier with one label a row, and {folder.path} is not.")
    slots = export.slots
    if set(slots) != set(template_slots(settings.task)):
        raise UserError(f"The teacher reads {listed(slots)}. Give task.template the same slots.")
    labels = own.splits.labels if own and own.splits.train else settings.task.labels or export.labels
    if set(labels) != set(export.labels):
        raise UserError(
            f"The teacher has the labels {listed(export.labels, 20)}, and this run has {listed(labels, 20)}. "
            "Name a teacher with the same labels."
        )
    remarks = Remarks(list(own.notes), list(own.warnings)) if own else Remarks()
    splits = own.splits if own else theirs
    if not (own and own.splits.train):
        # With a test file of its own, the student can learn from the rows that the teacher drew for its test.
        spare = unseen(theirs.test, splits.test) if own and theirs.test_was_drawn else []
        train = [*theirs.train, *spare]
        splits = replace(theirs, train=train, labels=labels, test=splits.test, test_was_drawn=splits.test_was_drawn)
        remarks.notes.append(
            f"Took {counted(len({*map(text_key, [*train, *theirs.dev])}), 'labelled row')} from {folder.path}"
        )
        if data.unlabelled:
            inputs = open_inputs(data.unlabelled, slots, export.columns, data)
            splits = replace(splits, unlabelled=sample_rows(inputs, data, splits, remarks))
    unlabelled = one_of_each(splits.unlabelled or theirs.unlabelled, [*splits.train, *splits.dev, *splits.test])
    if len(unlabelled) < FEWEST_A_LABEL * len(labels):
        raise UserError(
            f"A teacher needs unlabelled rows to label, and {len(unlabelled):,} are too few to help. Set "
            f"data.unlabelled to a file of {FEWEST_A_LABEL * len(labels):,} texts or more. A thousand are better."
        )
    head = teacher_of(settings, splits).head
    seen = [*theirs.train, *theirs.dev, *theirs.unlabelled, *(theirs.test if head and head.includes_test else ())]
    splits = with_unseen_test(replace(splits, unlabelled=unlabelled), seen, "what the teacher learned from", remarks)
    source = own or manifest
    return Loaded(splits, source.columns, remarks.notes, remarks.warnings, source.label_column)
