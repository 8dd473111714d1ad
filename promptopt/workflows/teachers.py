"""`data.teacher`: the rows of a student, none of whose test texts its teacher has seen."""

from dataclasses import replace
from pathlib import Path

from promptopt.config.overrides import DATA_SOURCES
from promptopt.data.examples import Splits
from promptopt.data.inputs import open_inputs
from promptopt.data.loading import Loaded
from promptopt.data.remarks import Remarks, counted, listed
from promptopt.data.sameness import are_copies, one_of_each, text_key, unseen
from promptopt.data.splitting import with_unseen_test
from promptopt.data.unlabelled import FEWEST_A_LABEL, sample_rows
from promptopt.errors import UserError
from promptopt.prompts.prompt import Template
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder
from promptopt.runs.storage import read_record
from promptopt.settings import Settings
from promptopt.tasks import task_of
from promptopt.workflows.exports import read_export
from promptopt.workflows.stored_rows import stored_splits


def teacher_of(settings: Settings, splits: Splits) -> Export:
    """Where the student is tested on rows that joined the teacher's fit, this is the teacher from before they did."""
    folder = RunFolder(Path(str(settings.data.teacher)).expanduser())
    if folder.held_out_export_file.is_file() and any(are_copies(splits.test, stored_splits(folder).test)):
        return read_record(folder.held_out_export_file, Export)
    return read_export(folder.path)


def has_own_rows(settings: Settings) -> bool:
    sources = (key for key in DATA_SOURCES if key != "data.test")
    return settings.task.hub is not None or any(getattr(settings.data, key.removeprefix("data.")) for key in sources)


def student_rows(settings: Settings, own: Loaded | None) -> Loaded:
    """`own` is what the settings name. The teacher's run gives the labelled and unlabelled rows that they do not."""
    folder, data = RunFolder(Path(str(settings.data.teacher)).expanduser()), settings.data
    manifest, theirs, export = folder.manifest(), stored_splits(folder), read_export(folder.path)
    if export.task_kind != "classify":
        raise UserError(f"data.teacher must be a classifier with one label a row, and {folder.path} is not.")
    slots = Template.unchecked(export.source_template).slots
    if set(slots) != set(task_of("classify").slots(settings.task)):
        raise UserError(f"The teacher reads {listed(slots)}. Give task.template the same slots.")
    labels = own.splits.labels if own and own.splits.train else settings.task.labels or export.labels
    if set(labels) != set(export.labels):
        raise UserError(
            f"The teacher has the labels {listed(export.labels, 20)}, and this run has {listed(labels, 20)}. "
            "Name a teacher with the same labels."
        )
    remarks, splits = Remarks(list(own.notes), list(own.warnings)) if own else Remarks(), own.splits if own else theirs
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
            known = set(map(text_key, [*splits.train, *splits.dev, *splits.test]))
            splits = replace(splits, unlabelled=sample_rows(inputs, data, known, (), remarks))
    unlabelled = one_of_each(splits.unlabelled or theirs.unlabelled, [*splits.train, *splits.dev, *splits.test])
    if len(unlabelled) < FEWEST_A_LABEL * len(labels):
        raise UserError(
            f"A teacher needs unlabelled rows to label, and {len(unlabelled):,} are too few to help. Set "
            f"data.unlabelled to a file of {FEWEST_A_LABEL * len(labels):,} texts or more. A thousand are better."
        )
    splits = _unseen_test(settings, replace(splits, unlabelled=unlabelled), theirs, remarks)
    columns, label_column = (own.columns, own.label_column) if own else (manifest.columns, manifest.label_column)
    return Loaded(splits, columns, remarks.notes, remarks.warnings, label_column)


def _unseen_test(settings: Settings, splits: Splits, theirs: Splits, remarks: Remarks) -> Splits:
    export = teacher_of(settings, splits)
    learned = theirs.test if export.head and export.head.includes_test else ()
    seen = [*theirs.train, *theirs.dev, *theirs.unlabelled, *learned]
    return with_unseen_test(splits, seen, "what the teacher learned from", remarks)
