"""What a run would do and cost, for `--dry-run` and before a run on an endpoint."""

import math
from statistics import fmean

from promptopt.prompts.prompt import Prompt
from promptopt.runs.formatting import aligned, quoted
from promptopt.search.budget import Budget
from promptopt.search.sampling import Minibatches, capped
from promptopt.workflows.planning import RunPlan

MEASURED_ROWS = 200


def describe(plan: RunPlan) -> str:
    settings, splits = plan.settings, plan.splits
    limits = [f"{key}={value}" for key, value in settings.budget if value is not None]
    rows = [
        ["Task", settings.task.name + (f", with {len(splits.labels)} labels" if splits.labels else "")],
        ["Recipe", f"{settings.recipe.name}, because {settings.recipe.reason}" if settings.recipe else "none"],
        ["Rows", f"{len(splits.train):,} train, {len(splits.dev):,} dev, {len(splits.test):,} test"],
        ["Task LM", settings.task_lm.name if plan.task.lm else "none"],
        ["Template", quoted(plan.task.template.text())],
        ["Policy", f"{settings.policy_lm.name}, trained by {settings.learner.name}"],
        ["Budget", ", ".join(limits)],
    ]
    return f"{aligned(rows, left=(0, 1))}\n\n{estimate(plan)}"


def estimate(plan: RunPlan) -> str:
    """The search is taken to use all of its budget. Tokens are counted on a sample of the training rows."""
    settings, task, splits = plan.settings, plan.task, plan.splits
    budget, search, work = Budget(settings.budget, len(splits.labels)), settings.search, task.workload(splits)
    rows = splits.train or splits.unlabelled
    step = search.prompts * Minibatches(rows, search.examples, settings.seed, search.estimate).size
    steps = math.inf if settings.budget.steps is None else settings.budget.steps
    queries = min(budget.max_queries, step * steps / (1 - search.race))
    if task.lm is None:
        return "No task LM is used, so there are no requests."
    prompt = Prompt(settings.prompt.init or " ".join(["word"] * settings.prompt.length), task.template)
    inputs = ("".join(text for _, text in prompt.render(row)) for row in capped(rows, MEASURED_ROWS, 0))
    read = fmean(min(task.lm.token_count(text[: 16 * task.max_length]), task.max_length) for text in inputs)
    tokens = read + (work.output_tokens or read)
    searching = min(queries * work.requests_a_query, budget.max_tokens / tokens)
    final = work.final_queries * work.requests_a_query
    if math.isinf(searching):
        return (
            f"Only time or patience limits the search, and each request takes about {tokens:,.0f} tokens. "
            f"The final evaluation adds about {final:,} requests."
        )
    return (
        f"Estimate: about {searching + final:,.0f} requests and {(searching + final) * tokens:,.0f} tokens, "
        f"of which {final:,} requests are for the final evaluation. Any tokens spent on reasoning come on top."
    )
