"""Planning checks all that can be checked about a run before any weights load."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from promptopt.data.examples import Splits
from promptopt.errors import UserError
from promptopt.extras import require
from promptopt.learners import Learner, learner_class
from promptopt.models import plans
from promptopt.policy.backbone import find_backbone, prompt_tokens
from promptopt.policy.instruction_policy import LONGEST_READ
from promptopt.pretrained import Pretrained, hub_revision
from promptopt.prompts.instructions import Brief, Parts
from promptopt.prompts.prompt import Prompt, demonstration
from promptopt.prompts.words import Wording
from promptopt.runs.trackers import check_tracker
from promptopt.search.budget import Budget
from promptopt.search.demonstrations import set_aside
from promptopt.search.instructions import fitted
from promptopt.search.sampling import capped
from promptopt.settings import MAX_PROMPT_TOKENS, PromptSettings, Settings
from promptopt.tasks import task_of
from promptopt.tasks.base import Need, Plan


@dataclass(frozen=True)
class RunPlan:
    """This run has passed every check."""

    settings: Settings
    splits: Splits
    task: Plan
    policy_lm: Pretrained
    learner: type[Learner]

    @property
    def counts_tokens(self) -> bool:
        return bool(self.settings.proposer.url or (self.task.lm and self.task.lm.can.count_tokens))

    @property
    def revisions(self) -> dict[str, str]:
        return self.task.revisions | {"policy_lm": self.policy_lm.revision}


def plan_new_run(settings: Settings, splits: Splits, revisions: Mapping[str, str] | None = None) -> RunPlan:
    """`revisions` are those of a run that this one updates."""
    tested = capped(splits.test, settings.data.max_test, settings.data.seed)
    return plan_run(settings, replace(splits, test=tested), revisions or {})


def plan_run(settings: Settings, splits: Splits, revisions: Mapping[str, str]) -> RunPlan:
    """`revisions` are those of a run that has begun."""
    prompt = settings.prompt
    wording = Wording(prompt)
    check_tracker(settings.tracker)
    learner = learner_class(settings.learner.name)
    plan = task_of(settings.task.kind).plan(settings, splits, revisions)
    settings = settings.model_copy(update={"budget": plan.sized(settings, splits)})
    for slot in (f"{{{name}}}" for name in ("prompt", "mask", *plan.template.slots)):
        if any(slot in text for text in (prompt.init or "", *wording.required)):
            raise UserError(f"prompt.init or prompt.required holds {slot}. Slots belong in task.template.")
        described = [settings.task.description or "", *(settings.task.descriptions or {}).values()]
        if prompt.is_instruction and any(slot in text for text in described):
            raise UserError(f"task.description or task.descriptions holds {slot}. Slots belong in task.template.")
    for text in (" ".join(wording.required + ["a"] * prompt.length), settings.task.manual, prompt.init):
        plan.check_room(Prompt(text or "", plan.template), (splits.train or splits.unlabelled)[0])
    _check_budget(Budget(settings.budget, len(splits.labels)), plan.needs(splits))
    policy_lm = find_backbone(settings.policy_lm.name, settings.policy_lm.revision)
    if settings.policy_lm.adaptor == "lora":
        require("peft", "policy_lm.adaptor=lora", "lora")
    if settings.proposer.url:
        require("openai", "proposer=endpoint", "endpoint")
    if prompt.is_instruction:
        _check_instruction_room(settings, splits, plan, policy_lm)
    else:
        _check_policy_room(policy_lm, prompt, settings.policy_lm.context or "")
    return RunPlan(settings, splits, plan, policy_lm, learner)


def probed(settings: Settings) -> Settings:
    """Return the settings with an endpoint's mode decided."""
    generates = task_of(settings.task.kind).generates or settings.prompt.is_instruction
    task_lm = plans.probed(settings.task_lm, not generates)
    return settings.model_copy(update={"task_lm": task_lm})


def pinned(settings: Settings, revisions: Mapping[str, str]) -> Settings:
    """Return the settings with the models at the revisions that a run used."""
    return settings.model_copy(
        update={
            key: getattr(settings, key).model_copy(update={"revision": hub_revision(revision)})
            for key, revision in revisions.items()
            if key in ("task_lm", "policy_lm")
        }
    )


def _check_budget(budget: Budget, needs: list[Need]) -> None:
    least = sum(need.queries for need in needs)
    if budget.max_queries < least:
        stages = " and ".join(need.stage for need in needs)
        fixes = ", or ".join(need.fix for need in needs)
        raise UserError(f"{stages[0].upper()}{stages[1:]} needs budget.queries={least} or more. Raise it, or {fixes}.")


def _check_policy_room(policy: Pretrained, prompt: PromptSettings, context: str) -> None:
    init = len(prompt_tokens(policy.tokenizer, prompt.init or ""))
    if init > MAX_PROMPT_TOKENS:
        raise UserError(f"prompt.init has {init} tokens, and the limit is {MAX_PROMPT_TOKENS}.")
    length = len(prompt_tokens(policy.tokenizer, context))
    room = policy.positions - 1 - max(init, prompt.length)
    if length > room:
        raise UserError(f"policy_lm.context has {length} tokens, and {policy.name} has room for {room}.")


def _check_instruction_room(settings: Settings, splits: Splits, plan: Plan, policy: Pretrained) -> None:
    """The policy must be able to read the description, and the task LM the longest prompt that may be written."""
    prompt = settings.prompt
    description = settings.task.description
    room = min(policy.positions, LONGEST_READ) - prompt.length
    for key, text in (("the labels", None), ("task.description", description), ("prompt.init", prompt.init)):
        if not fitted(Brief(text and text[: 64 * room], None, splits.labels), policy.tokenizer, room):
            raise UserError(
                f"The policy {policy.name} has room for {max(room, 0):,} tokens, which is too little for {key} and "
                "the request to write. Shorten that, choose another policy_lm.name, or set prompt.style=words."
            )
    pool, _ = set_aside(splits, prompt.shots, settings.seed)
    shown = [demonstration(plan.template, dict(row.fields), row.reference or row.label) for row in pool]
    parts = Parts(splits.labels, sorted(shown, key=len, reverse=True), prompt.shots)
    # The margin is for the text, and for a task LM that cuts the instruction into more tokens than the policy does.
    longest = " ".join(["a"] * prompt.length), prompt.init or description or ""
    try:
        for sentences in longest:
            plan.check_room(
                Prompt(parts.around(sentences + " a" * (prompt.length // 2)), plan.template), splits.train[0]
            )
    except UserError as error:
        shots = f" and prompt.shots={prompt.shots} demonstrations" if prompt.shots else ""
        raise UserError(
            f"An instruction with its labels{shots} would leave no room for the text within {plan.max_length} tokens. "
            f"Lower {'prompt.shots or ' if shots else ''}prompt.length, or raise task_lm.max_length."
        ) from error
