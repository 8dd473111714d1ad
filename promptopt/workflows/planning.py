"""All that can be checked about a run before any weights load."""

from collections.abc import Mapping

from promptopt.data.examples import Splits
from promptopt.errors import UserError
from promptopt.policy.backbone import find_backbone, prompt_tokens
from promptopt.pretrained import Pretrained
from promptopt.prompts.wording import Wording
from promptopt.runs.trackers import check_tracker
from promptopt.search.budget import Budget
from promptopt.settings import MAX_PROMPT_TOKENS, Settings
from promptopt.tasks.classification.evaluation import closing_rows
from promptopt.tasks.classification.plan import TaskPlan, plan_task
from promptopt.tasks.generation.evaluation import dev_rows
from promptopt.tasks.generation.plan import GenerationPlan, plan_generation

# The least that these stages can work with, in queries a class.
QUERIES_TO_CHOOSE_WORDS = 20
QUERIES_TO_CHOOSE_A_LAYOUT = 200
Plan = TaskPlan | GenerationPlan


def plan_run(settings: Settings, splits: Splits, revisions: Mapping[str, str]) -> tuple[Plan, Pretrained]:
    """The task's plan and the policy LM. `revisions` are those of a run that has begun."""
    prompt, wording = settings.prompt, Wording(settings.prompt)
    check_tracker(settings.tracker)
    classifying = settings.task.kind == "classify"
    plan = plan_task(settings, splits.labels) if classifying else plan_generation(settings, splits, revisions)
    for slot in (f"{{{name}}}" for name in ("prompt", "mask", *plan.template.slots)):
        if any(slot in text for text in (prompt.init or "", *wording.required)):
            raise UserError(f"prompt.init or prompt.required holds {slot}. Slots belong in task.template.")
    for text in (" ".join(wording.required + ["a"] * prompt.length), settings.task.manual, prompt.init):
        plan.check_room(text or "", splits.train[0])
    _check_budget(settings, splits, plan)
    policy = find_backbone(settings.policy_lm.name, settings.policy_lm.revision)
    _check_policy_room(settings, policy)
    return plan, policy


def _check_budget(settings: Settings, splits: Splits, plan: Plan) -> None:
    classes, needs = len(splits.labels), []
    if isinstance(plan, TaskPlan) and not plan.answers.fixed:
        other = "set task.words and task.calibrate=false"
        needs.append(("choosing label words and calibration", QUERIES_TO_CHOOSE_WORDS * classes, other))
    if settings.search.layouts:
        needs.append(("choosing a layout", QUERIES_TO_CHOOSE_A_LAYOUT * classes, "set search.layouts=false"))
    if settings.prompt.init is not None:
        rows = len(closing_rows(splits, settings.data)["dev"] if classes else dev_rows(splits, settings.data))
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
