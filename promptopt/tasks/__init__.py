"""The kinds of task. Each is one folder here, and one line in the registry."""

from promptopt.errors import UserError
from promptopt.tasks.base import Task
from promptopt.tasks.classification import Classify
from promptopt.tasks.custom import Custom
from promptopt.tasks.generation import Generate
from promptopt.tasks.style import Style

TASKS: dict[str, Task] = {
    "classify": Classify(),
    "generate": Generate(),
    "style": Style(),
    "custom": Custom(),
}


def task_of(kind: str) -> Task:
    if kind not in TASKS:
        raise UserError(f"task.kind is {kind!r}. Expected one of: {', '.join(TASKS)}.")
    return TASKS[kind]
