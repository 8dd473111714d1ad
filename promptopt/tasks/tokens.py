"""How many tokens a task's requests take, and how many of those requests `budget.tokens` still allows."""

import math
from statistics import fmean

from promptopt.prompts.prompt import Prompt
from promptopt.search.sampling import capped
from promptopt.tasks.task import Task

MEASURED_ROWS = 200


def mean_tokens(task: Task, prompt: Prompt | None = None) -> float:
    """Return about how many tokens the task LM reads of a row with this prompt, or of its texts alone."""
    if (lm := task.lm) is None:
        return 0.0
    rows = capped(task.splits.train or task.splits.unlabelled, MEASURED_ROWS, 0)
    texts = ("".join(x for _, x in prompt.render(row)) if prompt else row.text(list(row.fields)) for row in rows)
    return fmean(min(lm.token_count(text[: 16 * lm.max_length]), lm.max_length) for text in texts)


def affordable(task: Task, prompt: Prompt) -> float:
    """Return about how many more requests with this prompt `budget.tokens` allows."""
    if not (task.lm and task.lm.can.count_tokens and task.settings.budget.tokens):
        return math.inf
    read = mean_tokens(task, prompt)
    return (task.budget.max_tokens - task.budget.tokens) / (read + (task.workload().output_tokens or read))


def affords(task: Task, what: str, prompt: Prompt, requests: int) -> bool:
    """A stage that would pass `budget.tokens` is left out before anything is paid for it, with a warning."""
    if requests > affordable(task, prompt):
        task.warn(f"budget.tokens={task.settings.budget.tokens} left no room for {what}.")
        return False
    return True
