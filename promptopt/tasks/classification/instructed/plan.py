"""From settings to a run, or an evaluation, that classifies by instruction."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from promptopt.data.examples import Splits
from promptopt.errors import UserError
from promptopt.models.interface import LMPlan
from promptopt.models.plans import plan_lm
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import Prompt
from promptopt.prompts.template import Template
from promptopt.prompts.verbalizer import LabelWords
from promptopt.search.problem import Problem, ProblemFactory
from promptopt.settings import Settings
from promptopt.tasks.base import EvalRequest, Need, Plan, Workload
from promptopt.tasks.classification.instructed.predictor import ReplyClassifier, SaidLabel
from promptopt.tasks.classification.instructed.problem import InstructedProblem
from promptopt.tasks.classification.label_words import check_distinct, given_words

log = logging.getLogger(__name__)

DEFAULT_TEMPLATE = "{prompt}\n\nText: {text}\nLabel: {mask}"
# A reply may have this many tokens before its label.
LEAD_TOKENS = 10


@dataclass(frozen=True)
class InstructedPlan(Plan):
    """The task LM, the template and the label words of a run that classifies by instruction."""

    lm: LMPlan
    settings: Settings
    words: LabelWords
    max_new_tokens: int

    def needs(self, splits: Splits) -> list[Need]:
        dev = Problem.rows_to_report(splits, self.settings.data)["dev"]
        return [Need(f"comparing with the starting instruction on {len(dev):,} dev rows", 2 * len(dev), "use fewer")]

    def workload(self, splits: Splits) -> Workload:
        rows = Problem.rows_to_report(splits, self.settings.data)
        prompts = 3 + (self.settings.task.manual is not None)
        return Workload(prompts * len(rows.get("test") or rows["dev"]), 1, self.max_new_tokens)

    @contextmanager
    def load(self, journal: Path | None = None) -> Iterator[ProblemFactory]:
        with self.question(journal) as question:
            yield partial(InstructedProblem, question, self.template)

    @contextmanager
    def question(self, journal: Path | None = None) -> Iterator[SaidLabel]:
        with self.lm.load(self.max_length, journal) as lm:
            yield SaidLabel(lm, self.words, self.max_new_tokens)


def plan_instructed(settings: Settings, labels: Sequence[str]) -> InstructedPlan:
    task, lm = settings.task, plan_lm(settings.task_lm, settings.device, settings.cache, settings.workers)
    if not lm.can.generate:
        raise UserError(
            f"{settings.task_lm.name} is a masked model, which cannot reply to an instruction. "
            "Set task_lm=smollm2-instruct or flan-t5-base, or prompt.style=words."
        )
    if task.words == "auto":
        raise UserError("task.words=auto is for prompt.style=words. Give the words, or leave task.words out.")
    words = given_words(task.model_copy(update={"word_space": False}), labels)
    check_distinct(words, str.casefold)
    longest = task.max_new_tokens or LEAD_TOKENS + max(lm.token_count(word) for own in words.values() for word in own)
    template = Template.parse(task.template or DEFAULT_TEMPLATE).for_causal()
    return InstructedPlan(lm, template, lm.input_limit(longest), settings, words, longest)


def reply_classifiers(request: EvalRequest) -> Iterator[Predictor]:
    """Those that `promptopt eval` scores."""
    plan = plan_instructed(request.settings, request.splits.labels)
    prompts = [Prompt(text, plan.template) for text in request.prompts or [each.prompt for each in request.exports]]
    for prompt in prompts:
        plan.check_room(prompt, request.rows[0])
    with plan.question() as question:
        yield from (ReplyClassifier.of(prompt, question) for prompt in prompts)
    plan.lm.usage.report(log.warning)
