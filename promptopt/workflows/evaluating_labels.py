"""`promptopt eval` for classification."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from promptopt.data.examples import Example, Splits
from promptopt.errors import UserError
from promptopt.search.progress import RowProgress
from promptopt.search.sampling import balanced
from promptopt.settings import Settings
from promptopt.tasks.classification.answers import Answer, fit_offsets
from promptopt.tasks.classification.evaluation import measure, probabilities
from promptopt.tasks.classification.plan import plan_task
from promptopt.tasks.classification.question import Classification, LabelWords
from promptopt.workflows.eval_data import Evaluation, scored_rows

log = logging.getLogger(__name__)

CALIBRATION_EXAMPLES = 512


@dataclass(frozen=True)
class Trial:
    """Without `answer`, the prompt is read with the task's words, and calibrated afresh if the task is."""

    prompt: str
    answer: Answer | None = None


def evaluate_labels(
    settings: Settings, splits: Splits, trials: Sequence[Trial], words: LabelWords | None, calibrate: bool
) -> Iterator[Evaluation]:
    split, examples = scored_rows(splits)
    if calibrate and not splits.train:
        raise UserError("Calibration needs training data. Set data.train, or task.calibrate=false.")
    named = settings.task.model_copy(update={"words": settings.task.words or "names"})
    plan = plan_task(settings.model_copy(update={"task": named}), splits.labels, words)
    for trial in trials:
        plan.check_room(trial.prompt, examples[0])
    train = balanced(splits.train, settings.seed)[:CALIBRATION_EXAMPLES] if calibrate else []
    with plan.load() as task:
        for trial in trials:
            answer = trial.answer or _fit(task, trial.prompt, train)
            with closing(RowProgress("Evaluating", True, len(examples))) as progress:
                found = probabilities(task, trial.prompt, answer, examples, progress.advance)
            plan.lm.usage.report(log.warning)
            yield Evaluation(trial.prompt, split, measure(found.argmax(1), task.truth(examples)))


def _fit(task: Classification, prompt: str, train: Sequence[Example]) -> Answer:
    if not train:
        return Answer(task.words)
    scores = task.score([(prompt, example) for example in train])
    return Answer(task.words, fit_offsets(task.words, scores, task.truth(train)))
