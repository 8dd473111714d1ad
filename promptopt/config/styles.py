"""`prompt.style`: which one a run gets, the settings that follow from it, and those that do not go with it."""

from collections.abc import Mapping
from typing import Any

from promptopt.config.overrides import Overrides
from promptopt.errors import UserError
from promptopt.models.checks import follows_instructions
from promptopt.settings import Settings

# Setting any of these asks for a prompt of words.
KEYS_OF_WORDS = {
    *("prompt.length", "prompt.tokens", "prompt.strip", "task.masked_template", "task_lm.logprobs"),
    *("policy_lm.init", "policy_lm.top_k", "policy_lm.context", "policy_lm.logit_bias"),
    *("search.propose", "search.words", "search.objective", "search.lenient_start"),
}
# An instruction cannot be searched for with any other values of these.
FOR_INSTRUCTIONS: dict[str, tuple[object, ...]] = {
    "prompt.mode": ("single",),
    "prompt.fluent": (False,),
    "search.layouts": (False,),
    "search.shared": (True,),
    "task.calibrate": (False, "auto"),
    "task.reward": (None,),
}
# Each update of LoRA runs the whole policy LM backwards, so a step gets only one.
FOR_LORA = {"learner.replay": "0", "learner.updates": "1", "learner.epochs": "1"}


def implied_by_style(content: Mapping[str, Any], given: Overrides, experiment: str | None, possible: bool) -> Overrides:
    """Overrides that follow from the composed settings. `possible` says whether the task takes instructions."""
    style = content["prompt"]["style"]
    if style == "auto":
        wanted = possible and experiment in (None, "instruction") and _wants_instruction(content, given)
        return {"prompt.style": "instruction" if wanted else "words"}
    if style == "instruction" and experiment is None:
        return {"experiment": "instruction"}
    is_lora = content["policy_lm"]["adaptor"] == "lora" and style == "instruction"
    return {key: value for key, value in FOR_LORA.items() if is_lora and key not in given}


def check_style(settings: Settings, possible: bool) -> None:
    prompt, policy = settings.prompt, settings.policy_lm
    if policy.gradient_checkpointing and policy.adaptor != "lora":
        raise UserError("policy_lm.gradient_checkpointing needs policy_lm.adaptor=lora. The MLP has nothing to save.")
    if prompt.is_instruction:
        if not possible:
            raise UserError("prompt.style=instruction is for classification and task=generate.")
        if key := _clash(settings.model_dump()):
            raise UserError(f"That {key} is for prompt.style=words. Set that, or leave {key} out.")
    elif key := _asks_for_instruction(settings.model_dump()):
        raise UserError(f"{key} is for prompt.style=instruction. Set that, with a task_lm that generates text.")
    elif policy.adaptor == "lora" and (prompt.fluent or prompt.mode != "single" or policy.init == "paper"):
        raise UserError("prompt.fluent, prompt.mode=per_input and policy_lm.init=paper need policy_lm.adaptor=mlp.")


def _wants_instruction(content: Mapping[str, Any], given: Overrides) -> bool:
    if _asks_for_instruction(content):
        return True
    # The paper's sets keep the paper's kind of prompt.
    if content["task"]["folder"] or _clash(content) or not KEYS_OF_WORDS.isdisjoint(given):
        return False
    if given.get("task.verbalizer", "auto") != "auto" or given.get("task.words") == "auto":
        return False
    return follows_instructions(content["task_lm"], look_up="task_lm.name" in given)


def _asks_for_instruction(content: Mapping[str, Any]) -> str | None:
    asked = {"prompt.shots": content["prompt"]["shots"], "proposer=endpoint": content["proposer"]["kind"] != "none"}
    return next(filter(asked.get, asked), None)


def _clash(content: Mapping[str, Any]) -> str | None:
    for key, allowed in FOR_INSTRUCTIONS.items():
        section, name = key.split(".")
        if content[section][name] not in allowed:
            return key
    return "task.verbalizer" if content["task"]["verbalizer"] == "fitted" else None
