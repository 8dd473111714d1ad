"""Recipes: which kind of run the settings call for, why, and the settings that follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from promptopt.config.overrides import Overrides
from promptopt.data.table import MAX_CLASSES
from promptopt.errors import UserError
from promptopt.models.checks import check_proposer, check_task_lm, follows_instructions
from promptopt.prompts.words import Wording
from promptopt.settings import BudgetSettings, LearnerSettings, Recipe, Settings, TaskSettings
from promptopt.tasks import TASKS, task_of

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
# With any other values of these, `task.verbalizer=auto` reads the answers from label words.
FOR_A_HEAD: dict[str, tuple[object, ...]] = {
    "task_lm.url": (None,),
    "task.calibrate": ("auto",),
    "task.reward": (None,),
    "search.layouts": (False,),
    "search.objective": ("brier",),
    "search.lenient_start": (True,),
}
FEWEST_EXAMPLES = 6
PAPERS = ("paper", "paper_style")


@dataclass(frozen=True)
class Asked:
    """The settings as composed, and those of them that the user gave."""

    content: Mapping[str, Any]
    given: Overrides

    def __getitem__(self, key: str) -> Any:
        section, name = key.split(".")
        return self.content[section][name]

    @property
    def experiment(self) -> str | None:
        name = self.given.get("experiment", "null")
        return None if name == "null" else name

    def outside(self, allowed: Mapping[str, tuple[object, ...]]) -> str | None:
        """The first of these keys that has another value."""
        return next((key for key, values in allowed.items() if self[key] not in values), None)

    def against_an_instruction(self) -> str | None:
        return self.outside(FOR_INSTRUCTIONS) or ("task.verbalizer" if self["task.verbalizer"] == "fitted" else None)

    def only_for_an_instruction(self) -> str | None:
        if self["prompt.shots"]:
            return "prompt.shots"
        return None if self["proposer.kind"] == "none" else "proposer=endpoint"

    @cached_property
    def for_words(self) -> str | None:
        """A key whose value asks for a prompt of words. The paper's sets keep the paper's kind of prompt."""
        typed = sorted(KEYS_OF_WORDS.intersection(self.given))
        if self.given.get("task.verbalizer", "auto") != "auto":
            typed.append("task.verbalizer")
        if self.given.get("task.words") == "auto":
            typed.append("task.words")
        return "task.folder" if self["task.folder"] else self.against_an_instruction() or next(iter(typed), None)


def _instruction(asked: Asked) -> str | None:
    style, may = asked["prompt.style"], asked.experiment in (None, "instruction")
    if style != "auto" or not (may and task_of(asked["task.kind"]).takes_instructions):
        return "prompt.style=instruction" if style == "instruction" else None
    if key := asked.only_for_an_instruction():
        return f"{key} needs an instruction"
    if not asked.for_words and follows_instructions(asked.content["task_lm"], "task_lm.name" in asked.given):
        return "the task LM follows instructions"
    return None


def _paper(asked: Asked) -> str | None:
    return "experiment=paper" if asked.experiment in PAPERS else None


def _several_labels(asked: Asked) -> str | None:
    return "a row may have several labels" if asked["task.kind"] == "multilabel" else None


def _generation(asked: Asked) -> str | None:
    if asked["task.kind"] == "classify":
        return None
    return f"task={asked['task.name']} judges outputs" + _rather_than_an_instruction(asked)


def _label_words(asked: Asked) -> str | None:
    if asked["task.verbalizer"] != "auto":
        return (
            "task.verbalizer=words" + _rather_than_an_instruction(asked)
            if asked["task.verbalizer"] == "words"
            else None
        )
    examples = asked["search.examples"]
    key = asked.outside(FOR_A_HEAD)
    if key is None and isinstance(examples, int) and examples < FEWEST_EXAMPLES:
        key = "search.examples"
    return key and f"that {key} is for label words, unless task.verbalizer=fitted" + _rather_than_an_instruction(asked)


def _taught_words(asked: Asked) -> str | None:
    has_pool = asked["data.unlabelled"] or asked["data.teacher"]
    if has_pool and not (asked["task.reward"] or asked["search.layouts"]) and (reason := _label_words(asked)):
        return f"{reason}, and a classifier can label more rows"
    return None


def _head(asked: Asked) -> str:
    return "task.verbalizer=fitted" if asked["task.verbalizer"] == "fitted" else "the task LM is a local model"


def _rather_than_an_instruction(asked: Asked) -> str:
    is_open = asked["prompt.style"] == "auto" and task_of(asked["task.kind"]).takes_instructions
    if is_open and asked.for_words and follows_instructions(asked.content["task_lm"], look_up=False):
        return f"; {asked.for_words} asks for words rather than an instruction"
    return ""


@dataclass(frozen=True)
class Rule:
    """A row of the table. `reason` gives None where the recipe does not apply."""

    name: str
    reason: Callable[[Asked], str | None]
    # What `auto` becomes in `prompt.style` and `task.verbalizer`, and the preset that is used unless one is named.
    style: str
    verbalizer: str
    experiment: str | None


# The first that applies is taken.
RULES = (
    Rule("instruction", _instruction, "instruction", "words", "instruction"),
    Rule("paper", _paper, "words", "words", None),
    Rule("multilabel", _several_labels, "words", "fitted", "multilabel"),
    Rule("generation", _generation, "words", "words", None),
    Rule("taught", _taught_words, "words", "words", "taught"),
    Rule("words", _label_words, "words", "words", None),
    Rule("head", _head, "words", "fitted", "fitted"),
)


def choose_recipe(asked: Asked) -> tuple[Recipe, Overrides]:
    """The recipe, and the overrides under which the settings are to be composed again."""
    rule, reason = next((rule, reason) for rule in RULES if (reason := rule.reason(asked)))
    decided = {"prompt.style": rule.style, "task.verbalizer": rule.verbalizer}
    implied = {key: value for key, value in decided.items() if asked[key] == "auto"}
    if experiment := _experiment(rule, asked):
        implied["experiment"] = experiment
    defaults: Overrides = {}
    if asked["policy_lm.adaptor"] == "lora" and rule.name == "instruction":
        defaults |= FOR_LORA
    if asked["policy_lm.adaptor"] == "lora" or asked["prompt.fluent"]:
        defaults["learner.critic"] = "false"
    if asked["task.effort"] == "fast" and rule.name in ("head", "multilabel"):
        defaults["budget.steps"] = "0"
    return Recipe(name=rule.name, reason=reason), defaults | asked.given | implied


def _experiment(rule: Rule, asked: Asked) -> str | None:
    """Style transfer has a recipe of its own in the paper, and several labels a row a search of their own."""
    kind = asked["task.kind"]
    if asked.experiment == "paper" and kind != "classify":
        if kind != "style":
            raise UserError(f"The paper has no recipe for task={kind}. Leave out experiment=paper.")
        return "paper_style"
    if (asked.experiment, kind) == ("fitted", "multilabel"):
        return "multilabel"
    return asked.experiment or rule.experiment


def check_together(settings: Settings) -> None:
    Wording(settings.prompt).check()
    if settings.prompt.init is not None and settings.search.layouts:
        raise UserError("prompt.init is written for one layout. Unset it, or set search.layouts=false.")
    _check_budget(settings.budget, settings.learner)
    task = task_of(settings.task.kind)
    _check_own_keys(settings.task)
    _check_style(settings, task.takes_instructions)
    task.check(settings)
    _check_sampling(settings.task)
    check_task_lm(settings.task_lm, settings.workers)
    check_proposer(settings.proposer)
    if settings.budget.tokens and not (settings.task_lm.url or settings.proposer.url):
        raise UserError("budget.tokens counts an endpoint's tokens. For a local model, set budget.queries.")


def _check_budget(budget: BudgetSettings, learner: LearnerSettings) -> None:
    ends = budget.queries or budget.minutes or budget.steps is not None or budget.tokens
    if not (ends or budget.patience):
        raise UserError("The run would never end. Set budget.queries, budget.minutes or budget.steps.")
    if learner.schedule in ("linear", "cosine") and not ends:
        raise UserError(
            f"learner.schedule={learner.schedule} needs to know when the run ends. "
            "Set budget.queries, budget.minutes or budget.steps."
        )


def _check_own_keys(task: TaskSettings) -> None:
    if len(task.labels or ()) > MAX_CLASSES:
        raise UserError(f"task.labels has {len(task.labels or ()):,} labels, over the limit of {MAX_CLASSES} classes.")
    for key, value in task:
        owners = [kind for kind, each in TASKS.items() if key in each.own_keys]
        if owners and value is not None and task.kind not in owners:
            raise UserError(f"task.{key} is for task={' or '.join(owners)}, and task={task.name} would ignore it.")


def _check_sampling(task: TaskSettings) -> None:
    if task.top_k == 1 and task.samples * task.groups > 1:
        raise UserError(
            "With task.top_k=1 all samples are the same. Raise it, or set task.samples=1 and task.groups=1."
        )


def _check_style(settings: Settings, possible: bool) -> None:
    prompt, policy, asked = settings.prompt, settings.policy_lm, Asked(settings.model_dump(), {})
    is_plain = policy.adaptor == "mlp" and not (prompt.fluent or prompt.is_instruction) and settings.search.shared
    if settings.learner.critic and not is_plain:
        raise UserError("learner.critic is for one prompt of words, from the MLP, and without prompt.fluent.")
    if policy.gradient_checkpointing and policy.adaptor != "lora":
        raise UserError("policy_lm.gradient_checkpointing needs policy_lm.adaptor=lora. The MLP has nothing to save.")
    if prompt.is_instruction:
        if not possible:
            raise UserError("prompt.style=instruction is for classification and task=generate.")
        if key := asked.against_an_instruction():
            raise UserError(f"That {key} is for prompt.style=words. Set that, or leave {key} out.")
    elif key := asked.only_for_an_instruction():
        raise UserError(f"{key} is for prompt.style=instruction. Set that, with a task_lm that generates text.")
    elif policy.adaptor == "lora" and (prompt.fluent or prompt.mode != "single" or policy.init == "paper"):
        raise UserError("prompt.fluent, prompt.mode=per_input and policy_lm.init=paper need policy_lm.adaptor=mlp.")
