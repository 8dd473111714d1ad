"""From settings to a classification run. Everything that can be checked without weights is checked first."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from promptopt.data.examples import Splits
from promptopt.errors import UserError
from promptopt.heads.building import UNLABELLED_ROWS, HeadBuilder
from promptopt.heads.names import Names
from promptopt.heads.panel import Panel, open_panel
from promptopt.heads.plan import DEFAULT_TASK_LM, plan_head
from promptopt.heads.readers import JUDGED_LABELS
from promptopt.heads.stages import HeadStages, teaching_stages
from promptopt.heads.windows import SEARCHED
from promptopt.models.interface import LMPlan, TaskLM
from promptopt.models.plans import plan_lm
from promptopt.prompts.prompt import LabelWords, Template, listed_words
from promptopt.search.context import Context
from promptopt.search.pool import stated_shares
from promptopt.search.problem import Problem
from promptopt.search.reading import Reading
from promptopt.search.sampling import automatic_size
from promptopt.search.stages import Course
from promptopt.search.state import Setup
from promptopt.settings import BudgetSettings, Settings, TaskSettings
from promptopt.tasks.base import Need, Plan, Workload
from promptopt.tasks.classification.checks import has_head
from promptopt.tasks.classification.data import descriptions
from promptopt.tasks.classification.fitted.reading import FittedReading
from promptopt.tasks.classification.label_words import check_distinct, given_words, opening_a_reply
from promptopt.tasks.classification.problem import WordProblem, search_on_all_rows
from promptopt.tasks.classification.reading import WordReading
from promptopt.tasks.classification.reporting import LabelReporting
from promptopt.tasks.classification.rewards import RewardFunction, balanced_reward, own_reward
from promptopt.tasks.classification.setup import Classification
from promptopt.tasks.classification.verbalizers import VerbalizerOptions

log = logging.getLogger(__name__)

DEFAULT_TEMPLATE, ENTAILMENT_TEMPLATE = "{text} {prompt} {mask} .", "{text} {prompt} {mask}."
# `budget.queries=auto` pays for this many cheap steps. Other task LMs get this many queries, or passes for entailment.
HEAD_STEPS, TAUGHT_STEPS, SET_UP_QUERIES = 80, 160, 600
EXACT_QUERIES, PASSES = 4000, 3000
# The least that these stages can work with, in queries a class.
QUERIES_TO_CHOOSE_WORDS, QUERIES_TO_CHOOSE_A_LAYOUT = 20, 200


@dataclass(frozen=True)
class ClassificationPlan(Plan):
    """The task LM, the template and the verbalizers of a classification run."""

    lm: LMPlan
    settings: Settings
    options: VerbalizerOptions
    reward: RewardFunction

    @property
    def fits_head(self) -> bool:
        return self.settings.task.verbalizer == "fitted"

    def sized(self, settings: Settings, splits: Splits) -> BudgetSettings:
        budget, search, classes = settings.budget, settings.search, len(splits.labels)
        if budget.queries != "auto" or not search.estimate:
            return budget
        if self.lm.can.entails:
            too_many = classes > JUDGED_LABELS and budget.steps is None
            return budget.model_copy(update={"queries": PASSES // classes} | ({"steps": 0} if too_many else {}))
        if not self.lm.can.fill_masks:
            return budget.model_copy(update={"queries": EXACT_QUERIES})
        rows = search.examples if isinstance(search.examples, int) else automatic_size(classes, small=True)
        steps = HEAD_STEPS if self.fits_head else TAUGHT_STEPS
        queries = (steps * search.prompts * rows + SET_UP_QUERIES) / (1 - search.race)
        return budget.model_copy(update={"queries": int(round(queries, -2))})

    def needs(self, splits: Splits) -> list[Need]:
        classes, settings, needs = len(splits.labels), self.settings, []
        if self.fits_head:
            return []
        if not self.options.fixed:
            fix = "set task.words and task.calibrate=false"
            needs.append(Need("choosing label words and calibration", QUERIES_TO_CHOOSE_WORDS * classes, fix))
        if settings.search.layouts:
            needs.append(Need("choosing a layout", QUERIES_TO_CHOOSE_A_LAYOUT * classes, "set search.layouts=false"))
        return needs + Need.for_init(settings.prompt, LabelReporting.rows_of(splits, settings.data)["dev"])

    def workload(self, splits: Splits) -> Workload:
        settings, rows = self.settings, LabelReporting.rows_of(splits, self.settings.data)
        others = [
            self.fits_head or not self.options.fixed,
            settings.task.manual is not None,
            settings.prompt.init is not None,
        ]
        prompts, scored = 2 + sum(others), sum(map(len, rows.values()))
        if self.fits_head:
            return Workload((prompts + 1) * scored + (prompts - 1) * min(len(splits.unlabelled), UNLABELLED_ROWS))
        return Workload(prompts * scored + LabelReporting.runners_up * len(rows["dev"]))

    @contextmanager
    def load(self, context: Context, journal: Path | None = None) -> Iterator[Course]:
        if self.head is None:
            with self.lm.load(self.max_length, journal) as lm:
                yield Course(partial(self._by_words, context, lm), fingerprint=lm.fingerprint())
            return
        with self.panel(journal, context.show_progress) as panel:
            has_states = self.has_states(panel)
            if self.fits_head and has_states:
                taught = context.pool if context.pool and context.pool.from_teacher else None
                builder = HeadBuilder(panel, context.splits, context.settings.task, taught)
                reading = FittedReading(context, builder, self.options)
                stages = HeadStages(context, builder, reading.so_far, reads_task_lm=True).stages()
                yield Course(partial(self._beside_head, reading), stages, reading)
            else:
                stages = (
                    []
                    if self.fits_head
                    else teaching_stages(context, panel, has_states and not self.lm.can.count_tokens)
                )
                yield Course(partial(self._by_words, context, panel.lm()), stages, None, panel.lm().fingerprint())

    def panel(self, journal: Path | None, show_progress: bool) -> AbstractContextManager[Panel]:
        assert self.head is not None
        return open_panel(self.head, self.lm, self.max_length, self.settings, journal, show_progress)

    def has_states(self, panel: Panel) -> bool:
        """Only an unusual model has none, so the first classifier does not wait for the default one to load."""
        is_unread = self.settings.task.effort == "fast" and panel.embedder is not None
        if is_unread or panel.lm.name.endswith(DEFAULT_TASK_LM) or panel.lm().has_states():
            return True
        if self.fits_head:
            log.warning("This task LM shows neither a state nor log-probabilities for a head, so label words are used.")
        return False

    def _by_words(self, context: Context, lm: TaskLM, setup: Setup | None) -> tuple[Problem, Reading]:
        if {row.label for row in context.splits.train} != set(context.splits.labels):
            raise UserError("With label words, every label needs examples. Add some, or set task.verbalizer=fitted.")
        if context.pool:
            search_on_all_rows(context)
        task = Classification(context, lm, self.lm.can, self.template, self.options, self.reward)
        problem = WordProblem(task, setup or task.set_up())
        return problem, WordReading(problem, self.template)

    def _beside_head(self, reading: FittedReading, setup: Setup | None) -> tuple[Problem, Reading]:
        """The steps go to the text prompt, which is read with label words."""
        context, start = reading.context, reading.start.text
        search_on_all_rows(context, SEARCHED)
        task = Classification(context, reading.lm(), self.lm.can, self.template, self.options, self.reward)
        if setup is None or not setup.words:
            found = {"words": listed_words(reading.search_words()), "calibrate": any(self.options.calibrate)}
            setup = (setup or Setup(seeded=[start] if start else [])).model_copy(update=found)
            setup = task.with_precisions(setup)
        reading.problem = WordProblem(task, setup)
        return reading.problem, reading


def plan_classification(
    settings: Settings,
    labels: Sequence[str],
    words: LabelWords | None = None,
    revisions: Mapping[str, str] | None = None,
    teaches: bool = True,
) -> ClassificationPlan:
    """`words`, from a finished run, replaces those in the settings. `revisions` are those of a run that has begun.

    Without `teaches`, label words get no head to label the unlabelled rows.
    """
    task = settings.task
    reward = own_reward(task.reward) if task.reward else balanced_reward(settings.search.objective)
    if task.descriptions and not has_head(settings):
        log.warning("task.descriptions have no effect on label words. They are for a head or an instruction.")
    stated_shares(task, labels)  # A wrong list is refused here, before any weights load.
    typed = words or given_words(task, labels)
    lm = plan_lm(settings.task_lm, settings.device, settings.cache, settings.workers, only_scores=True)
    template = planned_template(task, lm)
    given = words or (opening_a_reply(typed) if lm.can.chat else typed)
    options = _options(task, given, lm, may_find_words=words is None)
    longest = max((lm.token_count(word) for each in options.ready for own in each.values() for word in own), default=1)
    head = None
    if task.verbalizer == "fitted" or (teaches and has_head(settings)):
        head = plan_head(settings, Names(given, options.descriptions), lm, template, revisions or {})
    return ClassificationPlan(lm, template, lm.input_limit(longest), settings, options, reward, head=head)


def planned_template(task: TaskSettings, lm: LMPlan) -> Template:
    if lm.can.entails:
        return Template.parse(task.template or ENTAILMENT_TEMPLATE)
    source = task.template or (task.masked_template if lm.can.fill_masks else None) or DEFAULT_TEMPLATE
    return Template.parse(source) if lm.can.fill_masks else Template.parse(source).for_causal()


def _options(task: TaskSettings, given: LabelWords, lm: LMPlan, may_find_words: bool) -> VerbalizerOptions:
    if task.words == "auto" and may_find_words and not lm.can.score_any_word:
        raise UserError("task.words=auto needs a local model's whole vocabulary. Give the words, or use `names`.")
    automatic = may_find_words and task.words in (None, "auto") and lm.can.score_any_word
    ready = [] if automatic and task.words == "auto" else [given]
    try:
        for each in ready:
            check_distinct(each, lm.word_key)
    except UserError as error:
        if not automatic:
            raise
        log.info("The labels' names cannot serve as label words. %s", error)
        ready = []

    @cache
    def spell(words: tuple[str, ...]) -> Sequence[str]:
        """An answer that opens a reply has no space before it, and without one some words take several tokens."""
        if task.word_space and not lm.can.chat:
            return words
        return [word.strip() for word in words if lm.token_count(word.strip()) == 1]

    calibrate = (False, True) if task.calibrate == "auto" else (task.calibrate,)
    return VerbalizerOptions(given, ready, automatic, calibrate, spell, descriptions(task, list(given)))
