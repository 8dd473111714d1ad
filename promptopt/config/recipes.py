"""The recipe is the kind of run. It follows from the task, the kind of model, the data, and the settings that name it.

Those are `prompt.style`, `task.verbalizer` and `experiment`. Any other setting must fit the recipe, or is refused.
"""

from collections.abc import Mapping
from typing import Any

from promptopt.config.overrides import Overrides
from promptopt.errors import UserError
from promptopt.models.checks import follows_instructions, takes_messages
from promptopt.settings import Recipe

# The preset of `experiment` that a recipe gets unless one is named.
EXPERIMENTS = {name: name for name in ("instruction", "chat", "multilabel", "taught")} | {"head": "fitted"}
# These kinds of task can learn an instruction.
TAKE_INSTRUCTIONS = ("classify", "generate")
# Each update of LoRA runs the whole policy LM backwards, so a step of an instruction gets only one.
LORA_DEFAULTS = {"learner.replay": "0", "learner.updates": "1", "learner.epochs": "1"}
# In generation, an application's messages get examples, and room for them.
MESSAGES_DEFAULTS = {"prompt.shots": "4", "task_lm.max_length": "2048", "task_lm.chat": "true"}


class Mismatch(UserError):
    """A setting does not fit the run. `fix` has the overrides that do what was meant, and None leaves one out."""

    def __init__(self, reason: str, fix: Mapping[str, str | None]) -> None:
        steps = [f"leave out {key}" if value is None else f"set {key}={value}" for key, value in fix.items()]
        super().__init__(f"{reason} To go on, {' and '.join(steps)}.")
        self.fix = fix


def choose_recipe(content: Mapping[str, Any], typed: Overrides) -> tuple[Recipe, Overrides]:
    """Return the recipe of the composed `content`, and the overrides under which to compose the settings again."""
    task = content["task"]
    experiment = typed.get("experiment", "null")
    recipe = _recipe(content, typed)
    has_head = recipe.name in ("head", "multilabel")
    overrides = dict(typed)
    if content["prompt"]["style"] == "auto":
        overrides["prompt.style"] = recipe.name if recipe.name in ("instruction", "chat") else "words"
    if task["verbalizer"] == "auto":
        overrides["task.verbalizer"] = "fitted" if has_head else "words"
    if experiment == "null" or (experiment, recipe.name) == ("fitted", "multilabel"):
        overrides["experiment"] = EXPERIMENTS.get(recipe.name, "null")
    elif experiment == "paper" and task["kind"] != "classify":
        if task["kind"] != "style":
            raise Mismatch(f"The paper has no recipe for task={task['kind']}.", {"experiment": None})
        overrides["experiment"] = "paper_style"
    if recipe.name == "instruction" and content["policy_lm"]["adaptor"] == "lora":
        overrides = LORA_DEFAULTS | overrides
    if recipe.name == "instruction" and task["messages"]:
        overrides = MESSAGES_DEFAULTS | overrides
    if has_head and task["effort"] == "fast":
        overrides.setdefault("budget.steps", "0")
    return recipe, overrides


def _recipe(content: Mapping[str, Any], typed: Overrides) -> Recipe:
    task = content["task"]
    experiment = typed.get("experiment", "null")
    if (style := content["prompt"]["style"]) in ("instruction", "chat"):
        return Recipe(name=style, reason=f"prompt.style={style}")
    if task["messages"] and style == "auto" and experiment == "null":
        return Recipe(name="instruction" if task["kind"] == "generate" else "chat", reason="task.messages is set")
    is_named = content["prompt"]["style"] != "auto" or typed.get("task.verbalizer", "auto") != "auto"
    # The paper's tasks, which have a folder, keep the paper's kind of prompt.
    is_open = not (is_named or task["folder"]) and experiment == "null" and task["kind"] in TAKE_INSTRUCTIONS
    if is_open and follows_instructions(content["task_lm"], "task_lm.name" in typed):
        if content["proposer"]["kind"] != "none":
            return Recipe(name="instruction", reason="a proposer drafts instructions")
        if task["kind"] == "classify" and takes_messages(content["task_lm"]):
            return Recipe(name="chat", reason="the task LM is a chat model")
        return Recipe(name="instruction", reason="the task LM follows instructions")
    if experiment in ("paper", "paper_style"):
        return Recipe(name="paper", reason="experiment=paper")
    if task["kind"] == "multilabel":
        return Recipe(name="multilabel", reason="a row may have several labels")
    if task["kind"] != "classify":
        return Recipe(name="generation", reason=f"task={task['name']} judges outputs")
    if task["verbalizer"] == "fitted":
        return Recipe(name="head", reason="task.verbalizer=fitted")
    if task["verbalizer"] == "auto" and content["task_lm"]["url"] is None:
        return Recipe(name="head", reason="the task LM is a local model")
    reason = "task.verbalizer=words" if task["verbalizer"] == "words" else "the task LM is an endpoint"
    if content["data"]["unlabelled"] or content["data"]["teacher"]:
        return Recipe(name="taught", reason=f"{reason}, and a classifier can label more rows")
    return Recipe(name="words", reason=reason)
