"""Checks on the task LM's settings that need neither torch nor the model."""

from pathlib import Path
from urllib.parse import urlsplit

from promptopt.errors import UserError
from promptopt.settings import BudgetSettings, TaskLMSettings, WorkerSettings


def check_task_lm(settings: TaskLMSettings, budget: BudgetSettings, workers: WorkerSettings) -> None:
    if settings.url is None:
        if budget.tokens:
            raise UserError("budget.tokens counts an endpoint's tokens. For a local model, set budget.queries.")
        return
    check_url(settings.url)
    if not settings.name:
        raise UserError("An endpoint needs task_lm.name, the model's name on the server.")
    if workers.name != "none":
        raise UserError("An endpoint needs no workers. Raise task_lm.concurrency instead.")


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        whole = False
    if not whole:
        raise UserError("An endpoint needs task_lm.url, its whole address, such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError(
            "task_lm.url is stored with the run, so it may hold no password or query. "
            "Put the key in the environment variable PROMPTOPT_API_KEY."
        )


def check_same_model(began: TaskLMSettings, resumed: TaskLMSettings) -> None:
    """Refuse a change after which a run's stored scores would no longer hold."""
    if (resumed.url is None) != (began.url is None):
        raise UserError("A run cannot move between a local model and an endpoint. Leave task_lm.url as it is.")
    if resumed.url is None and resumed.max_length != began.max_length:
        raise UserError("task_lm.max_length cannot change in a run that has begun, but for an endpoint.")


def absolute_name(settings: TaskLMSettings) -> str:
    """The model's name, as an absolute path if it names a local folder."""
    path = Path(settings.name).expanduser()
    return str(path.absolute()) if settings.url is None and path.exists() else settings.name
