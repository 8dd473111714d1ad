"""From settings to a classification task. Everything that can be checked without weights is checked first."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.models.interface import LMPlan
from promptopt.models.plans import plan_lm
from promptopt.pretrained import pick_device
from promptopt.prompts.template import Template
from promptopt.settings import Settings, TaskSettings
from promptopt.tasks.classification.answers import AnswerOptions
from promptopt.tasks.classification.label_words import check_distinct, given_words
from promptopt.tasks.classification.question import Classification, LabelWords
from promptopt.tasks.interface import fill_in

log = logging.getLogger(__name__)

DEFAULT_TEMPLATE = "{text} {prompt} {mask} ."


@dataclass(frozen=True)
class TaskPlan:
    settings: Settings
    device: torch.device
    lm: LMPlan
    template: Template
    words: LabelWords
    answers: AnswerOptions
    max_length: int

    @property
    def revisions(self) -> dict[str, str]:
        return {"task_lm": self.lm.revision}

    def check_room(self, prompt: str, example: Example) -> None:
        self.lm.check_room(fill_in(self.template, prompt, example), self.max_length)

    def exported(self) -> dict[str, Any]:
        """The export's fields, but for what the search finds."""
        return self.lm.exported() | {"max_length": self.max_length, "labels": list(self.words), "source_template": ""}

    @contextmanager
    def load(self, journal: Path | None = None) -> Iterator[Classification]:
        with self.lm.load(self.max_length, journal) as lm:
            yield Classification(lm, self.template, self.words, objective=self.settings.search.objective)


def plan_task(settings: Settings, labels: Sequence[str], words: LabelWords | None = None) -> TaskPlan:
    """`words`, from a finished run, replaces those in the settings."""
    task = settings.task
    typed = words or given_words(task, labels)
    lm = plan_lm(settings.task_lm, settings.device, settings.cache, settings.workers)
    if task.words == "auto" and not lm.can.score_any_word:
        raise UserError("task.words=auto needs a local model's whole vocabulary. Give the words, or use `names`.")
    template = template_for(task, lm.can.fill_masks)
    given = words or (_opening_a_reply(typed) if lm.can.chat else typed)
    automatic = words is None and task.words in (None, "auto") and lm.can.score_any_word
    ready = [] if automatic and task.words == "auto" else [given]
    try:
        for each in ready:
            check_distinct(each, lm.word_key)
    except UserError as error:
        if not automatic:
            raise
        log.info("The labels' names cannot serve as label words. %s", error)
        ready = []
    answers = AnswerOptions(ready, automatic, (False, True) if task.calibrate == "auto" else (task.calibrate,))
    longest = max((lm.token_count(word) for each in ready for own in each.values() for word in own), default=1)
    return TaskPlan(settings, pick_device(settings.device), lm, template, given, answers, lm.input_limit(longest))


def _opening_a_reply(words: LabelWords) -> LabelWords:
    """A chat model's reply starts without a space, and often with a capital."""
    bare = {label: [word.strip() for word in own] for label, own in words.items()}
    taken = {word for own in bare.values() for word in own}
    return {
        label: [*own, *dict.fromkeys(c for word in own if (c := word[0].upper() + word[1:]) not in taken)]
        for label, own in bare.items()
    }


def template_for(task: TaskSettings, fill_masks: bool) -> Template:
    if fill_masks:
        return Template.parse(task.template or task.masked_template or DEFAULT_TEMPLATE)
    return Template.parse(task.template or DEFAULT_TEMPLATE).for_causal()
