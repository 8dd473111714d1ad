"""All that can be checked about a run before any weights load."""

from promptopt.app.building import TaskPlan, plan_task
from promptopt.data.examples import Splits
from promptopt.errors import UserError
from promptopt.models.workers import check_workers
from promptopt.policy.backbone import find_backbone, prompt_tokens
from promptopt.policy.wording import Wording
from promptopt.pretrained import Pretrained
from promptopt.runs.trackers import check_tracker
from promptopt.search.budget import Budget
from promptopt.search.evaluation import closing_rows
from promptopt.settings import MAX_PROMPT_TOKENS, Settings

# The least that these stages can work with, in queries a class.
QUERIES_TO_CHOOSE_WORDS = 20
QUERIES_TO_CHOOSE_A_LAYOUT = 200


def plan_run(settings: Settings, splits: Splits) -> tuple[TaskPlan, Pretrained]:
    """The task's plan and the policy LM."""
    prompt, wording = settings.prompt, Wording(settings.prompt)
    check_tracker(settings.tracker)
    check_workers(settings.workers)
    plan = plan_task(settings, splits.labels)
    for slot in (f"{{{name}}}" for name in ("prompt", "mask", *plan.template.slots)):
        if any(slot in text for text in (prompt.init or "", *wording.required)):
            raise UserError(f"prompt.init or prompt.required holds {slot}. Slots belong in task.template.")
    for text in (" ".join(wording.required + ["a"] * prompt.length), settings.task.manual, prompt.init):
        plan.check_room(text or "", splits.train[0])
    _check_budget(settings, splits, plan)
    policy = find_backbone(settings.policy_lm.name, settings.policy_lm.revision)
    _check_policy_room(settings, policy)
    return plan, policy


def _check_budget(settings: Settings, splits: Splits, plan: TaskPlan) -> None:
    classes, needs = len(splits.labels), []
    if not plan.answers.fixed:
        other = "set task.words and task.calibrate=false"
        needs.append(("choosing label words and calibration", QUERIES_TO_CHOOSE_WORDS * classes, other))
    if settings.search.layouts:
        needs.append(("choosing a layout", QUERIES_TO_CHOOSE_A_LAYOUT * classes, "set search.layouts=false"))
    if settings.prompt.init is not None:
        rows = len(closing_rows(splits, settings.data)["dev"])
        needs.append((f"comparing with prompt.init on {rows:,} dev rows", 4 * rows, "use fewer dev rows"))
    least = sum(queries for _, queries, _ in needs)
    if Budget(settings.budget, classes).max_queries < least:
        stages, fixes = " and ".join(stage for stage, _, _ in needs), ", or ".join(fix for _, _, fix in needs)
        raise UserError(f"{stages[0].upper()}{stages[1:]} needs budget.queries={least} or more. Raise it, or {fixes}.")


def _check_policy_room(settings: Settings, policy: Pretrained) -> None:
    init = len(prompt_tokens(policy.tokenizer, settings.prompt.init or ""))
    if init > MAX_PROMPT_TOKENS:
        raise UserError(f"prompt.init has {init} tokens, and the limit is {MAX_PROMPT_TOKENS}.")
    context = len(prompt_tokens(policy.tokenizer, settings.policy_lm.context or ""))
    room = policy.config.n_positions - 1 - max(init, settings.prompt.length)
    if context > room:
        raise UserError(f"policy_lm.context has {context} tokens, and {policy.name} has room for {room}.")
