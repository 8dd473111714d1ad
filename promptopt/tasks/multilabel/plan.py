"""From settings to a multi-label run, or to an evaluation of one."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from promptopt.errors import UserError
from promptopt.heads.building import HeadBuilder
from promptopt.heads.names import Names
from promptopt.heads.panel import Panel, open_panel
from promptopt.heads.plan import DEFAULT_TASK_LM, plan_head
from promptopt.heads.stages import HeadStages
from promptopt.models.interface import LMPlan
from promptopt.models.plans import plan_lm
from promptopt.prompts.prompt import Prompt
from promptopt.search.context import Context
from promptopt.search.stages import Course
from promptopt.settings import Settings
from promptopt.tasks.base import EvalRequest, Plan, ToScore
from promptopt.tasks.classification.data import descriptions
from promptopt.tasks.classification.fitted.evaluating import heads, without_default_readers
from promptopt.tasks.classification.label_words import given_words
from promptopt.tasks.classification.plan import planned_template
from promptopt.tasks.multilabel.predictor import Tagger
from promptopt.tasks.multilabel.problem import TagProblem, TagReading

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MultiLabelPlan(Plan):
    """The task LM, the template and the head of a multi-label run."""

    lm: LMPlan
    settings: Settings

    @contextmanager
    def load(self, context: Context, journal: Path | None = None) -> Iterator[Course]:
        with self.panel(context.show_progress) as panel:
            reading = TagReading(context, HeadBuilder(panel, context.splits, context.settings.task))
            stages = HeadStages(context, reading.builder, reading.so_far, reads_task_lm=True).stages()
            yield Course(lambda setup: (TagProblem(reading, setup), reading), stages, reading)

    @contextmanager
    def panel(self, show_progress: bool) -> Iterator[Panel]:
        assert self.head is not None
        with open_panel(self.head, self.lm, self.max_length, self.settings, None, show_progress) as panel:
            if not (panel.lm.name.endswith(DEFAULT_TASK_LM) or panel.lm().has_states()):
                raise UserError("This task LM does not show the input of its output layer. Choose another task_lm.")
            yield panel


def plan_multilabel(settings: Settings, labels: Sequence[str], revisions: Mapping[str, str]) -> MultiLabelPlan:
    task, lm = settings.task, plan_lm(settings.task_lm, settings.device, settings.cache, settings.workers)
    names, template = Names(given_words(task, labels), descriptions(task, labels)), planned_template(task, lm)
    head = plan_head(settings, names, lm, template, revisions)
    return MultiLabelPlan(lm, template, lm.input_limit(1), settings, head=head)


def predictors(request: EvalRequest) -> Iterator[ToScore]:
    labels, revisions = (
        request.splits.labels,
        {} if request.changed("task", "embedder", "readers") else request.revisions,
    )
    plan = plan_multilabel(without_default_readers(request.settings), labels, revisions)
    prompts = [Prompt(text, plan.template) for text in request.prompts or [each.prompt for each in request.exports]]
    with plan.panel(show_progress=True) as panel:
        for prompt, head, saved in heads(request, panel, prompts, request.reading_applies(plan.revisions)):
            given = saved.thresholds if saved and saved.thresholds else dict.fromkeys(labels, head.threshold)
            yield ToScore(Tagger(prompt, head, {label: given[label] for label in labels}), refitted=saved is None)
    plan.lm.usage.report(log.warning)
