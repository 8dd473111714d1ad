"""From settings to a classification run. Everything that can be checked without weights is checked first."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from promptopt.data.examples import Splits
from promptopt.errors import UserError
from promptopt.models.cache import open_store
from promptopt.models.embedder import Embedder, find_embedder
from promptopt.models.interface import LMPlan, TaskLM
from promptopt.models.plans import plan_lm
from promptopt.pretrained import Pretrained, hub_revision, pick_device
from promptopt.prompts.template import Template
from promptopt.prompts.verbalizer import LabelWords
from promptopt.search.problem import Context, Problem, ProblemFactory
from promptopt.search.state import Setup
from promptopt.settings import Settings, TaskSettings
from promptopt.tasks.base import Need, Plan, Workload
from promptopt.tasks.classification.data import descriptions
from promptopt.tasks.classification.fitted.fitting import UNLABELLED_ROWS, Fitter
from promptopt.tasks.classification.fitted.problem import FittedProblem
from promptopt.tasks.classification.label_words import check_distinct, given_words
from promptopt.tasks.classification.problem import ClassificationProblem, LabelProblem
from promptopt.tasks.classification.rewards import RewardFunction, balanced_reward, own_reward
from promptopt.tasks.classification.setup import Classification
from promptopt.tasks.classification.verbalizers import VerbalizerOptions

log = logging.getLogger(__name__)

DEFAULT_TEMPLATE = "{text} {prompt} {mask} ."
DEFAULT_EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
# The least that these stages can work with, in queries a class.
QUERIES_TO_CHOOSE_WORDS, QUERIES_TO_CHOOSE_A_LAYOUT = 20, 200


@dataclass(frozen=True)
class ClassificationPlan(Plan):
    """The task LM, the template and the verbalizers of a classification run."""

    lm: LMPlan
    settings: Settings
    options: VerbalizerOptions
    reward: RewardFunction
    embedder: Pretrained | None

    @property
    def fits_head(self) -> bool:
        return self.settings.task.verbalizer == "fitted"

    @property
    def revisions(self) -> dict[str, str]:
        return super().revisions | ({"task.embedder": self.embedder.revision} if self.embedder else {})

    def needs(self, splits: Splits) -> list[Need]:
        classes, settings, needs = len(splits.labels), self.settings, []
        if self.fits_head:
            return []
        if not self.options.fixed:
            fix = "set task.words and task.calibrate=false"
            needs.append(Need("choosing label words and calibration", QUERIES_TO_CHOOSE_WORDS * classes, fix))
        if settings.search.layouts:
            needs.append(Need("choosing a layout", QUERIES_TO_CHOOSE_A_LAYOUT * classes, "set search.layouts=false"))
        return needs + Need.for_init(settings.prompt, LabelProblem.rows_to_report(splits, settings.data)["dev"])

    def workload(self, splits: Splits) -> Workload:
        settings, rows = self.settings, LabelProblem.rows_to_report(splits, self.settings.data)
        others = [
            self.fits_head or not self.options.fixed,
            settings.task.manual is not None,
            settings.prompt.init is not None,
        ]
        prompts, scored = 2 + sum(others), sum(map(len, rows.values()))
        if self.fits_head:
            return Workload((prompts + 1) * scored + (prompts - 1) * min(len(splits.unlabelled), UNLABELLED_ROWS))
        return Workload(prompts * scored + ClassificationProblem.runners_up * len(rows["dev"]))

    @contextmanager
    def load(self, journal: Path | None = None) -> Iterator[ProblemFactory]:
        with self.models(journal) as (lm, fitter):

            def problem(context: Context, setup: Setup | None) -> Problem:
                task = Classification(context, lm, self.lm.can, self.template, self.options, self.reward)
                if fitter is None:
                    if {row.label for row in context.splits.train} != set(context.splits.labels):
                        raise UserError("With this task LM, every label needs examples. Choose another task_lm.")
                    return ClassificationProblem(task, setup)
                return FittedProblem(task, fitter(context.splits, context.show_progress), setup)

            yield problem

    @contextmanager
    def models(self, journal: Path | None = None) -> Iterator[tuple[TaskLM, Callable[[Splits, bool], Fitter] | None]]:
        """The task LM and, if heads are to be fitted, what makes a `Fitter` for some rows."""
        with self.lm.load(self.max_length, journal) as lm, open_store(self.settings.cache) as store:
            if not (self.fits_head and lm.has_states()):
                if self.fits_head:
                    log.warning(
                        "This task LM shows neither a state nor log-probabilities for a head, so label words are used."
                    )
                yield lm, None
                return
            embedder = Embedder(self.embedder, pick_device(self.settings.device), store) if self.embedder else None
            yield lm, partial(Fitter, lm, embedder, self.options)


def plan_classification(
    settings: Settings,
    labels: Sequence[str],
    words: LabelWords | None = None,
    revisions: Mapping[str, str] | None = None,
) -> ClassificationPlan:
    """`words`, from a finished run, replaces those in the settings. `revisions` are those of a run that has begun."""
    task = settings.task
    reward = own_reward(task.reward) if task.reward else balanced_reward(settings.search.objective)
    if task.descriptions and task.verbalizer != "fitted":
        log.warning("task.descriptions have no effect on label words. They are for a head or an instruction.")
    typed = words or given_words(task, labels)
    lm = plan_lm(settings.task_lm, settings.device, settings.cache, settings.workers, only_scores=True)
    template = planned_template(task, lm)
    given = words or (_opening_a_reply(typed) if lm.can.chat else typed)
    options = _options(task, given, lm, may_find_words=words is None)
    longest = max((lm.token_count(word) for each in options.ready for own in each.values() for word in own), default=1)
    embedder = (
        planned_embedder(task.embedder, revisions or {}) if task.verbalizer == "fitted" and task.embedder else None
    )
    return ClassificationPlan(lm, template, lm.input_limit(longest), settings, options, reward, embedder)


def planned_template(task: TaskSettings, lm: LMPlan) -> Template:
    source = task.template or (task.masked_template if lm.can.fill_masks else None) or DEFAULT_TEMPLATE
    return Template.parse(source) if lm.can.fill_masks else Template.parse(source).for_causal()


def planned_embedder(name: str, revisions: Mapping[str, str]) -> Pretrained | None:
    """A run can do without the default embedder, as it must on a machine that cannot download it."""
    if name == "auto" and "task_lm" in revisions and "task.embedder" not in revisions:
        return None
    revision = hub_revision(revisions["task.embedder"]) if "task.embedder" in revisions else None
    try:
        return find_embedder(DEFAULT_EMBEDDER if name == "auto" else name, revision)
    except UserError as error:
        if name != "auto" or revision:
            raise
        log.warning("Going on without an embedder, which may cost accuracy. %s", error)
        return None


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
    return VerbalizerOptions(given, ready, automatic, calibrate, spell, descriptions(task, list(given)), task.metric)


def _opening_a_reply(words: LabelWords) -> LabelWords:
    """A chat model's reply starts without a space, and often with a capital."""
    bare = {label: [word.strip() for word in own] for label, own in words.items()}
    taken = {word for own in bare.values() for word in own}
    return {
        label: [*own, *dict.fromkeys(c for word in own if (c := word[0].upper() + word[1:]) not in taken)]
        for label, own in bare.items()
    }
