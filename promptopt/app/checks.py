"""Settings that are each valid, but do not go together."""

from urllib.parse import urlsplit

from promptopt.errors import UserError
from promptopt.policy.wording import Wording
from promptopt.settings import Settings

# For a key that means nothing to other kinds of task, the kind that uses it.
OWNERS = {"reward": "custom", "target": "style", "source": "style", "judge": "style", "words": "classify"}


def check_together(settings: Settings) -> None:
    Wording(settings.prompt).check()
    if settings.prompt.init is not None and settings.search.layouts:
        raise UserError("prompt.init is written for one layout. Unset it, or set search.layouts=false.")
    _check_budget(settings)
    _check_task(settings)
    if settings.task_lm.url is not None:
        _check_endpoint(settings)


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


def _check_budget(settings: Settings) -> None:
    budget = settings.budget
    if budget.tokens and settings.task_lm.url is None:
        raise UserError("budget.tokens counts an endpoint's tokens. For a local model, set budget.queries.")
    ends = budget.queries or budget.minutes or budget.steps or budget.tokens
    if not (ends or budget.patience):
        raise UserError("The run would never end. Set budget.queries, budget.minutes or budget.steps.")
    if settings.learner.schedule in ("linear", "cosine") and not ends:
        raise UserError(
            f"learner.schedule={settings.learner.schedule} needs to know when the run ends. "
            "Set budget.queries, budget.minutes or budget.steps."
        )


def _check_task(settings: Settings) -> None:
    task = settings.task
    for key, owner in OWNERS.items():
        if getattr(task, key) is not None and task.kind != owner:
            raise UserError(f"task.{key} is for task={owner}, and task={task.name} would ignore it.")
    if task.kind == "classify" and not settings.search.shared:
        raise UserError("prompt.mode=per_input and search.shared=false are for task=style, generate and custom.")
    if task.kind != "classify" and settings.search.layouts:
        raise UserError("search.layouts is for classification. Set task.template instead.")
    if task.kind == "style" and not task.target:
        raise UserError("task=style needs task.target: the wanted style, as the data or task.judge labels it.")
    if task.kind == "style" and task.source == task.target:
        raise UserError(f"task.source and task.target are both {task.target!r}, so there is nothing to change.")
    if task.kind == "custom" and not task.reward:
        raise UserError("task=custom needs task.reward=file.py:function.")
    if task.top_k == 1 and task.samples * task.groups > 1:
        raise UserError(
            "With task.top_k=1 all samples are the same. Raise it, or set task.samples=1 and task.groups=1."
        )


def _check_endpoint(settings: Settings) -> None:
    check_url(str(settings.task_lm.url))
    if not settings.task_lm.name:
        raise UserError("An endpoint needs task_lm.name, the model's name on the server.")
    if settings.task.words == "auto":
        raise UserError("task.words=auto needs a local model's whole vocabulary. Give the words, or use `names`.")
    if settings.workers.name != "none":
        raise UserError("An endpoint needs no workers. Raise task_lm.concurrency instead.")
