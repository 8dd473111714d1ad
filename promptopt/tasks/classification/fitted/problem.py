"""The search for a prompt whose states a linear head can read. A prompt's reward is its leave-one-out score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from promptopt.data.examples import Example
from promptopt.data.splitting import text_key
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import Prompt, PromptSource
from promptopt.prompts.verbalizer import Verbalizer, listed_words
from promptopt.prompts.vocabulary import Vocabulary
from promptopt.prompts.wording import Wording
from promptopt.runs.export import HeadExport
from promptopt.runs.formatting import counted, percent
from promptopt.search.evaluator import Objective
from promptopt.search.problem import Baseline, StepRewards
from promptopt.search.proposal import interleaved
from promptopt.search.sampling import GroupedMinibatches
from promptopt.search.screening import SCREENING_SHARE
from promptopt.search.state import Setup
from promptopt.tasks.classification.fitted import ridge
from promptopt.tasks.classification.fitted.features import EMBEDDING, STATE, States
from promptopt.tasks.classification.fitted.fitting import Fitter, at_most
from promptopt.tasks.classification.fitted.phrases import PhraseSearch
from promptopt.tasks.classification.fitted.predictor import HeadClassifier
from promptopt.tasks.classification.fitted.zero_shot import surer_half
from promptopt.tasks.classification.precision import FEWEST_PROMPTS
from promptopt.tasks.classification.predictor import Majority, WordClassifier
from promptopt.tasks.classification.problem import LabelProblem, matches
from promptopt.tasks.classification.question import LabelScores
from promptopt.tasks.classification.rewards import class_weights, softmax, truth_of
from promptopt.tasks.classification.setup import Classification

PHRASE_ROWS, PHRASE_SHARE = 12, 0.08
# A lower precision is tried on this many rows.
PROBED_ON = 18
# Leave-one-out needs several rows of each class, and many to tell two prompts apart.
ROWS_A_CLASS, FEWEST_ROWS = 3, 64
# Before the steps, this share of the budget reads unlabelled rows, and as much reads labelled rows to guess them from.
GUESSING_SHARE = 1 / 16


@dataclass(frozen=True)
class HeldOutReward:
    """The `Reward` of a prompt's states: how much of the labels a head explains on rows that it was not fitted on.

    100 is perfect, and 0 is what a head earns by calling all the labels equally likely.
    """

    label_states: np.ndarray
    labels: Sequence[str]
    # Any other views of the rows, which do not depend on the prompt.
    others: Callable[[Sequence[Example]], Mapping[str, ridge.View]] = lambda rows: {}

    def __call__(self, states: np.ndarray, rows: Sequence[Example]) -> float:
        kept = list({text_key(row): index for index, row in enumerate(rows)}.values())
        states, rows = states[kept], [rows[index] for index in kept]
        truth = truth_of(rows, self.labels)
        errors = ridge.fit(
            {STATE: ridge.View(states.astype(np.float32), self.label_states), **self.others(rows)}, truth
        ).errors
        return float(100 * (1 - class_weights(truth) @ errors / (1 - 1 / len(self.labels))))


class FittedProblem(LabelProblem):
    """The steps judge the task LM's states alone. Selection, which has more rows, judges them beside the embedder's."""

    last_round_prompts = 3
    # Its words are fitted on train and dev.
    reported_only = ("plain",)

    def __init__(self, task: Classification, fitter: Fitter, setup: Setup | None) -> None:
        self.stand_ins = fitter.stand_ins(Prompt(task.context.settings.prompt.init or "", task.template))
        task.context.search_on(self.stand_ins)
        self.task, self.fitter = task, fitter
        reward = HeldOutReward(fitter.label_states, fitter.labels)
        if setup is None:
            rows = GroupedMinibatches(task.context.searched, PROBED_ON, task.context.settings.seed)[0]
            precision = task.choose_precision(States(task.lm), reward, FEWEST_PROMPTS, rows)
            setup = Setup(words=listed_words(task.options.given), precision=precision)
        super().__init__(
            task.context, setup, task.template, Objective(States(task.lm, setup.precision, np.float16), reward)
        )
        beside_embedder = replace(reward, others=partial(fitter.embedded, self.prompt("")))
        self.selection_objective = replace(self.objective, reward=beside_embedder)
        self.context.budget.work_after = fitter.work(len(fitter.labelled) + len(fitter.unlabelled))
        self.fewest_rows = max(ROWS_A_CLASS * len(fitter.labels), FEWEST_ROWS)
        self._draw_minibatches()

    def propose(self) -> Vocabulary:
        """The phrases enter successive halving, and the policy starts out able to write the best."""
        words = self.fitter.words
        vocabulary = self.task.propose(words, LabelScores(self.task.lm, words), calibrate=True)
        phrases = self._phrases() if self.task.can.fill_masks else []
        self.setup.seeded = [Wording(self.context.proposer.prompt).enforce(phrase) for phrase in phrases]
        return self.context.proposer.favouring(vocabulary, phrases[0]) if phrases and not self.init else vocabulary

    def prepare(self) -> None:
        """Label some unlabelled rows with the best prompt so far, so that the steps are rewarded on them too."""
        context, fitter = self.context, self.fitter
        count = int(GUESSING_SHARE * context.budget.nominal)
        unlabelled, rows = context.splits.unlabelled[:count], at_most(count, fitter.labelled)
        if (
            len(unlabelled) < 2
            or self.stand_ins
            or count < ROWS_A_CLASS * len(fitter.labels)
            or context.budget.fraction_paced() > SCREENING_SHARE
        ):
            return
        prompt = self.init or self.prompt(next(iter(self.setup.seeded), ""))
        (states,) = context.evaluator.replies(self.objective.question, [prompt], [*rows, *unlabelled])
        views = {
            STATE: ridge.View(states.astype(np.float32), fitter.label_states),
            **fitter.embedded(prompt, [*rows, *unlabelled]),
        }
        fit = ridge.fit(
            {name: view.take(range(len(rows))) for name, view in views.items()}, truth_of(rows, fitter.labels)
        )
        guesses = softmax(fit.head.scores({name: view.features[len(rows) :] for name, view in views.items()}))
        self.setup.guessed = {index: fitter.labels[guesses[index].argmax()] for index in surer_half(guesses)}
        self._draw_minibatches()

    def step_rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> StepRewards:
        rewards = np.array([self.objective.reward(each, rows) for each in replies])
        return StepRewards(rewards, rewards)

    def predictor(self, prompt: PromptSource) -> Predictor:
        """A head takes more queries, so until one is fitted a prompt is read with label words."""
        rows, states = self.context.evaluator.known(self.objective.question, prompt)
        labelled = [index for index, row in enumerate(rows) if row.label]
        return self.fitter.plain(prompt, states[labelled], [rows[index] for index in labelled])

    @property
    def choice_cost(self) -> int:
        """The fit is not charged to the budget, so that a small budget wastes no labels."""
        return 0

    def choose(self, winner: PromptSource) -> PromptSource:
        """Fit the winner's head. It stays the winner only if it matches the starting prompt on dev."""
        prompts = [each for each in dict.fromkeys([winner, self.init]) if each is not None]
        self.chosen = {prompt: self.fitter.classifier(prompt, with_plain=True) for prompt in prompts}
        if "dev" not in self.final_rows:
            return winner
        on_dev = [self.evaluate(each, "dev").metrics for each in self.chosen.values()]
        return prompts[0 if matches(on_dev[0], on_dev[-1]) else -1]

    def baselines(self, winner: Predictor) -> Mapping[str, Baseline | None]:
        fit, splits, manual = self.fitter.classifier, self.context.splits, self.context.settings.task.manual
        empty, ready, plain = self.prompt(""), self.task.options.ready, _fitted(winner).plain
        assert plain is not None
        return {
            "plain": lambda: plain,
            "empty": partial(WordClassifier.of, empty, self.task.lm, Verbalizer(ready[0]))
            if ready
            else partial(fit, empty),
            "empty_tuned": partial(fit, empty) if ready else None,
            "manual": None if manual is None else partial(fit, self.prompt(manual)),
            "init": super().baselines(winner)["init"],
            "majority": partial(Majority, empty, splits.labels, splits.train) if splits.train else None,
        }

    def finish(self, winner: Predictor) -> tuple[Predictor, list[str]]:
        """Once they have been scored, test rows that were drawn from the training file join the fit."""
        fitted, splits = _fitted(winner), self.context.splits
        notes = _describe(fitted.spec, self.fitter.embedder.source.name if self.fitter.embedder else None)
        if splits.dev and not splits.test:
            notes.append("The plain prompt's words were fitted on the dev rows too, so its score flatters it.")
        if not splits.test_was_drawn:
            return winner, notes
        again = self.fitter.classifier(winner.prompt, splits.test)
        notes.append(
            f"After scoring, the head was fitted again on {counted(again.spec.labelled_rows, 'labelled row')}, "
            "the test rows included. That is the head that was saved."
        )
        return replace(again, spec=again.spec.model_copy(update={"includes_test": True}), plain=fitted.plain), notes

    def _draw_minibatches(self) -> None:
        context, unlabelled = self.context, self.context.splits.unlabelled
        guessed = [replace(unlabelled[index], label=label) for index, label in self.setup.guessed.items()]
        settings = context.settings
        self.minibatches = GroupedMinibatches(
            [*self.fitter.labelled, *self.stand_ins, *guessed], settings.search.examples, settings.seed
        )

    def _phrases(self) -> list[str]:
        """The best phrase of each length first, from the longest to two words."""
        context, budget = self.context, self.context.budget
        words = self.task.prompt_words()
        search = PhraseSearch(
            context.evaluator, self.task.lm, self.template, self.fitter.words, words, context.train[:PHRASE_ROWS]
        )
        found, end = [], budget.queries + PHRASE_SHARE * budget.nominal
        for length in range(min(context.proposer.prompt.length, 4), 1, -1):
            if budget.queries + search.cost(length) <= end and budget.fraction_paced() < SCREENING_SHARE:
                found.append(search.phrases(length))
        return interleaved(*found)


def _fitted(predictor: Predictor) -> HeadClassifier:
    assert isinstance(predictor, HeadClassifier)
    return predictor


def _describe(head: HeadExport, embedder: str | None) -> list[str]:
    if not head.labelled_rows:
        return [
            f"The head was made from the labels' names and {counted(head.unlabelled_rows, 'unlabelled row')}. "
            "Its probabilities are not calibrated. `promptopt suggest` picks the rows to label first."
        ]
    guessed = f", and on {head.unlabelled_rows:,} that it labelled itself" * bool(head.unlabelled_rows)
    notes = [f"The head was fitted on {counted(head.labelled_rows, 'labelled row')}{guessed}."]
    notes[0] += " Dev helped to choose the prompt, and is scored by leave-one-out."
    if embedder:
        state, embedding, both = (percent(head.held_out_accuracy[name]) for name in (STATE, EMBEDDING, "both"))
        notes.append(
            f"The embedder {embedder} {'joined the head' if head.embedder else 'did not help, and was left out'}. "
            f"Leave-one-out accuracy: task LM {state}, embedder {embedding}, both {both}."
        )
    return notes
