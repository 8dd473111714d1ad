"""`promptopt eval` for classification. A prompt keeps its saved reading while that applies, and else gets a new one."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from promptopt.errors import UserError
from promptopt.models.fingerprints import check_fingerprint
from promptopt.prompts.prompt import Prompt, Verbalizer
from promptopt.runs.export import Export
from promptopt.search.sampling import balanced
from promptopt.settings import Settings
from promptopt.tasks.base import EvalRequest, ToScore
from promptopt.tasks.classification.fitted.classifier import HeadClassifier
from promptopt.tasks.classification.fitted.evaluating import can_fit, heads, without_default_readers
from promptopt.tasks.classification.plan import ClassificationPlan, plan_classification
from promptopt.tasks.classification.predictor import WordClassifier, exported_words
from promptopt.tasks.classification.verbalizers import calibrated_classifier

log = logging.getLogger(__name__)

CALIBRATION_ROWS = 512


def predictors(request: EvalRequest) -> Iterator[ToScore]:
    trained = request.trained or request.settings
    if _best(request) is None and request.settings.task.words == "auto":
        raise UserError("task.words=auto needs training. Give the words, or train and run `promptopt eval RUN`.")
    # Calibration belongs to label words, so setting it on a run with a head means reading with the words.
    if request.settings.task.verbalizer == "fitted" and not request.changed("task", "calibrate"):
        own = request.exports[:1] if request.reading_applies({}) else []
        if can_fit(request) or _texts(request) == [export.prompt for export in own if export.head]:
            return _with_heads(request)
        log.info("There are no training rows to fit a head on, so the answers are read from label words.")
    if _best(request) and request.prompts is not None and (trained.search.layouts or _chose_words(request)):
        log.info("Prompts are read with the label words and layout chosen for the run's own, which favours it.")
    return _with_words(request)


def _with_heads(request: EvalRequest) -> Iterator[ToScore]:
    revisions = {} if request.changed("task", "embedder", "readers", "verbalizer") else request.revisions
    settings = without_default_readers(_reading(request.settings, request.settings.task.words, "fitted"))
    plan = plan_classification(settings, request.splits.labels, None, revisions)
    with plan.panel(None, show_progress=True) as panel:
        if plan.has_states(panel):
            applies = request.reading_applies(plan.revisions)
            for prompt, head, saved in heads(request, panel, _prompts(request, plan), applies):
                yield ToScore(HeadClassifier(prompt, panel.names.labels, head), refitted=saved is None)
            plan.lm.usage.report(log.warning)
            return
    yield from _with_words(request)


def _with_words(request: EvalRequest) -> Iterator[ToScore]:
    task, best = request.settings.task, _best(request)
    words: Any = task.words or "names"
    if best and request.has_new_model and _chose_words(request):
        # Another model may write the same words with other spaces and capitals.
        words = {label: list(dict.fromkeys(word.strip() for word in each)) for label, each in best.words.items()}
    kept = best.words if best and not request.has_new_model else None
    plan = plan_classification(_reading(request.settings, words, "words"), request.splits.labels, kept, teaches=False)
    own = {
        export.prompt: export for export in request.alone if export.words and request.reading_applies(plan.revisions)
    }
    prompts, train = _prompts(request, plan), balanced(request.splits.train, request.settings.seed)[:CALIBRATION_ROWS]
    had_offsets = any(export.offsets is not None for export in request.alone[:1])
    calibrate = task.calibrate is True or (task.calibrate == "auto" and had_offsets)
    if calibrate and not train and any(prompt.text not in own for prompt in prompts):
        raise UserError("Calibration needs training data. Set data.train, or task.calibrate=false.")
    with plan.lm.load(plan.max_length, None) as lm:
        for prompt in prompts:
            if export := own.get(prompt.text):
                if export.fingerprint:
                    check_fingerprint(export.task_lm, export.fingerprint, lm.fingerprint())
                yield ToScore(exported_words(export, prompt, lm))
            elif calibrate:
                refitted = calibrated_classifier(prompt, lm, plan.options.given, train, request.shares)
                yield ToScore(refitted, refitted=True)
            else:
                yield ToScore(WordClassifier.of(prompt, lm, Verbalizer(plan.options.given)))
    plan.lm.usage.report(log.warning)


def _best(request: EvalRequest) -> Export | None:
    """The run's best export, if its label words still apply."""
    best = next((export for export in request.alone[:1] if export.words), None)
    return None if request.changed("task", *request.LABEL_KEYS) else best


def _chose_words(request: EvalRequest) -> bool:
    return (request.trained or request.settings).task.words in (None, "auto")


def _texts(request: EvalRequest) -> Sequence[str]:
    """On another model, the baselines are scored beside the run's own prompts."""
    own, manual = [export.prompt for export in request.exports], request.settings.task.manual
    baselines = [manual, ""] if manual and request.with_manual else [""]
    return request.prompts or list(dict.fromkeys(own + baselines if request.has_new_model else own))


def _prompts(request: EvalRequest, plan: ClassificationPlan) -> list[Prompt]:
    prompts = [Prompt(text, plan.template) for text in _texts(request)]
    for prompt in prompts:
        plan.check_room(prompt, request.rows[0])
    return prompts


def _reading(settings: Settings, words: Any, verbalizer: str) -> Settings:
    changes = {"words": words, "reward": None, "verbalizer": verbalizer}
    return settings.model_copy(update={"task": settings.task.model_copy(update=changes)})
