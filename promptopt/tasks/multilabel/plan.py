"""From settings to a multi-label run, or to an evaluation of one."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from promptopt.data.splitting import text_key
from promptopt.errors import UserError
from promptopt.models.cache import open_store
from promptopt.models.embedder import Embedder
from promptopt.models.interface import LMPlan
from promptopt.models.plans import plan_lm
from promptopt.predictor import Predictor
from promptopt.pretrained import Pretrained, pick_device
from promptopt.prompts.prompt import Prompt
from promptopt.search.problem import ProblemFactory
from promptopt.settings import Settings
from promptopt.tasks.base import EvalRequest, Plan
from promptopt.tasks.classification.data import descriptions
from promptopt.tasks.classification.fitted.views import Views
from promptopt.tasks.classification.label_words import given_words
from promptopt.tasks.classification.plan import planned_embedder, planned_template
from promptopt.tasks.multilabel.fitting import fitted_tagger
from promptopt.tasks.multilabel.predictor import exported_tagger
from promptopt.tasks.multilabel.problem import MultiLabelProblem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MultiLabelPlan(Plan):
    """The task LM, the template and the embedder of a multi-label run."""

    lm: LMPlan
    settings: Settings
    labels: Sequence[str]
    embedder: Pretrained | None

    @property
    def revisions(self) -> dict[str, str]:
        return super().revisions | ({"task.embedder": self.embedder.revision} if self.embedder else {})

    @contextmanager
    def load(self, journal: Path | None = None) -> Iterator[ProblemFactory]:
        with self.views() as views:
            yield partial(MultiLabelProblem, views, self.template)

    @contextmanager
    def views(self) -> Iterator[Views]:
        settings, task = self.settings, self.settings.task
        with self.lm.load(self.max_length, None) as lm, open_store(settings.cache) as store:
            if not lm.has_states():
                raise UserError("This task LM does not show the input of its output layer. Choose another task_lm.")
            embedder = Embedder(self.embedder, pick_device(settings.device), store) if self.embedder else None
            yield Views(lm, embedder, given_words(task, self.labels), descriptions(task, self.labels), False)


def plan_multilabel(settings: Settings, labels: Sequence[str], revisions: Mapping[str, str]) -> MultiLabelPlan:
    task, lm = settings.task, plan_lm(settings.task_lm, settings.device, settings.cache, settings.workers)
    embedder = planned_embedder(task.embedder, revisions) if task.embedder else None
    return MultiLabelPlan(lm, planned_template(task, lm), lm.input_limit(1), settings, labels, embedder)


def predictors(request: EvalRequest) -> Iterator[Predictor]:
    """The run's saved head serves unless a setting has changed or it has seen the rows. Other heads are fitted."""
    settings, splits, saved = request.settings, request.splits, next(iter(request.exports), None)
    changed = request.changed("task", "template", "embedder", "labels", "descriptions") or request.changed(
        "task_lm", "name"
    )
    seen = request.trained_test if saved and saved.head and saved.head.includes_test else ()
    usable = not changed and splits.test and set(map(text_key, seen)).isdisjoint(map(text_key, request.rows))
    plan = plan_multilabel(settings, splits.labels, {} if changed else request.revisions)
    with plan.views() as views:
        for text in request.prompts or [each.prompt for each in request.exports]:
            prompt = Prompt(text, plan.template)
            if saved and usable and text == saved.prompt:
                yield exported_tagger(saved, prompt, views.lm, pick_device(settings.device))
            elif splits.train:
                yield fitted_tagger(views, prompt, [*splits.train, *splits.dev], settings.task.metric)
            else:
                raise UserError("With several labels a row, a prompt needs a fitted head. Set data.train.")
    plan.lm.usage.report(log.warning)
