"""`promptopt eval`: which prompts to score, on which rows and with which settings."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from promptopt.config import values
from promptopt.config.compose import amend, compose
from promptopt.config.overrides import DATA_SOURCES, Overrides
from promptopt.data.examples import Splits
from promptopt.errors import UserError
from promptopt.runs.folder import RunFolder, fresh_path
from promptopt.runs.records import Export
from promptopt.settings import Settings
from promptopt.tasks.classification.answers import Answer
from promptopt.workflows.eval_data import Evaluation, new_splits, own_splits
from promptopt.workflows.evaluating_labels import Trial, evaluate_labels
from promptopt.workflows.evaluating_outputs import evaluate_file, evaluate_writing
from promptopt.workflows.exports import top_exports
from promptopt.workflows.predictors import Generator
from promptopt.workflows.splits import read_test, template_slots
from promptopt.workflows.training import pinned, probed

log = logging.getLogger(__name__)

# A change in one of these keys of the task calls for its data to be read again.
DATA_KEYS = {"name", "labels", "target", "source"}
# After a change in one of these, the run's own labels and words no longer apply.
WORD_KEYS = {"name", "labels", "words", "word_space"}


def evaluate_prompts(
    overrides: Overrides, prompts: Sequence[str] | None, outputs: Path | None = None, save: Path | None = None
) -> Iterator[Evaluation]:
    """Without prompts or outputs, the empty and manual prompts."""
    settings = compose(overrides)
    _check_files(settings, outputs, save)
    _check_words_are_given(settings)
    splits = read_test(settings).splits
    if outputs:
        return evaluate_file(settings, splits, outputs, {}, save)
    if prompts is None:
        prompts = [""] if settings.task.manual is None else ["", settings.task.manual]
    if settings.task.kind != "classify":
        return evaluate_writing(probed(settings), splits, prompts, {}, save or fresh_path("eval").with_suffix(".jsonl"))
    trials = [Trial(prompt) for prompt in prompts]
    return evaluate_labels(probed(settings), splits, trials, None, settings.task.calibrate is True)


def evaluate_run(
    path: Path,
    overrides: Overrides,
    prompts: Sequence[str] | None,
    top: int,
    outputs: Path | None = None,
    save: Path | None = None,
) -> Iterator[Evaluation]:
    if "experiment" in overrides:
        raise UserError("experiment= is a recipe for training. To score a run on another model, set task_lm=.")
    folder = RunFolder(path)
    exports, manifest = top_exports(folder, top), folder.manifest()
    stored = pinned(manifest.settings, manifest.revisions)
    if stored.search.layouts:
        stored = amend(stored, {"task.template": values.render(exports[0].source_template)})
        if "task.template" not in overrides:
            log.info("The search chose the layout %r. Set task.template for another.", exports[0].source_template)
    if stored.task.words == "auto" and "task_lm.url" in overrides:  # no words need finding: the export has them
        stored = amend(stored, {"task.words": "null"})
    settings = amend(stored, _resets(overrides) | overrides)
    _check_files(settings, outputs, save)
    if settings.task.kind != stored.task.kind:
        raise UserError(
            f"{path} is a run of task={stored.task.name}. For another kind, leave it out and give --prompt."
        )
    changed = {key for key, value in settings.task if value != getattr(stored.task, key)}
    if not changed & WORD_KEYS:
        settings = settings.model_copy(update={"task": settings.task.model_copy(update={"labels": manifest.labels})})
    new_slots = not set(template_slots(settings)) <= set(template_slots(stored))
    new_data = settings.data != stored.data or new_slots or bool(changed & DATA_KEYS)
    splits = new_splits(folder, settings) if new_data else own_splits(folder, settings)
    revisions = {key: each for key, each in manifest.revisions.items() if key.removeprefix("task.") not in changed}
    if outputs:
        return evaluate_file(settings, splits, outputs, revisions, save)
    settings = probed(settings) if settings.task_lm != stored.task_lm else settings
    if settings.task.kind == "classify":
        return _labels(settings, stored, changed, splits, exports, prompts)
    own = [Generator(path, device=settings.device)] if exports[0].policy else [each.prompt for each in exports]
    tried = prompts or [*own, *[""] * (settings.task_lm.name != stored.task_lm.name)]
    return evaluate_writing(settings, splits, tried, revisions, save or path / f"{fresh_path('eval').name}.jsonl")


def _labels(
    settings: Settings,
    stored: Settings,
    changed: set[str],
    splits: Splits,
    exports: Sequence[Export],
    prompts: Sequence[str] | None,
) -> Iterator[Evaluation]:
    best, new_task = exports[0], bool(changed & WORD_KEYS)
    if new_task:
        _check_words_are_given(settings)
    # A prompt's own offsets hold only for the model and template that they were fitted with.
    new_model = any(
        getattr(settings.task_lm, key) != getattr(stored.task_lm, key) for key in ("name", "chat", "logprobs")
    )
    as_trained = not (new_task or new_model or changed & {"template", "masked_template", "calibrate"})
    own = {each.prompt: Trial(each.prompt, Answer(each.words, each.offsets)) for each in exports if as_trained}
    chosen = stored.task.words in (None, "auto")
    if prompts is None:
        prompts = [export.prompt for export in exports] + [""] * new_model
    elif not new_task and (stored.search.layouts or chosen):
        log.info("Prompts are read with the label words and layout chosen for the run's own, which favours it.")
    calibrate = settings.task.calibrate is True or (settings.task.calibrate == "auto" and best.offsets is not None)
    trials = [own.get(prompt, Trial(prompt)) for prompt in prompts]
    if new_model and not new_task:
        # Another model may write the same words with other spaces and capitals.
        words = {label: list(dict.fromkeys(word.strip() for word in each)) for label, each in best.words.items()}
        task = settings.task.model_copy(update={"words": words}) if chosen else settings.task
        settings = settings.model_copy(update={"task": task})
    return evaluate_labels(settings, splits, trials, None if new_task or new_model else best.words, calibrate)


def _resets(overrides: Overrides) -> Overrides:
    """New data replaces all of the run's sources, and a new model what was known of the old. Workers are opt-in."""
    resets = {"workers": "none", "workers.count": "null", "workers.threads": "null", "workers.address": "null"}
    resets |= {"budget.tokens": "null", "budget.queries": "auto"}
    if "task" in overrides or any(key in overrides for key in DATA_SOURCES):
        resets |= dict.fromkeys(DATA_SOURCES, "null")
    if "task_lm" in overrides or "task_lm.name" in overrides:
        resets |= {"task_lm.revision": "null", "task_lm.chat": "auto", "task_lm.logprobs": "auto"}
    return resets


def _check_files(settings: Settings, outputs: Path | None, save: Path | None) -> None:
    if (outputs or save) and settings.task.kind == "classify":
        raise UserError("--outputs and --save are for task=style, generate and custom. For labels, use `predict`.")
    if save and save.exists():
        raise UserError(f"{save} already exists, and eval never overwrites anything. Give --save another name.")


def _check_words_are_given(settings: Settings) -> None:
    if settings.task.words == "auto":
        raise UserError("task.words=auto needs training. Give the words, or train and run `promptopt eval RUN`.")
