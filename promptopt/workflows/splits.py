"""A run's data, as read from the user's files."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from promptopt.config.for_rows import settings_for_rows
from promptopt.config.overrides import Overrides
from promptopt.data.loading import Loaded
from promptopt.data.remarks import Remarks
from promptopt.data.splitting import with_test_limit
from promptopt.data.table import Table
from promptopt.settings import Settings, TaskSettings
from promptopt.tasks import read_for, task_of
from promptopt.workflows.several_files import joined_files
from promptopt.workflows.teachers import has_own_rows, student_rows

log = logging.getLogger(__name__)


def read_splits(settings: Settings, tables: Mapping[str, Table] | None = None, test_is_enough: bool = False) -> Loaded:
    """With `test_is_enough`, train and dev may be empty."""
    data, remarks = settings.data, Remarks()
    if isinstance(data.train, list) and tables is None:
        tables = joined_files(data, settings.task, remarks)
    if data.teacher and not test_is_enough:
        has_rows = has_own_rows(settings) or "train" in (tables or {})
        own = read_for(data, settings.task, tables, not has_rows) if has_rows or data.test or tables else None
        loaded = student_rows(settings, own)
    else:
        loaded = read_for(data, settings.task, tables, test_is_enough)
    remarks = Remarks(remarks.notes + loaded.notes, remarks.warnings + loaded.warnings)
    splits = with_test_limit(loaded.splits, data.max_test, remarks)
    loaded = replace(loaded, splits=splits, notes=remarks.notes, warnings=remarks.warnings)
    for note in loaded.notes:
        log.info(note)
    for warning in loaded.warnings:
        log.warning(warning)
    return loaded


def read_new_run(
    settings: Settings, typed: Overrides, tables: Mapping[str, Table] | None = None
) -> tuple[Settings, Loaded]:
    """Return the settings as the rows call for them, and the rows. `typed` are the overrides behind `settings`."""
    loaded = read_splits(settings, tables)
    return settings_for_rows(settings, typed, loaded), loaded


def template_slots(task: TaskSettings) -> list[str]:
    return task_of(task.kind).slots(task)
