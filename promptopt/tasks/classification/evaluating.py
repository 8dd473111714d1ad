"""`promptopt eval` for classification: which verbalizer each prompt is read with."""

import logging
from collections.abc import Iterator
from typing import Any

from promptopt.errors import UserError
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import Prompt, paired
from promptopt.prompts.verbalizer import Verbalizer
from promptopt.search.sampling import balanced
from promptopt.tasks.base import EvalRequest
from promptopt.tasks.classification.plan import plan_classification
from promptopt.tasks.classification.predictor import WordClassifier, exported_classifier
from promptopt.tasks.classification.question import LabelScores
from promptopt.tasks.classification.verbalizers import calibrated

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
    if calibrate and not splits.train:
        raise UserError("Calibration needs training data. Set data.train, or task.calibrate=false.")

    words: Any = task.words or "names"
    if best and new_model and words_were_chosen:
        # Another model may write the same words with other spaces and capitals.
        words = {label: list(dict.fromkeys(word.strip() for word in each)) for label, each in best.words.items()}
    settings = settings.model_copy(update={"task": task.model_copy(update={"words": words, "reward": None})})
    plan = plan_classification(settings, splits.labels, best.words if best and not new_model else None)
    prompts, given = [Prompt(text, plan.template) for text in texts], plan.options.given
    for prompt in prompts:
        plan.check_room(prompt, request.rows[0])
    train = balanced(splits.train, settings.seed)[:CALIBRATION_ROWS]
    with plan.lm.load(plan.max_length, None) as lm:
        for prompt in prompts:
            if prompt.text in own:
                yield exported_classifier(own[prompt.text], prompt, lm)
            elif calibrate:
                scores = LabelScores(lm, given)(paired(prompt, train))
                yield WordClassifier.of(prompt, lm, calibrated(given, scores, train))
            else:
                yield WordClassifier.of(prompt, lm, Verbalizer(given))
            plan.lm.usage.report(log.warning)
