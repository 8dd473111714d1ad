"""The recipe is the kind of run. It follows from the task, the kind of model, the data, and the settings that name it.

Those are `prompt.style`, `task.verbalizer` and `experiment`. Any other setting must fit the recipe, or is refused.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from promptopt.config.overrides import Overrides
from promptopt.data.table import MAX_CLASSES
from promptopt.errors import UserError
from promptopt.models.checks import check_proposer, check_task_lm, follows_instructions
from promptopt.prompts.words import Wording
from promptopt.settings import Recipe, Settings
from promptopt.tasks import TASKS, task_of

# The preset of `experiment` that a recipe gets unless one is named.
EXPERIMENTS = {"instruction": "instruction", "multilabel": "multilabel", "taught": "taught", "head": "fitted"}
# Each update of LoRA runs the whole policy LM backwards, so a step of an instruction gets only one.
LORA_DEFAULTS = {"learner.replay": "0", "learner.updates": "1", "learner.epochs": "1"}
# The search for an instruction reads none of these.
WORD_KEYS = (
    *("prompt.tokens", "prompt.strip", "task.masked_template"),
    *("policy_lm.init", "policy_lm.top_k", "policy_lm.context", "policy_lm.logit_bias"),
    *("search.propose", "search.words", "search.objective", "search.lenient_start"),
)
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
        overrides["prompt.style"] = "instruction" if recipe.name == "instruction" else "words"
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
    if has_head and task["effort"] == "fast":
        overrides.setdefault("budget.steps", "0")
    return recipe, overrides


def _recipe(content: Mapping[str, Any], typed: Overrides) -> Recipe:
    task = content["task"]
    experiment = typed.get("experiment", "null")
    if content["prompt"]["style"] == "instruction":
        return Recipe(name="instruction", reason="prompt.style=instruction")
    is_named = content["prompt"]["style"] != "auto" or typed.get("task.verbalizer", "auto") != "auto"
    # The paper's tasks, which have a folder, keep the paper's kind of prompt.
    is_open = not (is_named or task["folder"]) and experiment == "null" and task_of(task["kind"]).takes_instructions
    if is_open and follows_instructions(content["task_lm"], "task_lm.name" in typed):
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


def check_together(settings: Settings, typed: Overrides) -> None:
    """Refuse settings that are each valid, but do not go together. `typed` are those that the user gave."""
    task = task_of(settings.task.kind)
    # These come first, since they find the secrets that no later message may repeat.
    check_task_lm(settings.task_lm, settings.workers)
    check_proposer(settings.proposer)
    Wording(settings.prompt).check()
    _check_budget(settings)
    _check_task(settings)
    if settings.prompt.is_instruction and not task.takes_instructions:
        raise Mismatch("prompt.style=instruction is for classification and task=generate.", {"prompt.style": "words"})
    if settings.prompt.is_instruction:
        _check_instruction(settings, typed)
    else:
        _check_words(settings, typed)
    task.check(settings)
    _check_policy(settings)
    if settings.task.top_k == 1 and settings.task.samples * settings.task.groups > 1:
        raise UserError("With task.top_k=1 all samples are the same. Raise it, or set task.samples=1 task.groups=1.")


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


def _check_instruction(settings: Settings, typed: Overrides) -> None:
    needs_label_words = {
        "task.calibrate": settings.task.calibrate is True,
        "task.reward": settings.task.reward,
        "task.words": settings.task.words == "auto",
        "search.layouts": settings.search.layouts,
    }
    needs_words = needs_label_words | {
        "task.verbalizer": settings.task.verbalizer == "fitted",
        "prompt.mode": settings.prompt.mode != "single",
        "prompt.fluent": settings.prompt.fluent,
        "search.shared": not settings.search.shared,
        "task_lm.logprobs": typed.get("task_lm.logprobs", "0") not in ("0", "auto"),
    }
    for key in [*filter(needs_words.get, needs_words), *(key for key in WORD_KEYS if key in typed)]:
        fix: Mapping[str, str | None] = {"prompt.style": "words"}
        if {"prompt.style", "experiment"} & set(typed):
            fix = {key: None}
        elif key in needs_label_words:
            fix = {"task.verbalizer": "words"}
        raise Mismatch(f"That {key} is for a prompt of words, and this run learns an instruction.", fix)


def _check_words(settings: Settings, typed: Overrides) -> None:
    task = settings.task
    if settings.prompt.shots or settings.proposer.kind != "none":
        key = "prompt.shots" if settings.prompt.shots else "proposer=endpoint"
        reason = f"{key} is for prompt.style=instruction, with a task_lm that generates text."
        writer = {} if {"task_lm", "task_lm.name"} & set(typed) else {"task_lm": "smollm2-instruct"}
        raise Mismatch(reason, {"prompt.style": "instruction", **writer})
    for key in ("search.objective", "search.lenient_start"):
        if key in typed and (task.kind != "classify" or task.reward):
            raise Mismatch(f"{key} shapes the built-in reward of task=classify, which this run lacks.", {key: None})
    if settings.recipe is None or settings.recipe.name not in ("head", "taught"):
        return
    label_words = {"task.verbalizer": "words"} if task.verbalizer == "fitted" else {}
    for key in ("task.reward", "search.layouts"):
        if attrgetter(key)(settings):
            unset = {each: "null" for each in ("data.unlabelled", "data.teacher") if attrgetter(each)(settings)}
            if fix := label_words | unset:
                raise Mismatch(f"{key} is for label words on labelled rows, without a head or a teacher.", fix)
    # Beside a head that was asked for by name, this key calibrates the label words of the text prompt.
    is_named = "experiment" in typed or typed.get("task.verbalizer") == "fitted"
    if label_words and not is_named and typed.get("task.calibrate", "auto") != "auto":
        raise Mismatch("task.calibrate is for label words, and this run fits a head.", label_words)


def _check_policy(settings: Settings) -> None:
    prompt = settings.prompt
    has_lora = settings.policy_lm.adaptor == "lora"
    if settings.learner.name == "fitted_q" and (
        has_lora or prompt.fluent or prompt.is_instruction or not settings.search.shared
    ):
        reason = "learner=fitted_q is for one prompt of words, without policy_lm.adaptor=lora or prompt.fluent."
        raise Mismatch(reason, {"learner": "sql"})
    if settings.policy_lm.gradient_checkpointing and not has_lora:
        raise UserError("policy_lm.gradient_checkpointing needs policy_lm.adaptor=lora. The MLP has nothing to save.")
    if has_lora and (prompt.fluent or prompt.mode != "single" or settings.policy_lm.init == "paper"):
        raise UserError("prompt.fluent, prompt.mode=per_input and policy_lm.init=paper need policy_lm.adaptor=mlp.")
    if prompt.init is not None and settings.search.layouts:
        raise UserError("prompt.init is written for one layout. Unset it, or set search.layouts=false.")


def _check_budget(settings: Settings) -> None:
    budget = settings.budget
    schedule = settings.learner.schedule
    ends = budget.queries or budget.minutes or budget.steps is not None or budget.tokens
    fix = "Set budget.queries, budget.minutes or budget.steps."
    if not (ends or budget.patience):
        raise UserError(f"The run would never end. {fix}")
    if schedule in ("linear", "cosine") and not ends:
        raise UserError(f"learner.schedule={schedule} needs to know when the run ends. {fix}")
    if budget.tokens and not (settings.task_lm.url or settings.proposer.url):
        raise UserError("budget.tokens counts an endpoint's tokens. For a local model, set budget.queries.")


def _check_task(settings: Settings) -> None:
    task = settings.task
    if len(task.labels or ()) > MAX_CLASSES:
        raise UserError(f"task.labels has {len(task.labels or ()):,} labels, over the limit of {MAX_CLASSES} classes.")
    for key, value in task:
        owners = [kind for kind, each in TASKS.items() if key in each.own_keys]
        if owners and value is not None and task.kind not in owners:
            raise UserError(f"task.{key} is for task={' or '.join(owners)}, and task={task.name} would ignore it.")
