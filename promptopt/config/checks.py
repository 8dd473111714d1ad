"""Settings that are each valid, but do not go together."""

from promptopt.errors import UserError
from promptopt.models.checks import check_task_lm
from promptopt.prompts.wording import Wording
from promptopt.settings import Settings

# For a key that means nothing to other kinds of task, the kind that uses it.
OWNERS = {"reward": "custom", "target": "style", "source": "style", "judge": "style", "words": "classify"}


def check_together(settings: Settings) -> None:
    Wording(settings.prompt).check()
    if settings.prompt.init is not None and settings.search.layouts:
        raise UserError("prompt.init is written for one layout. Unset it, or set search.layouts=false.")
    _check_budget(settings)
    _check_task(settings)
    check_task_lm(settings.task_lm, settings.budget, settings.workers)


def _check_budget(settings: Settings) -> None:
    budget = settings.budget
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
