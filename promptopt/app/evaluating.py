"""`promptopt eval`: prompts on a whole test split."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from promptopt.app import values
from promptopt.app.building import plan_task
from promptopt.app.config import amend, compose
from promptopt.app.exports import top_exports
from promptopt.app.overrides import DATA_SOURCES, Overrides
from promptopt.app.splits import read_test, stored_splits, template_slots
from promptopt.app.training import pinned
from promptopt.data.examples import Example, Splits, fingerprint
from promptopt.errors import UserError
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import Export, Metrics
from promptopt.search.answers import Answer, fit_offsets
from promptopt.search.evaluation import measure, probabilities
from promptopt.search.progress import RowProgress
from promptopt.search.sampling import balanced
from promptopt.settings import Settings
from promptopt.tasks.classification import Classification, LabelWords
from promptopt.tasks.label_words import given_words

log = logging.getLogger(__name__)

CALIBRATION_EXAMPLES = 512


@dataclass(frozen=True)
class Evaluation:
    prompt: str
    split: str
    metrics: Metrics


@dataclass(frozen=True)
class _Trial:
    """Without `answer`, the prompt is read with the task's words, and calibrated afresh if the task is."""

    prompt: str
    answer: Answer | None = None


def evaluate_prompts(overrides: Overrides, prompts: Sequence[str] | None) -> Iterator[Evaluation]:
    """Without prompts, the empty and manual ones."""
    settings = compose(overrides)
    _check_words_are_given(settings)
    if prompts is None:
        prompts = [""] if settings.task.manual is None else ["", settings.task.manual]
    trials = [_Trial(prompt) for prompt in prompts]
    return _evaluate(settings, read_test(settings).splits, trials, None, settings.task.calibrate is True)


def evaluate_run(path: Path, overrides: Overrides, prompts: Sequence[str] | None, top: int) -> Iterator[Evaluation]:
    if "experiment" in overrides:
        raise UserError("experiment= is a recipe for training. To score a run on another model, set task_lm=.")
    folder = RunFolder(path)
    exports = top_exports(folder, top)
    manifest = folder.manifest()
    stored = pinned(manifest.settings, manifest.revisions)
    if stored.search.layouts:
        stored = amend(stored, {"task.template": values.render(exports[0].source_template)})
    settings = amend(stored, _resets(overrides) | overrides)
    changed = {key for key, value in settings.task if value != getattr(stored.task, key)}
    new_task = bool(changed & {"name", "labels", "words", "word_space"})
    if new_task:
        _check_words_are_given(settings)
    else:
        settings = settings.model_copy(update={"task": settings.task.model_copy(update={"labels": manifest.labels})})
    new_slots = not set(template_slots(settings)) <= set(template_slots(stored))
    new_data = settings.data != stored.data or new_slots or bool(changed & {"name", "labels"})
    splits = _new_splits(folder, settings) if new_data else _own_splits(folder, settings)

    # A prompt's own offsets hold only for the model and template that they were fitted with.
    new_model = settings.task_lm.name != stored.task_lm.name
    as_trained = not (new_task or new_model or changed & {"template", "masked_template", "calibrate"})
    own = {export.prompt: _Trial(export.prompt, _answer(export)) for export in exports if as_trained}
    if prompts is None:
        prompts = [export.prompt for export in exports] + [""] * new_model
    elif not new_task and (stored.search.layouts or stored.task.words in (None, "auto")):
        log.info("Prompts are read with the label words and layout chosen for the run's own, which favours it.")
    calibrate = settings.task.calibrate is True or (
        settings.task.calibrate == "auto" and exports[0].offsets is not None
    )
    trials = [own.get(prompt, _Trial(prompt)) for prompt in prompts]
    return _evaluate(settings, splits, trials, None if new_task else exports[0].words, calibrate)


def _answer(export: Export) -> Answer:
    return Answer(export.words, export.offsets)


def _resets(overrides: Overrides) -> Overrides:
    """New data replaces all of the run's sources, and a new model its revision."""
    keys: list[str] = []
    if "task" in overrides or any(key in overrides for key in DATA_SOURCES):
        keys += DATA_SOURCES
    if "task_lm" in overrides or "task_lm.name" in overrides:
        keys.append("task_lm.revision")
    return dict.fromkeys(keys, "null")


def _check_words_are_given(settings: Settings) -> None:
    if settings.task.words == "auto":
        raise UserError("task.words=auto needs training. Give the words, or train and run `promptopt eval RUN`.")


def _own_splits(folder: RunFolder, settings: Settings) -> Splits:
    """The run's rows. A test split that it kept only a sample of is read again, if it is still the same."""
    kept, manifest = stored_splits(folder), folder.manifest()
    if len(kept.test) == manifest.data_rows["test"]:
        return kept
    reason = "they did not come from a file"
    if settings.task.hub is not None or any(getattr(settings.data, key[5:]) for key in DATA_SOURCES):
        try:
            test = read_test(settings).splits.test
            if fingerprint(test) == manifest.data_hashes["test"]:
                return replace(kept, test=test)
            reason = "the data has changed since"
        except UserError as error:
            reason = f"they cannot be read again ({error})"
    log.warning(
        f"Using the {len(kept.test):,} test rows that the run kept, and not all {manifest.data_rows['test']:,}, "
        f"because {reason}. Set data.test to use others."
    )
    return kept


def _new_splits(folder: RunFolder, settings: Settings) -> Splits:
    kept, read = stored_splits(folder), read_test(settings).splits
    slots = template_slots(settings)
    shared = [slot for slot in slots if slot in kept.train[0].fields]
    seen = {tuple(example.fields[slot] for slot in shared) for example in [*kept.train, *kept.dev]}
    if shared and (count := sum(tuple(each.fields[slot] for slot in shared) in seen for each in read.test)):
        log.warning(
            f"{count:,} of these {len(read.test):,} test rows were in the run's train or dev, so scores are optimistic."
        )
    can_calibrate = read.labels == kept.labels and shared == slots
    return replace(read, train=kept.train) if can_calibrate and not read.train else read


def _evaluate(
    settings: Settings, splits: Splits, trials: Sequence[_Trial], words: LabelWords | None, calibrate: bool
) -> Iterator[Evaluation]:
    split, examples = ("test", splits.test) if splits.test else ("dev", splits.dev)
    if not splits.test:
        log.warning("There is no test split, so these scores are on dev.")
    if calibrate and not splits.train:
        raise UserError("Calibration needs training data. Set data.train, or task.calibrate=false.")
    plan = plan_task(settings, splits.labels, words or given_words(settings.task, splits.labels))
    for trial in trials:
        plan.check_room(trial.prompt, examples[0])
    train = balanced(splits.train, settings.seed)[:CALIBRATION_EXAMPLES] if calibrate else []
    with plan.load() as task:
        for trial in trials:
            answer = trial.answer or _fit(task, trial.prompt, train)
            with closing(RowProgress("Evaluating", True, len(examples))) as progress:
                found = probabilities(task, trial.prompt, answer, examples, progress.advance)
            yield Evaluation(trial.prompt, split, measure(found.argmax(1), task.truth(examples)))


def _fit(task: Classification, prompt: str, train: Sequence[Example]) -> Answer:
    if not train:
        return Answer(task.words)
    scores = task.score([(prompt, example) for example in train])
    return Answer(task.words, fit_offsets(task.words, scores, task.truth(train)))
