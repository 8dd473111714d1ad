"""Classification by label words: the search seeks a prompt under which their scores tell the labels apart."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from promptopt.config.recipes import has_head
from promptopt.data.examples import Example, Splits
from promptopt.errors import UserError
from promptopt.heads.pseudo_labels import priors_in_use, stated_priors
from promptopt.heads.readers import JUDGED_LABELS
from promptopt.heads.windows import Excerpt, excerpts
from promptopt.models.model import Precision
from promptopt.predictor import Evaluation, Predictor
from promptopt.prompts.prompt import LabelWords, Prompt, PromptSource, Template, Verbalizer, paired
from promptopt.prompts.words import Vocabulary, is_plain_word
from promptopt.runs.records import Metrics
from promptopt.search.evaluator import Objective
from promptopt.search.sampling import automatic_size, capped
from promptopt.search.state import Choices
from promptopt.settings import BudgetSettings, Settings
from promptopt.tasks import word_setup
from promptopt.tasks.classifiers import WordClassifier, best_labels, measure
from promptopt.tasks.distillation import distilled_verbalizer, soft_targets
from promptopt.tasks.labels import LabelTask
from promptopt.tasks.rewards import LabelReward, balanced_reward, own_reward, truth_of
from promptopt.tasks.task import Baselines, Workload
from promptopt.tasks.verbalizers import (
    LabelScores,
    calibrated,
    check_distinct,
    given_words,
    label_scores,
    opening_a_reply,
)

log = logging.getLogger(__name__)

DEFAULT_TEMPLATE = "{text} {prompt} {mask} ."
ENTAILMENT_TEMPLATE = "{text} {prompt} {mask}."
# Beside its cheap steps, `budget.queries=auto` pays for this many. Models without cheap steps get a fixed number.
SET_UP_QUERIES = 600
EXACT_QUERIES = 4000
ENTAILMENT_PASSES = 3000
# These choices need at least this many queries a class.
QUERIES_TO_CHOOSE_WORDS = 20
QUERIES_TO_CHOOSE_A_LAYOUT = 200
# Words and offsets are fitted on at most this many rows. Beside cheap steps, exact queries are dear.
CHOSEN_ON = 512
CHOSEN_ON_BESIDE_ESTIMATES = 128
# Estimated scores are not kept, so a prompt that has had no others is calibrated on this many rows.
CALIBRATED_ON = 32
# A bias towards a class is easier to mend than a poor separation, so a lenient start overlooks this much of it.
FORGIVEN_BIAS = 0.7
# Beside the reported split, the final evaluation takes at most this many rows of the others.
OTHER_ROWS = 500
# Under `budget.minutes`, the choices before the search may take this share of the time left.
SET_UP_SHARE = 0.4


class WordTask(LabelTask):
    """The winner, the starting prompt and the baselines each get the verbalizer that suits them."""

    runners_up = 4
    advice = "Try other task.words, a larger task_lm or more data."
    cheap_steps = 160

    def __init__(
        self,
        settings: Settings,
        splits: Splits,
        pins: Mapping[str, str],
        show_progress: bool,
        words: LabelWords | None = None,
    ) -> None:
        """`words`, from a finished run, replaces those in the settings."""
        task = settings.task
        self._reward = own_reward(task.reward) if task.reward else balanced_reward(settings.search.objective)
        if task.descriptions and not has_head(settings):
            log.warning("task.descriptions have no effect on label words. They are for a head or an instruction.")
        stated_priors(task, splits.labels)  # A wrong list is refused here, before any weights load.
        typed = words or given_words(task, splits.labels)
        super().__init__(settings, splits, pins, show_progress)
        can = self.lm.can
        masked = task.masked_template if can.fill_masks else None
        template = Template.parse(task.template or (ENTAILMENT_TEMPLATE if can.entails else masked or DEFAULT_TEMPLATE))
        # The baselines keep the user's template, even where the search chooses another.
        self.given_template = self.template = template if can.fill_masks or can.entails else template.for_causal()
        self.given = opening_a_reply(typed) if can.chat and not words else typed
        if task.words == "auto" and not (words or can.score_any_word):
            raise UserError("task.words=auto needs a local model's whole vocabulary. Give the words, or use `names`.")
        self.finds_words = not words and task.words in (None, "auto") and can.score_any_word
        # This holds the given words, unless they are not wanted or cannot serve.
        self.ready = [] if self.finds_words and task.words == "auto" else self._usable(self.given)
        self.calibrations = (False, True) if task.calibrate == "auto" else (task.calibrate,)
        self.is_fixed = not (self.finds_words or any(self.calibrations))
        self.estimates = settings.search.estimate and can.fill_masks
        # A run makes up to three choices of words, which together take at most a seventh of a usual budget.
        affordable = self.budget.queries_for("label words" if self.searches else "label words without steps")
        most = CHOSEN_ON_BESIDE_ESTIMATES if settings.search.estimate else CHOSEN_ON
        self._chosen_on = max(len(splits.labels), min(affordable, most))
        lengths = (self.lm.token_count(word) for each in self.ready for own in each.values() for word in own)
        self.lm.leave_room(max(lengths, default=1))

    def sized_budget(self) -> BudgetSettings:
        budget = self.settings.budget
        search = self.settings.search
        classes = len(self.splits.labels)
        if budget.queries != "auto" or not search.estimate:
            return budget
        if self.lm.can.entails:
            steps = 0 if classes > JUDGED_LABELS and budget.steps is None else budget.steps
            return budget.model_copy(update={"queries": ENTAILMENT_PASSES // classes, "steps": steps})
        rows = search.examples if isinstance(search.examples, int) else automatic_size(classes, small=True)
        queries = int(round((self.cheap_steps * search.prompts * rows + SET_UP_QUERIES) / (1 - search.race), -2))
        return budget.model_copy(update={"queries": queries if self.lm.can.fill_masks else EXACT_QUERIES})

    def needs(self) -> list[tuple[str, int, str]]:
        classes = len(self.splits.labels)
        needs = []
        if not self.is_fixed:
            fix = "set task.words and task.calibrate=false"
            needs.append(("choosing label words and calibration", QUERIES_TO_CHOOSE_WORDS * classes, fix))
        if self.settings.search.layouts:
            needs.append(("choosing a layout", QUERIES_TO_CHOOSE_A_LAYOUT * classes, "set search.layouts=false"))
        return needs + super().needs()

    def workload(self) -> Workload:
        prompts = 2 + (not self.is_fixed) + (self.settings.task.manual is not None) + (self.init is not None)
        rows = self.reported_rows
        return Workload(prompts * sum(map(len, rows.values())) + self.runners_up * len(rows.get("dev", ())))

    # The search.

    def set_up(self, choices: Choices | None) -> None:
        if {row.label for row in self.splits.train} != set(self.splits.labels):
            raise UserError("With label words, every label needs examples. Add some, or set task.verbalizer=fitted.")
        if self.pool:
            self.search_on_all_rows()
        if choices is None:
            if self.settings.search.layouts:
                with self.deadline.attempt("the choice of a layout", SET_UP_SHARE):
                    self.choices.template = word_setup.best_layout(self).text()
            layout = self.choices.template
            self.template = Template.parse(layout) if layout else self.given_template
            choices = self._first_words().model_copy(update={"template": layout})
            word_setup.choose_precisions(self, choices)
        self.adopt(choices)

    def _first_words(self) -> Choices:
        """Under a time limit, this also settles how many rows the later choices of words take."""

        def chosen_on(count: int) -> tuple[int, Choices]:
            self._chosen_on = count
            return count, word_setup.first_words(self)

        fewest = 2 * len(self.splits.labels)
        total = min(self._chosen_on, max(len(self.train), 2 * len(self.dev)))
        what = "rows that choose label words"
        self._chosen_on, choices = self.deadline.as_many_as_fit(what, total, chosen_on, SET_UP_SHARE, fewest)
        return choices

    def search_on_all_rows(self, excerpt: Excerpt = None) -> None:
        """The pseudo-labelled rows join the labelled ones. So does dev, where test gives the reported score."""
        splits = self.splits
        rows = [*splits.train, *(splits.dev if splits.test else ()), *self.pseudo_labelled()]
        self.search_on(excerpts(rows, excerpt), excerpts(splits.dev, excerpt))

    def adopt(self, choices: Choices) -> None:
        self.choices = choices
        self.template = Template.parse(choices.template) if choices.template else self.template
        self.objective = self.exact_objective = self.objective_of(choices, choices.precision)
        if self.estimates:
            self.objective = self.objective_of(choices, choices.estimate_precision or choices.precision, estimate=True)

    def objective_of(self, choices: Choices, precision: Precision = "fp32", estimate: bool = False) -> Objective:
        question = LabelScores(self.lm, choices.words, precision, estimate)
        return Objective(question, LabelReward(self._reward, self.splits.labels, float(choices.calibrate)), estimate)

    def propose(self) -> Vocabulary:
        return word_setup.proposed_vocabulary(self)

    def rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> tuple[np.ndarray, np.ndarray]:
        rewards, _ = super().rewards(replies, rows, progress)
        # The user's own reward is on a scale of its own, so nothing is mixed into it.
        if self.settings.task.reward or not self.settings.search.lenient_start:
            return rewards, rewards
        forgiven = 1.0 if self.choices.calibrate else FORGIVEN_BIAS
        lenient = LabelReward(balanced_reward("likelihood"), self.splits.labels, forgiven)
        return rewards, progress * rewards + (1 - progress) * np.array([lenient(each, rows) for each in replies])

    def validation_score(self, replies: np.ndarray, rows: Sequence[Example]) -> float:
        words = self.choices.words
        verbalizer = calibrated(words, replies, rows) if self.choices.calibrate else Verbalizer(words)
        return self._measure(verbalizer, replies, rows).scores["accuracy"]

    # Verbalizers.

    @property
    def priors(self) -> dict[str, float] | None:
        return priors_in_use(self.pool, self.settings.task, self.splits.labels)

    @cached_property
    def word_candidates(self) -> list[str]:
        """An answer that opens a reply has no space before it, and without one some words take several tokens."""
        words = list(filter(is_plain_word, self.lm.whole_words()))
        if self.settings.task.word_space and not self.lm.can.chat:
            return words
        return [word.strip() for word in words if self.lm.token_count(word.strip()) == 1]

    def best_verbalizer(
        self, prompt: PromptSource, also: Sequence[LabelWords] = (), size: int | None = None
    ) -> tuple[Verbalizer, float]:
        """Fit words and offsets on train, and return the verbalizer with the best macro-F1 on dev, and that score."""
        options = [*self.ready, *also]
        if self.is_fixed:
            return Verbalizer(options[0]), 0.0
        train, dev = self._choosing_rows(size)
        labels = self.splits.labels
        if self.finds_words:
            inputs = [each.render(row) for each, row in paired(prompt, train)]
            log_probs = self.evaluator.ask_once(partial(self.lm.fill, words=self.word_candidates), inputs)
            targets = soft_targets(train, labels)
            options.append(distilled_verbalizer(log_probs[:, 0], targets, labels, self.word_candidates).words)
        found = self.evaluator.ask_once(partial(label_scores, self.lm, options), paired(prompt, [*train, *dev]))
        tried = []
        for words, scores in zip(options, found, strict=True):
            on_train, on_dev = np.split(scores, [len(train)])
            for calibrate in self.calibrations:
                verbalizer = calibrated(words, on_train, train) if calibrate else Verbalizer(words)
                tried.append((self._measure(verbalizer, on_dev, dev).scores["macro_f1"], verbalizer, on_train))
        score, best, on_train = max(tried, key=lambda each: each[0])
        # The class priors come after the comparison, since dev need not have them.
        return calibrated(best.words, on_train, train, self.priors) if best.offsets else best, score

    def known_verbalizer(self, prompt: PromptSource) -> Verbalizer | None:
        """Return the search's words, with offsets from the training rows that the prompt has met, if it met any."""
        if not self.choices.calibrate:
            return Verbalizer(self.choices.words)
        rows, scores = self.evaluator.known(self.exact_objective.question, prompt)
        searched = set(map(id, self.searched))
        kept = [index for index, row in enumerate(rows) if id(row) in searched]
        return calibrated(self.choices.words, scores[kept], [rows[i] for i in kept], self.priors) if kept else None

    def classifier(self, prompt: PromptSource, verbalizer: Verbalizer) -> WordClassifier:
        return WordClassifier.of(prompt, self.lm, verbalizer)

    def calibrated_on(self, rows: Sequence[Example], prompt: PromptSource, words: LabelWords) -> WordClassifier:
        scores = self.classifier(prompt, Verbalizer(words)).scores(rows)
        return self.classifier(prompt, calibrated(words, scores, rows, self.priors))

    # The result.

    def predictor(self, prompt: PromptSource) -> Predictor:
        verbalizer = self.known_verbalizer(prompt)
        if verbalizer is None and (self.estimates or self.settings.budget.minutes):
            return self.calibrated_on(self.train[:CALIBRATED_ON], prompt, self.choices.words)
        return self.classifier(prompt, verbalizer or Verbalizer(self.choices.words))

    @property
    def choice_cost(self) -> int:
        train, dev = self._choosing_rows()
        cost = 0 if self.is_fixed else (1 + self.finds_words) * len(train) + len(dev)
        return cost if self.init is None else 2 * cost + super().choice_cost

    def tuned(self, prompt: PromptSource) -> Predictor:
        """The choice of a verbalizer sees only a part of dev, so the starting prompt's must match what the user had."""
        with self.deadline.attempt("the last choice of label words", SET_UP_SHARE if self.init else 1.0):
            best = self._with_best_verbalizer(prompt, [self.choices.words])
            if prompt != self.init or not self.ready or all(self.calibrations) or self.is_fixed:
                return best
            plain = self.classifier(prompt, Verbalizer(self.given))
            return best if self.wins(self.evaluate(best, "dev"), self.evaluate(plain, "dev")) else plain
        return self.predictor(prompt)

    def wins(self, ours: Evaluation, theirs: Evaluation) -> bool:
        return all(ours.metrics.scores[name] >= score for name, score in theirs.metrics.scores.items())

    @cached_property
    def reported_rows(self) -> dict[str, Sequence[Example]]:
        data = self.settings.data
        other = min(OTHER_ROWS, data.max_test or OTHER_ROWS)
        rows = {
            "train": capped(self.splits.train, other, data.seed),
            "dev": capped(self.splits.dev, other if self.splits.test else data.max_test, data.seed),
            "test": self.splits.test,
        }
        return {split: each for split, each in rows.items() if each}

    def splits_of(self, baseline: str) -> list[str]:
        return list(self.reported_rows)

    def baselines(self, winner: Predictor) -> Baselines:
        """`empty` is what the user had without promptopt. The others have their verbalizer chosen as the winner did."""
        empty = Prompt("", self.given_template)
        manual = self.settings.task.manual
        tunes_empty = self.settings.search.layouts or (self.ready and not self.is_fixed)
        tuned = self._with_best_verbalizer
        return super().baselines(winner) | {
            "empty": lambda: self.classifier(empty, Verbalizer(self.given)) if self.ready else tuned(empty),
            "empty_tuned": partial(tuned, self.prompt("")) if tunes_empty else None,
            "manual": None if manual is None else partial(tuned, Prompt(manual, self.given_template)),
        }

    def _usable(self, words: LabelWords) -> list[LabelWords]:
        try:
            check_distinct(words, self.lm.word_key)
        except UserError as error:
            if not self.finds_words:
                raise
            log.info("The labels' names cannot serve as label words. %s", error)
            return []
        return [words]

    def _choosing_rows(self, size: int | None = None) -> tuple[list[Example], list[Example]]:
        return self.train[: size or self._chosen_on], self.dev[: size or (self._chosen_on + 1) // 2]

    def _with_best_verbalizer(self, prompt: PromptSource, also: Sequence[LabelWords] = ()) -> Predictor:
        return self.classifier(prompt, self.best_verbalizer(prompt, also)[0])

    def _measure(self, verbalizer: Verbalizer, scores: np.ndarray, rows: Sequence[Example]) -> Metrics:
        return measure(best_labels(verbalizer.adjust(scores)), truth_of(rows, self.splits.labels))
