"""From settings to a task. Everything that can be checked without weights is checked first."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from promptopt.data.examples import Example
from promptopt.data.template import Template
from promptopt.errors import UserError
from promptopt.models.cache import CachedLM, ScoreStore, default_folder
from promptopt.models.interface import Kind
from promptopt.models.loading import ModelPlan, plan_model
from promptopt.models.workers import ray_lm
from promptopt.pretrained import pick_device
from promptopt.search.answers import AnswerOptions
from promptopt.settings import Settings, TaskSettings
from promptopt.tasks.classification import Classification, LabelWords, fill_in
from promptopt.tasks.label_words import check_distinct, given_words

log = logging.getLogger(__name__)

DEFAULT_TEMPLATE = "{text} {prompt} {mask} ."


@dataclass(frozen=True)
class TaskPlan:
    settings: Settings
    model: ModelPlan
    device: torch.device
    template: Template
    words: LabelWords
    answers: AnswerOptions
    max_length: int

    def check_room(self, prompt: str, example: Example) -> None:
        segments = fill_in(self.template, prompt, example)
        self.model.encoder.encode([segments], self.max_length)

    @contextmanager
    def load(self) -> Iterator[Classification]:
        chosen, cache, source = self.settings.task_lm, self.settings.cache, self.model.source
        log.info("Loading %s (%s) on %s", source.name, self.model.encoder.kind, self.device)
        build = partial(
            self.model.load,
            max_length=self.max_length,
            batch_tokens=chosen.batch_tokens,
            prefix_cache_mb=chosen.prefix_cache_mb,
        )
        kind, workers = self.model.encoder.kind, self.settings.workers
        folder = Path(cache.dir).expanduser() if cache.dir else default_folder()
        with (
            ray_lm(build, kind, workers, self.device)
            if workers.name == "ray"
            else nullcontext(build(self.device)) as lm,
            closing(ScoreStore(folder, int(cache.max_mb * 2**20))) as store,
        ):
            if cache.enabled:
                lm = CachedLM(lm, store, f"{source.name}@{source.revision} {self.max_length} {self.device.type}")
            yield Classification(lm, self.template, self.words)


def plan_task(settings: Settings, labels: Sequence[str], words: LabelWords | None = None) -> TaskPlan:
    """`words`, from a finished run, replaces those in the settings."""
    task = settings.task
    device = pick_device(settings.device)
    given = words or given_words(task, labels)
    model = plan_model(settings.task_lm.name, settings.task_lm.revision)
    template = template_for(task, model.encoder.kind)
    automatic = words is None and task.words in (None, "auto")
    ready = [] if automatic and task.words == "auto" else [given]
    try:
        for each in ready:
            check_distinct(each, model.encoder.word)
    except UserError as error:
        if not automatic:
            raise
        log.info("The labels' names cannot serve as label words. %s", error)
        ready = []
    answers = AnswerOptions(ready, automatic, (False, True) if task.calibrate == "auto" else (task.calibrate,))
    scored = [word for each in ready for synonyms in each.values() for word in synonyms]
    return TaskPlan(
        settings,
        model,
        device,
        template,
        given,
        answers,
        model.input_limit(settings.task_lm.max_length, scored),
    )


def template_for(task: TaskSettings, kind: Kind) -> Template:
    if kind == "masked":
        return Template.parse(task.template or task.masked_template or DEFAULT_TEMPLATE)
    return Template.parse(task.template or DEFAULT_TEMPLATE).for_causal()
