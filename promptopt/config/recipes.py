"""The recipe is the kind of run. It follows from the task, the kind of model, the data, and the settings that name it.

Those are `prompt.style`, `task.verbalizer` and `experiment`. Any other setting must fit the recipe, or is refused.
"""

import json
import re
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from promptopt.config.overrides import TASK_LM_KEYS, Overrides
from promptopt.data.table import MAX_CLASSES
from promptopt.errors import UserError
from promptopt.models.checks import check_proposer, check_task_lm, follows_instructions, takes_messages
from promptopt.prompts.words import Wording
from promptopt.settings import Recipe, Settings

# A fix has the overrides that do what was meant. None leaves a key out.
Fix = Mapping[str, str | None]


class Mismatch(UserError):
    """A setting does not fit the run. The command line turns its `fix` into a whole command."""

    def __init__(self, reason: str, fix: Fix) -> None:
        steps = [f"leave out {key}" if value is None else f"set {key}={value}" for key, value in fix.items()]
        super().__init__(f"{reason} To go on, {' and '.join(steps)}." if fix else reason)
        self.fix = fix


class Conflict(NamedTuple):
    """A run is refused if it meets any condition of `setting` and any of `others`.

    A condition is `key` for a key that is set, `key=a|b` or `key!=a|b`. After a `+`, the user must have typed the key.
    """

    setting: str
    others: str
    fix: Fix | None = None


class Met(NamedTuple):
    """A condition that a run meets: its key, that with the run's value, and the values that a `!=` would allow."""

    key: str
    text: str
    allowed: str = ""


# The preset of `experiment` that a recipe gets unless one is named.
EXPERIMENTS = {name: name for name in ("instruction", "chat", "multilabel", "taught")} | {"head": "fitted"}
# Each update of LoRA runs the whole policy LM backwards, so a step of an instruction gets only one.
LORA_DEFAULTS = {"learner.replay": "0", "learner.updates": "1", "learner.epochs": "1"}
# In generation, an application's messages get examples, and room for them.
MESSAGES_DEFAULTS = {"prompt.shots": "4", "task_lm.max_length": "2048", "task_lm.chat": "true"}
_WORDS = {"prompt.style": "words"}
_LABEL_WORDS = {"task.verbalizer": "words"}
_INSTRUCTION = {"prompt.style": "instruction", "task.messages": None, "task_lm": "smollm2-instruct"}
# The search for an instruction reads none of these.
_FOR_WORDS = (
    "task.calibrate=true prompt.mode=per_input prompt.fluent search.shared=false +task_lm.logprobs!=0|auto "
    "+prompt.tokens +prompt.strip +task.masked_template +policy_lm.init +policy_lm.top_k +policy_lm.context "
    "+policy_lm.logit_bias +search.propose +search.words +search.objective +search.lenient_start"
)
CONFLICTS = [
    Conflict("task.words search.layouts", "task.kind!=classify"),
    Conflict("task.messages", "task.kind!=classify|generate"),
    Conflict("task.reward", "task.kind!=classify|custom"),
    Conflict("task.descriptions task.question", "task.kind!=classify|multilabel"),
    Conflict("task.target task.source task.judge", "task.kind!=style"),
    Conflict("prompt.mode=per_input search.shared=false", "task.kind!=style|generate|custom"),
    Conflict("task.metric=accuracy|macro_f1", "task.kind=generate"),
    Conflict("prompt.init", "task.messages search.layouts", {"prompt.init": None}),
    Conflict("+task.template", "task.messages", {"task.template": None}),
    Conflict("prompt.style=instruction", "task.kind!=classify|generate", _WORDS),
    Conflict("prompt.style=chat", "task.kind!=classify proposer.kind=endpoint", _INSTRUCTION),
    Conflict("prompt.style=chat", "policy_lm.adaptor=lora +task.template +task.manual", _INSTRUCTION),
    Conflict("task_lm.url task.verbalizer=words task.shares!=auto", "task.kind=multilabel"),
    Conflict("task.reward task.words=auto search.layouts +task.calibrate=true", "prompt.style!=words", _LABEL_WORDS),
    Conflict("+task.calibrate=false", "prompt.style=chat", _LABEL_WORDS),
    Conflict("task.verbalizer=fitted", "prompt.style!=words", _WORDS),
    Conflict(_FOR_WORDS, "prompt.style=instruction", _WORDS),
    Conflict("prompt.shots", "prompt.style!=instruction|chat", _INSTRUCTION),
    Conflict("proposer.kind=endpoint", "prompt.style!=instruction", _INSTRUCTION),
    Conflict("+search.objective", "task.kind!=classify task.reward", {"search.objective": None}),
    Conflict("+search.lenient_start", "task.kind!=classify task.reward", {"search.lenient_start": None}),
    Conflict("learner.name=fitted_q", "prompt.style=instruction search.shared=false", {"learner": "sql"}),
    Conflict("learner.name=fitted_q", "policy_lm.adaptor=lora prompt.fluent", {"learner": "sql"}),
    Conflict("policy_lm.gradient_checkpointing", "policy_lm.adaptor!=lora"),
    Conflict("prompt.fluent prompt.mode=per_input policy_lm.init=paper", "policy_lm.adaptor!=mlp"),
]
_OPTIMIZER_KEYS = ("lr", "schedule", "plateau_steps", "clip")
_SCALED_KEYS = (*_OPTIMIZER_KEYS, "reward_scale", "final_reward_scale", "min_entropy", "max_boost")
# The keys of `learner` that each of our learners reads. A user's own may read any.
LEARNER_KEYS = {
    "sql": (*_SCALED_KEYS, "updates", "replay", "target_rate", "reward_shift"),
    "fitted_q": (*_OPTIMIZER_KEYS, "updates"),
    "reinforce": (*_SCALED_KEYS, "entropy_bonus"),
    "ppo": (*_SCALED_KEYS, "epochs", "minibatch", "clip_range", "value_weight", "gae_lambda", "kl_weight", "kl_target"),
    "random": (),
}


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
    is_open = not (is_named or task["folder"]) and experiment == "null" and task["kind"] in ("classify", "generate")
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


def has_head(settings: Settings) -> bool:
    """Return whether the run fits a head, as its classifier, or to label its unlabelled rows."""
    labels_rows = bool(settings.data.unlabelled) and not settings.data.teacher
    return settings.task.verbalizer == "fitted" or (labels_rows and _has_recipe(settings, "taught instruction chat"))


def _has_recipe(settings: Settings, names: str) -> bool:
    return settings.recipe is not None and settings.recipe.name in names.split()


def check_together(settings: Settings, typed: Overrides) -> None:
    """Refuse settings that are each valid, but do not go together. `typed` are those that the user gave."""
    # These come first, since they find the secrets that no later message may repeat.
    check_task_lm(settings.task_lm, settings.workers)
    check_proposer(settings.proposer)
    Wording(settings.prompt).check()
    task = settings.task
    style = "instruction" if task.kind == "generate" else "chat"
    if task.messages and task.kind in ("classify", "generate") and settings.prompt.style != style:
        raise Mismatch(f"task.messages is for prompt.style={style}.", {"prompt.style": style})
    for conflict in CONFLICTS:
        _check_conflict(conflict, settings, typed)
    _check_head(settings, typed)
    budget = settings.budget
    ends = budget.queries or budget.minutes or budget.steps is not None or budget.tokens
    fix = "Set budget.queries, budget.minutes or budget.steps."
    if not (ends or budget.patience):
        raise UserError(f"The run would never end. {fix}")
    if settings.learner.schedule in ("linear", "cosine") and not ends:
        raise UserError(f"learner.schedule={settings.learner.schedule} needs to know when the run ends. {fix}")
    if budget.tokens and not (settings.task_lm.url or settings.proposer.url):
        raise UserError("budget.tokens counts an endpoint's tokens. For a local model, set budget.queries.")
    if len(task.labels or ()) > MAX_CLASSES:
        raise UserError(f"task.labels has {len(task.labels or ()):,} labels, over the limit of {MAX_CLASSES} classes.")
    if task.kind == "multilabel" and (unused := [key for key in typed if key.startswith(("search.", "learner"))]):
        reason = f"task=multilabel fits a head and searches for no prompt, so it would ignore {unused[0]}."
        raise Mismatch(reason, dict.fromkeys(unused))
    if task.kind == "custom" and not task.reward:
        raise UserError("task=custom needs task.reward=file.py:function.")
    if task.kind == "style" and not task.target:
        raise UserError("task=style needs task.target: the wanted style, as the data or task.judge labels it.")
    if task.kind == "style" and task.source == task.target:
        raise UserError(f"task.source and task.target are both {task.target!r}, so there is nothing to change.")
    if task.top_k == 1 and task.samples * task.groups > 1:
        raise UserError("With task.top_k=1 all samples are the same. Raise it, or set task.samples=1 task.groups=1.")


def _first_met(conditions: str, settings: Settings, typed: Overrides) -> Met | None:
    for must_be_typed, key, sign, values in re.findall(r"(\+?)([\w.]+)(!?=?)(\S*)", conditions):
        value = attrgetter(key)(settings)
        text = json.dumps(value, ensure_ascii=False).strip('"')
        # Users type `task=` and `learner=`, and not the keys that those presets set.
        shown = re.sub(r"\.(kind|name)$", "", key)
        if must_be_typed and key not in typed:
            continue
        if not sign and value is not None and (value or must_be_typed):
            return Met(shown, shown)
        if sign == "=" and text in values.split("|"):
            return Met(shown, f"{shown}={text}")
        if sign == "!=" and text not in values.split("|"):
            return Met(shown, f"{shown}={text}", allowed=values.replace("|", " or "))
    return None


def _check_conflict(conflict: Conflict, settings: Settings, typed: Overrides) -> None:
    ours = _first_met(conflict.setting, settings, typed)
    other = _first_met(conflict.others, settings, typed)
    if ours is None or other is None:
        return
    reason = f"{ours.text} does not work with {other.text}."
    if other.allowed:
        reason = f"{ours.text} is for {other.key}={other.allowed}, and this run has {other.text}."
    fix = {name: value for name, value in (conflict.fix or {}).items() if value is not None or name in typed}
    if not typed.keys().isdisjoint(TASK_LM_KEYS):
        fix.pop("task_lm", None)
    # A recipe that the user has named stays, and the setting that does not fit it goes.
    if other.key == "prompt.style" and typed.keys() & {"prompt.style", "experiment", "task.messages"}:
        fix = {ours.key: None}
    raise Mismatch(reason, fix)


def _check_head(settings: Settings, typed: Overrides) -> None:
    task = settings.task
    label_words = _LABEL_WORDS if task.verbalizer == "fitted" else {}
    unset = {key: "null" for key in ("data.unlabelled", "data.teacher") if attrgetter(key)(settings)}
    fix = label_words | (unset if _has_recipe(settings, "head taught") else {})
    if task.generates:
        return
    if fix and (task.reward or settings.search.layouts):
        key = "task.reward" if task.reward else "search.layouts"
        raise Mismatch(f"{key} is for label words on labelled rows, without a head or a teacher.", fix)
    # Beside a head that was asked for by name, this key calibrates the label words of the text prompt.
    is_named = "experiment" in typed or typed.get("task.verbalizer") == "fitted"
    if _has_recipe(settings, "head") and not is_named and typed.get("task.calibrate", "auto") != "auto":
        raise Mismatch("task.calibrate is for label words, and this run fits a head.", _LABEL_WORDS)
    uses_pool = label_words or _has_recipe(settings, "taught instruction chat")
    if settings.data.teacher and not (task.kind == "classify" and uses_pool):
        raise UserError("data.teacher is for one label a row, without experiment=paper, task.reward or search.layouts.")
    has_readers = task.readers not in ("auto", None, [])
    if not has_head(settings) and (has_readers or task.question):
        key = "task.readers" if has_readers else "task.question"
        raise UserError(f"{key} is for a head, and this run has none. Set task.verbalizer=fitted, or leave it out.")
    if task.shares != "auto" and not has_head(settings) and (task.calibrate is False or settings.prompt.is_instruction):
        raise UserError(
            "task.shares is for a head or calibrated label words, and this run has neither. "
            "Set task.verbalizer=fitted or task.calibrate=true, or leave it out."
        )
    if task.effort == "fast" and has_readers:
        raise UserError("task.effort=fast reads with one model. Leave out task.readers, or set task.effort=balanced.")


def check_learner_keys(runs: Sequence[Settings], typed: Overrides) -> None:
    """Refuse a typed key of `learner` that none of these runs would read. A sweep passes all its jobs."""
    learners = [run.learner for run in runs]
    names = " or ".join(dict.fromkeys(each.name for each in learners))
    for key in typed:
        section, _, name = key.partition(".")
        if section != "learner" or name in ("", "name") or any(each.name not in LEARNER_KEYS for each in learners):
            continue
        readers = [each for each in learners if name in LEARNER_KEYS[each.name]]
        if not readers:
            owners = [owner for owner, keys in LEARNER_KEYS.items() if name in keys]
            reason = f"{key} is for learner={' or '.join(owners)}, and learner={names} would ignore it."
            raise Mismatch(reason, {key: None} if {"learner", "learner.name"} & set(typed) else {"learner": owners[0]})
        if name == "plateau_steps" and all(each.schedule != "plateau" for each in readers):
            raise Mismatch(f"{key} is for one schedule.", {"learner.schedule": "plateau"})
        if name == "reward_shift" and all(each.replay for each in readers):
            raise Mismatch(f"With replay, each step has an offset that cancels {key}.", {"learner.replay": "0"})
