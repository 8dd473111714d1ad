"""A run's data: read from the user's files once, and from the run's own copy afterwards."""

import logging
from collections.abc import Mapping

from promptopt.data.examples import Example, Splits
from promptopt.data.loading import Loaded, load_splits, load_test
from promptopt.data.table import Table
from promptopt.data.template import Template
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import StoredData
from promptopt.runs.storage import read_record, write_atomically
from promptopt.settings import Settings

log = logging.getLogger(__name__)


def read_splits(settings: Settings, tables: Mapping[str, Table] | None = None) -> Loaded:
    return _announce(load_splits(settings.data, settings.task, template_slots(settings), tables))


def read_test(settings: Settings) -> Loaded:
    return _announce(load_test(settings.data, settings.task, template_slots(settings)))


def by_split(splits: Splits) -> dict[str, list[Example]]:
    return {"train": list(splits.train), "dev": list(splits.dev), "test": list(splits.test)}


def store_splits(folder: RunFolder, splits: Splits) -> None:
    rows = {name: [(dict(e.fields), e.label) for e in examples] for name, examples in by_split(splits).items()}
    write_atomically(folder.data_file, StoredData(splits=rows).model_dump_json())


def stored_splits(folder: RunFolder) -> Splits:
    stored = read_record(folder.data_file, StoredData).splits
    train, dev, test = ([Example(*row) for row in stored[name]] for name in ("train", "dev", "test"))
    return Splits(train, dev, test, folder.manifest().labels)


def template_slots(settings: Settings) -> list[str]:
    return Template.parse(settings.task.template).slots if settings.task.template else ["text"]


def _announce(loaded: Loaded) -> Loaded:
    for note in loaded.notes:
        log.info(note)
    for warning in loaded.warnings:
        log.warning(warning)
    return loaded
