"""A run's data: read from the user's files once, and from the run's own copy afterwards."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, repeat

from promptopt.data.examples import Example, Splits
from promptopt.data.loading import Loaded, load_splits, load_test
from promptopt.data.table import Table
from promptopt.errors import UserError
from promptopt.prompts.template import Template
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import StoredData
from promptopt.runs.storage import read_record, write_atomically
from promptopt.settings import Settings
from promptopt.tasks.custom import data as custom
from promptopt.tasks.generation import data as generation
from promptopt.tasks.style import data as style

log = logging.getLogger(__name__)
_LOADERS = {"style": style.load, "generate": generation.load, "custom": custom.load}


def read_splits(settings: Settings, tables: Mapping[str, Table] | None = None) -> Loaded:
    load = load_splits if settings.task.kind == "classify" else _LOADERS[settings.task.kind]
    return _announce(load(settings.data, settings.task, template_slots(settings), tables))


def read_test(settings: Settings) -> Loaded:
    kind = settings.task.kind
    load = load_test if kind == "classify" else partial(_LOADERS[kind], test_is_enough=True)
    return _announce(load(settings.data, settings.task, template_slots(settings)))


def by_split(splits: Splits) -> dict[str, list[Example]]:
    return {"train": list(splits.train), "dev": list(splits.dev), "test": list(splits.test)}


def store_splits(folder: RunFolder, splits: Splits) -> None:
    def rows(parts: Mapping[str, Sequence[Example]]) -> dict[str, list[tuple[dict[str, str], str]]]:
        return {name: [(dict(e.fields), e.label) for e in examples] for name, examples in parts.items()}

    parts = by_split(splits)
    references = {name: [e.reference for e in each] for name, each in parts.items() if any(e.reference for e in each)}
    stored = StoredData(splits=rows(parts), references=references, styles=rows(splits.styles))
    write_atomically(folder.data_file, stored.model_dump_json())


def stored_splits(folder: RunFolder) -> Splits:
    stored = read_record(folder.data_file, StoredData)

    def examples(name: str) -> list[Example]:
        references = chain(stored.references.get(name, ()), repeat(""))
        return [Example(*row, reference) for row, reference in zip(stored.splits[name], references, strict=False)]

    styles = {name: [Example(*row) for row in rows] for name, rows in stored.styles.items()}
    return Splits(examples("train"), examples("dev"), examples("test"), folder.manifest().labels, styles)


def template_slots(settings: Settings) -> list[str]:
    task = settings.task
    slots = Template.parse(task.template, task.kind != "classify").slots if task.template else ["text"]
    if task.kind == "generate" and not slots:
        raise UserError("task.template needs {text}, or another column's name, for the input.")
    if task.kind == "style" and slots != ["text"]:
        raise UserError("For style transfer, {text} must be the only slot for data in task.template.")
    return slots


def _announce(loaded: Loaded) -> Loaded:
    for note in loaded.notes:
        log.info(note)
    for warning in loaded.warnings:
        log.warning(warning)
    return loaded
