"""These checks refuse settings that are each valid, but do not go together."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from promptopt.config.overrides import Overrides
from promptopt.config.recipes import TAKE_INSTRUCTIONS, Mismatch
from promptopt.data.table import MAX_CLASSES
from promptopt.errors import UserError
from promptopt.models.checks import check_proposer, check_task_lm
from promptopt.prompts.words import Wording
from promptopt.settings import Settings

# Only some kinds of task read these keys of `task`.
OWN_KEYS = {
    "classify": ("words", "reward", "descriptions", "question", "messages"),
    "generate": ("messages",),
    "multilabel": ("descriptions", "question"),
    "style": ("target", "source", "judge"),
    "custom": ("reward",),
}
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


def has_head(settings: Settings) -> bool:
    """Return whether the run fits a head, as its classifier, or to label its unlabelled rows."""
    labels_rows = bool(settings.data.unlabelled) and not settings.data.teacher
    return settings.task.verbalizer == "fitted" or (labels_rows and uses_pool(settings))


def uses_pool(settings: Settings) -> bool:
    """A recipe without a pool, such as the paper's, and the user's own reward see only true labels."""
    return settings.task.verbalizer == "fitted" or (
        settings.recipe is not None and settings.recipe.name in ("taught", "instruction", "chat")
    )


def check_together(settings: Settings, typed: Overrides) -> None:
    """`typed` are the settings that the user gave."""
    # These come first, since they find the secrets that no later message may repeat.
    check_task_lm(settings.task_lm, settings.workers)
    check_proposer(settings.proposer)
    Wording(settings.prompt).check()
    _check_budget(settings)
    _check_task(settings)
    if settings.prompt.is_instruction and settings.task.kind not in TAKE_INSTRUCTIONS:
        raise Mismatch("prompt.style=instruction is for classification and task=generate.", {"prompt.style": "words"})
    for key in ("prompt.init", "task.template") if settings.task.messages else ():
        if typed.get(key, "null") != "null":
            raise Mismatch(f"task.messages is the whole input, so {key} has no place.", {key: None})
    if settings.prompt.style == "chat":
        _check_chat(settings, typed)
    elif settings.task.messages and not (settings.task.kind == "generate" and settings.prompt.is_instruction):
        style = "instruction" if settings.task.kind == "generate" else "chat"
        raise Mismatch(f"task.messages is for prompt.style={style}.", {"prompt.style": style})
    elif settings.prompt.is_instruction:
        _check_instruction(settings, typed)
    else:
        _check_words(settings, typed)
    _check_kind(settings, typed)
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


def _check_chat(settings: Settings, typed: Overrides) -> None:
    task = settings.task
    for_instructions = {
        f"task={task.name}": task.kind != "classify",
        "proposer=endpoint": settings.proposer.kind != "none",
        "policy_lm.adaptor=lora": settings.policy_lm.adaptor == "lora",
        **{key: key in typed for key in ("task.template", "task.manual")},
    }
    for key in filter(for_instructions.get, for_instructions):
        fix = {"prompt.style": "instruction"} | ({"task.messages": None} if task.messages else {})
        raise Mismatch(f"The chat recipe classifies with your messages, and not with {key}.", fix)
    for_words = {
        "task.verbalizer": task.verbalizer == "fitted",
        "task.reward": task.reward,
        "task.words": task.words == "auto",
        "search.layouts": settings.search.layouts,
        "task.calibrate": typed.get("task.calibrate", "auto") != "auto",
    }
    for key in filter(for_words.get, for_words):
        fix = {key: None} if task.messages or "prompt.style" in typed else {"task.verbalizer": "words"}
        raise Mismatch(f"That {key} is for a prompt of words, and this run learns a chat request.", fix)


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
        owners = [kind for kind, keys in OWN_KEYS.items() if key in keys]
        if owners and value is not None and task.kind not in owners:
            raise UserError(f"task.{key} is for task={' or '.join(owners)}, and task={task.name} would ignore it.")


def _check_kind(settings: Settings, typed: Overrides) -> None:
    task = settings.task
    search = settings.search
    if task.kind != "classify" and search.layouts:
        raise UserError("search.layouts is for classification. Set task.template instead.")
    if task.kind == "classify" and not search.shared:
        raise UserError("prompt.mode=per_input and search.shared=false are for task=style, generate and custom.")
    if task.kind == "classify" and task.verbalizer == "fitted" and (task.reward or search.layouts):
        raise UserError("task.reward and search.layouts are for task.verbalizer=words, and not `fitted`.")
    if not task.generates:
        check_head_settings(settings)
    if task.kind == "multilabel" and (settings.task_lm.url or task.verbalizer != "fitted" or not search.shared):
        raise UserError("task=multilabel needs a local task LM, task.verbalizer=fitted and one prompt for all rows.")
    if task.kind == "multilabel" and (unused := [key for key in typed if key.startswith(("search.", "learner"))]):
        reason = f"task=multilabel fits a head and searches for no prompt, so it would ignore {unused[0]}."
        raise Mismatch(reason, dict.fromkeys(unused))
    if task.kind == "generate" and task.metric in ("accuracy", "macro_f1"):
        raise UserError(f"task.metric={task.metric} is for classification. Try exact_match.")
    if task.kind == "custom" and not task.reward:
        raise UserError("task=custom needs task.reward=file.py:function.")
    if task.kind == "style" and not task.target:
        raise UserError("task=style needs task.target: the wanted style, as the data or task.judge labels it.")
    if task.kind == "style" and task.source == task.target:
        raise UserError(f"task.source and task.target are both {task.target!r}, so there is nothing to change.")


def check_head_settings(settings: Settings) -> None:
    task = settings.task
    if settings.data.teacher and not (task.kind == "classify" and uses_pool(settings)):
        raise UserError("data.teacher is for one label a row, without experiment=paper, task.reward or search.layouts.")
    given = {"readers": task.readers not in ("auto", None, []), "question": task.question}
    if not has_head(settings) and (key := next(filter(given.get, given), None)):
        raise UserError(
            f"task.{key} is for a head, and this run has none. Set task.verbalizer=fitted, or leave it out."
        )
    if task.kind == "multilabel" and task.shares != "auto":
        raise UserError("task.shares is for one label a row.")
    if task.shares != "auto" and not has_head(settings) and (task.calibrate is False or settings.prompt.is_instruction):
        raise UserError(
            "task.shares is for a head or calibrated label words, and this run has neither. "
            "Set task.verbalizer=fitted or task.calibrate=true, or leave it out."
        )
    if task.effort == "fast" and given["readers"]:
        raise UserError("task.effort=fast reads with one model. Leave out task.readers, or set task.effort=balanced.")
