"""The kinds of task. Each is one folder here, and one line in the registry."""

from collections.abc import Mapping
from dataclasses import replace

from promptopt.data.loading import Loaded
from promptopt.data.table import Table
from promptopt.errors import SeveralLabels, UserError
from promptopt.settings import DataSettings, TaskSettings
from promptopt.tasks.base import Task
from promptopt.tasks.classification import Classify
from promptopt.tasks.custom import Custom
from promptopt.tasks.generation import Generate
from promptopt.tasks.multilabel import MultiLabel
from promptopt.tasks.multilabel.data import load_if_certain
from promptopt.tasks.style import Style

TASKS: dict[str, Task] = {
    "classify": Classify(),
    "multilabel": MultiLabel(),
    "generate": Generate(),
    "style": Style(),
    "custom": Custom(),
}


def task_of(kind: str) -> Task:
    if kind not in TASKS:
        raise UserError(f"task.kind is {kind!r}. Expected one of: {', '.join(TASKS)}.")
    return TASKS[kind]


def read_for(
    data: DataSettings, task: TaskSettings, tables: Mapping[str, Table] | None, test_is_enough: bool
) -> Loaded:
    """The task's rows. Training data that plainly has several labels a row is read for `multilabel` instead."""
    kind = task_of(task.kind)
    try:
        return kind.read(data, task, tables, test_is_enough)
    except SeveralLabels:
        may_switch = task.verbalizer == "fitted" and not (test_is_enough or task.words)
        if not (may_switch and (loaded := load_if_certain(data, task, kind.slots(task), tables))):
            raise
        return replace(loaded, kind="multilabel")
