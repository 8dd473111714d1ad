"""A run is checked before any weights load."""

from promptopt.config.recipes import has_head
from promptopt.errors import UserError, require
from promptopt.learners import learner_class
from promptopt.policy.backbone import prompt_tokens
from promptopt.policy.instruction_policy import LONGEST_READ
from promptopt.prompts.instructions import Brief, Parts
from promptopt.prompts.prompt import demonstration
from promptopt.prompts.words import Wording, is_shredded
from promptopt.search.instructions import fitted
from promptopt.settings import MAX_PROMPT_TOKENS
from promptopt.tasks.labels import LabelTask
from promptopt.tasks.task import Task

SAMPLED_ROWS = 100


def check_run(task: Task) -> None:
    settings = task.settings
    prompt = settings.prompt
    required = Wording(prompt).required
    if settings.tracker.name != "none":
        require(settings.tracker.name, f"tracker={settings.tracker.name}")
    learner_class(settings.learner.name)
    described = [settings.task.description or "", *(settings.task.descriptions or {}).values()]
    for slot in (f"{{{name}}}" for name in ("prompt", "mask", *task.template.slots)):
        if any(slot in text for text in (prompt.init or "", *required)):
            raise UserError(f"prompt.init or prompt.required holds {slot}. Slots belong in task.template.")
        if prompt.is_instruction and any(slot in text for text in described):
            raise UserError(f"task.description or task.descriptions holds {slot}. Slots belong in task.template.")
    rows = [*task.splits.train[:SAMPLED_ROWS], *task.splits.unlabelled[:SAMPLED_ROWS]]
    for text in (" ".join(required + ["a"] * prompt.length), settings.task.manual, prompt.init):
        task.check_room(task.prompt(text or ""), rows[0])
    _check_budget(task)
    if settings.policy_lm.adaptor == "lora":
        require("peft", "policy_lm.adaptor=lora", "lora")
    if settings.proposer.url:
        require("openai", "proposer=endpoint", "endpoint")
    if prompt.is_instruction:
        _check_instruction_room(task)
    else:
        _check_policy_room(task)
    texts = [text for row in rows for text in row.fields.values()]
    if isinstance(task, LabelTask) and has_head(settings):
        blind_spots = task.models.blind_spots(texts)
        task.warnings += blind_spots
    if task.lm and is_shredded(texts, task.lm.token_count):
        task.warnings.append(
            "The task LM's tokenizer cuts these texts into far smaller pieces than English, so it may not know "
            "their language. To classify them, try task_lm=multilingual."
        )


def counts_tokens(task: Task) -> bool:
    return bool(task.settings.proposer.url or (task.lm and task.lm.can.count_tokens))


def _check_budget(task: Task) -> None:
    needs = task.needs()
    least = sum(queries for _, queries, _ in needs)
    if task.budget.max_queries < least:
        work = " and ".join(each for each, _, _ in needs)
        fixes = ", or ".join(fix for _, _, fix in needs)
        raise UserError(f"{work[0].upper()}{work[1:]} needs budget.queries={least} or more. Raise it, or {fixes}.")


def _check_policy_room(task: Task) -> None:
    policy = task.shortlist.source
    prompt = task.settings.prompt
    init = len(prompt_tokens(policy.tokenizer, prompt.init or ""))
    if init > MAX_PROMPT_TOKENS:
        raise UserError(f"prompt.init has {init} tokens, and the limit is {MAX_PROMPT_TOKENS}.")
    length = len(prompt_tokens(policy.tokenizer, task.settings.policy_lm.context or ""))
    room = policy.positions - 1 - max(init, prompt.length)
    if length > room:
        raise UserError(f"policy_lm.context has {length} tokens, and {policy.name} has room for {room}.")


def _check_instruction_room(task: Task) -> None:
    """The policy must be able to read the description, and the task LM the longest prompt that may be written."""
    policy = task.shortlist.source
    prompt = task.settings.prompt
    description = task.settings.task.description
    room = min(policy.positions, LONGEST_READ) - prompt.length
    for key, text in (("the labels", None), ("task.description", description), ("prompt.init", prompt.init)):
        if not fitted(Brief(text and text[: 64 * room], None, task.splits.labels), policy.tokenizer, room):
            raise UserError(
                f"The policy {policy.name} has room for {max(room, 0):,} tokens, which is too little for {key} and "
                "the request to write. Shorten that, choose another policy_lm.name, or set prompt.style=words."
            )
    shown = [demonstration(task.template, dict(row.fields), row.reference or row.label) for row in task.demonstrations]
    parts = Parts(task.splits.labels, sorted(shown, key=len, reverse=True), task.shots)
    # The margin is for the text, and for a task LM that cuts the instruction into more tokens than the policy does.
    margin = " a" * (prompt.length // 2)
    try:
        for sentences in (" ".join(["a"] * prompt.length), prompt.init or description or ""):
            task.check_room(task.prompt(parts.around(sentences + margin)), task.splits.train[0])
    except UserError as error:
        assert task.lm is not None
        shots = f" and prompt.shots={prompt.shots} demonstrations" if task.shots else ""
        raise UserError(
            f"An instruction with its labels{shots} would leave no room for the text within {task.lm.max_length} "
            f"tokens. Lower {'prompt.shots or ' if shots else ''}prompt.length, or raise task_lm.max_length."
        ) from error
