"""`promptopt eval` for classification: which verbalizer each prompt is read with."""

import logging
from collections.abc import Iterator
from typing import Any

from promptopt.data.splitting import text_key
from promptopt.errors import UserError
from promptopt.predictor import Predictor
from promptopt.pretrained import pick_device
from promptopt.prompts.prompt import Prompt
from promptopt.prompts.verbalizer import Verbalizer
from promptopt.runs.export import Export
from promptopt.search.sampling import balanced
from promptopt.tasks.base import EvalRequest
from promptopt.tasks.classification.fitted.predictor import exported_head
from promptopt.tasks.classification.plan import plan_classification
from promptopt.tasks.classification.predictor import WordClassifier, exported_words
from promptopt.tasks.classification.verbalizers import calibrated_classifier

log = logging.getLogger(__name__)

CALIBRATION_ROWS = 512


def predictors(request: EvalRequest) -> Iterator[Predictor]:
    """A run's own prompts keep their verbalizers, unless the model, the template or the words have changed."""
    settings, splits, task = request.settings, request.splits, request.settings.task
    trained = request.trained or settings
    # The best export, if its label words still apply.
    best = request.exports[0] if request.exports and not request.changed("task", *request.LABEL_KEYS) else None
    if best is None and task.words == "auto":
        raise UserError("task.words=auto needs training. Give the words, or train and run `promptopt eval RUN`.")
    new_model = request.changed("task_lm", "name", "chat", "logprobs")
    as_trained = best and not (new_model or request.changed("task", "template", "masked_template", "calibrate"))
    own = {export.prompt: export for export in request.exports if as_trained}
    words_were_chosen = trained.task.words in (None, "auto")
    if best and request.prompts is not None and (trained.search.layouts or words_were_chosen):
        log.info("Prompts are read with the label words and layout chosen for the run's own, which favours it.")
    texts = request.prompts or [export.prompt for export in request.exports] + [""] * new_model
    had_offsets = any(export.offsets is not None for export in request.exports[:1])
    calibrate = task.calibrate is True or (task.calibrate == "auto" and had_offsets)

    # Calibration belongs to label words, so setting it on a run with a head means reading with the words.
    fits = task.verbalizer == "fitted" and not request.changed("task", "calibrate")
    can_fit = bool(splits.train or splits.unlabelled)
    if fits and not can_fit and not own:
        log.info("There are no training rows to fit a head on, so the answers are read from label words.")
    fits = fits and bool(can_fit or own)
    words: Any = task.words or "names"
    if best and new_model and words_were_chosen and not fits:
        # Another model may write the same words with other spaces and capitals.
        words = {label: list(dict.fromkeys(word.strip() for word in each)) for label, each in best.words.items()}
    changes = {"words": task.words if fits else words, "reward": None, "verbalizer": "fitted" if fits else "words"}
    kept = best.words if best and not (new_model or fits) else None
    revisions = {} if request.changed("task", "embedder", "verbalizer") else request.revisions
    settings = settings.model_copy(update={"task": task.model_copy(update=changes)})
    plan = plan_classification(settings, splits.labels, kept, revisions)
    prompts, given = [Prompt(text, plan.template) for text in texts], plan.options.given
    for prompt in prompts:
        plan.check_room(prompt, request.rows[0])
    train = balanced(splits.train, settings.seed)[:CALIBRATION_ROWS]
    if calibrate and not (train or fits) and not set(texts) <= set(own):
        raise UserError("Calibration needs training data. Set data.train, or task.calibrate=false.")
    with plan.models() as (lm, make_fitter):
        fitter = make_fitter(splits, True) if make_fitter else None
        for prompt in prompts:
            export = own.get(prompt.text)
            if fitter and export and _can_use_its_head(export, request):
                yield exported_head(export, prompt, lm, pick_device(settings.device))
            elif fitter and can_fit:
                yield fitter.classifier(prompt)
            elif fitter and export and export.head:
                raise UserError("The saved head was fitted on some of these rows. Add data.train, or leave them out.")
            elif export:
                yield exported_words(export, prompt, lm)
            elif calibrate:
                yield calibrated_classifier(prompt, lm, given, train)
            else:
                yield WordClassifier.of(prompt, lm, Verbalizer(given))
    plan.lm.usage.report(log.warning)


def _can_use_its_head(export: Export, request: EvalRequest) -> bool:
    """If the saved head has seen the rows that the run held out, another is fitted without them."""
    if export.head is None or request.changed("task", "embedder") or request.split == "dev":
        return False
    seen = set(map(text_key, request.trained_test if export.head.includes_test else ()))
    return seen.isdisjoint(map(text_key, request.rows))
