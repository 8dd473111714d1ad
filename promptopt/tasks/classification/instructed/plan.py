"""From settings to a run, or an evaluation, that classifies by instruction."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from promptopt.data.examples import Splits
from promptopt.errors import UserError
from promptopt.heads.names import Names
from promptopt.heads.panel import open_panel
from promptopt.heads.plan import plan_head
from promptopt.heads.stages import teaching_stages
from promptopt.models.interface import LMPlan, TaskLM
from promptopt.models.outputs import LEAD_TOKENS
from promptopt.models.plans import plan_lm
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import LabelWords, Prompt, Template
from promptopt.search.context import Context
from promptopt.search.problem import Problem
from promptopt.search.reading import Reading
from promptopt.search.reporting import Reporting
from promptopt.search.stages import Course
from promptopt.search.state import Setup
from promptopt.settings import Settings
from promptopt.tasks.base import EvalRequest, Need, Plan, Workload
from promptopt.tasks.classification.checks import has_head
from promptopt.tasks.classification.data import descriptions
from promptopt.tasks.classification.instructed.predictor import ReplyClassifier, SaidLabel
from promptopt.tasks.classification.instructed.problem import InstructedProblem, ReplyReading
from promptopt.tasks.classification.label_words import check_distinct, given_words, opening_a_reply
from promptopt.tasks.classification.problem import TAUGHT_SHARE
from promptopt.tasks.classification.question import LabelScores

log = logging.getLogger(__name__)

DEFAULT_TEMPLATE = "{prompt}\n\nText: {text}\nLabel: {mask}"


@dataclass(frozen=True)
class InstructedPlan(Plan):
    """The task LM, the template and the label words of a run that classifies by instruction."""

    lm: LMPlan
    settings: Settings
    words: LabelWords
    max_new_tokens: int

    def needs(self, splits: Splits) -> list[Need]:
        dev = Reporting.rows_of(splits, self.settings.data)["dev"]
        return [Need(f"comparing with the starting instruction on {len(dev):,} dev rows", 2 * len(dev), "use fewer")]

    def workload(self, splits: Splits) -> Workload:
        rows = Reporting.rows_of(splits, self.settings.data)
        prompts = 3 + (self.settings.task.manual is not None)
        return Workload(prompts * len(rows.get("test") or rows["dev"]), 1, self.max_new_tokens)

    @contextmanager
    def load(self, context: Context, journal: Path | None = None) -> Iterator[Course]:
        with self.question(journal) as question, ExitStack() as stack:
            stages = []
            if self.head:
                shown = context.show_progress
                panel = stack.enter_context(open_panel(self.head, self.lm, self.max_length, self.settings, None, shown))
                stages = teaching_stages(context, panel, reads_task_lm=False)
            yield Course(partial(self._search, context, question), stages, None, question.lm.fingerprint())

    def _search(self, context: Context, question: SaidLabel, setup: Setup | None) -> tuple[Problem, Reading]:
        if context.pool:
            context.search_on([*context.splits.train, *context.pool.surer(TAUGHT_SHARE)], context.splits.dev)
        problem = InstructedProblem(question, self._scores(question.lm), self.template, context, setup)
        return problem, ReplyReading(problem)

    def _scores(self, lm: TaskLM) -> LabelScores | None:
        """The labels' probabilities as the first words of the reply, if the task LM can give them."""
        spaced = {label: [f" {word}" for word in own] for label, own in self.words.items()}
        words = opening_a_reply(self.words) if self.lm.can.chat else spaced
        try:
            check_distinct(words, self.lm.word_key)
        except UserError:
            return None
        return LabelScores(lm, words) if self.lm.can.score_any_word else None

    @contextmanager
    def question(self, journal: Path | None = None) -> Iterator[SaidLabel]:
        with self.lm.load(self.max_length, journal) as lm:
            yield SaidLabel(lm, self.words, self.max_new_tokens, self.lm.usage)


def plan_instructed(
    settings: Settings, labels: Sequence[str], revisions: Mapping[str, str] | None = None
) -> InstructedPlan:
    """Without `revisions`, the plan is for `eval`, and has no head."""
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
    head = None
    if revisions is not None and has_head(settings):
        head = plan_head(settings, Names(words, descriptions(task, labels)), lm, template, revisions)
    return InstructedPlan(lm, template, lm.input_limit(longest), settings, words, longest, head=head)


def reply_classifiers(request: EvalRequest) -> Iterator[Predictor]:
    """Those that `promptopt eval` scores."""
    plan = plan_instructed(request.settings, request.splits.labels)
    prompts = [Prompt(text, plan.template) for text in request.prompts or [each.prompt for each in request.exports]]
    for prompt in prompts:
        plan.check_room(prompt, request.rows[0])
    with plan.question() as question:
        yield from (ReplyClassifier.of(prompt, question) for prompt in prompts)
    plan.lm.usage.report(log.warning)
