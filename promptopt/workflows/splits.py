"""A run's data: read from the user's files once, and from the run's own copy afterwards."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat

from promptopt.data.examples import Example, Splits
from promptopt.data.loading import Loaded
from promptopt.data.remarks import Remarks
from promptopt.data.table import Table
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import StoredData
from promptopt.runs.storage import read_record, write_atomically
from promptopt.settings import Settings, TaskSettings
from promptopt.tasks import read_for, task_of
from promptopt.workflows.several_files import joined_files

log = logging.getLogger(__name__)


def read_splits(settings: Settings, tables: Mapping[str, Table] | None = None, test_is_enough: bool = False) -> Loaded:
    """With `test_is_enough`, train and dev may be empty."""
    data, remarks = settings.data, Remarks()
    if isinstance(data.train, list) and tables is None:
        tables = joined_files(data, settings.task, remarks)
    loaded = read_for(data, settings.task, tables, test_is_enough)
    loaded = replace(loaded, notes=remarks.notes + loaded.notes, warnings=remarks.warnings + loaded.warnings)
    for note in loaded.notes:
        log.info(note)
    for warning in loaded.warnings:
        log.warning(warning)
    return loaded


def as_read(settings: Settings, loaded: Loaded) -> Settings:
    """The settings with the kind of task that the data turned out to call for."""
    changes = {"kind": loaded.kind, "name": loaded.kind} if loaded.kind else {}
    return settings.model_copy(update={"task": settings.task.model_copy(update=changes)})


def template_slots(task: TaskSettings) -> list[str]:
    return task_of(task.kind).slots(task)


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
    labels, unlabelled = folder.manifest().labels, [Example(fields, "") for fields in stored.unlabelled]
    return Splits(
        examples("train"), examples("dev"), examples("test"), labels, styles, unlabelled, stored.test_was_drawn
    )
