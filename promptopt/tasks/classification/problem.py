"""Classification, as the search sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.predictor import Evaluation, Predictor
from promptopt.prompts.prompt import Prompt, PromptSource, paired
from promptopt.prompts.template import Template
from promptopt.prompts.verbalizer import Verbalizer
from promptopt.prompts.vocabulary import Vocabulary
from promptopt.runs.records import Metrics
from promptopt.search.evaluator import Objective, grid
from promptopt.search.problem import Baseline, Problem, StepRewards
from promptopt.search.sampling import capped
from promptopt.search.state import Setup
from promptopt.settings import DataSettings
from promptopt.tasks.classification.predictor import Majority, WordClassifier, measure
from promptopt.tasks.classification.question import LabelScores, label_scores
from promptopt.tasks.classification.rewards import LabelReward, balanced_reward, truth_of
from promptopt.tasks.classification.setup import Classification
from promptopt.tasks.classification.verbalizers import calibrated

# A bias towards a class is easier to mend than a poor separation, so a lenient start overlooks this share of it.
FORGIVEN_BIAS = 0.7
# Beside the reported split, the final evaluation takes at most this many rows of the others.
OTHER_ROWS = 500


class LabelProblem(Problem):
    """What classification reports, whatever its verbalizer."""

    baselines_on_every_split = True
    advice = "Try other task.words, a larger task_lm or more data."

    @staticmethod
    def rows_to_report(splits: Splits, data: DataSettings) -> dict[str, Sequence[Example]]:
        other = min(OTHER_ROWS, data.max_test or OTHER_ROWS)
        rows = {
            "train": capped(splits.train, other, data.seed),
            "dev": capped(splits.dev, other if splits.test else data.max_test, data.seed),
            "test": list(splits.test),
        }
        return {split: each for split, each in rows.items() if each}

    def doubts(self, evaluation: Evaluation) -> list[str]:
        said = {dict(record)["prediction"] for record in evaluation.records}
        if len(said) > 1 or len({row.label for row in self.final_rows[evaluation.split]}) < 2:
            return []
        return [f"The learned prompt predicts {said.pop()!r} for every {evaluation.split} row. {self.advice}"]


class ClassificationProblem(LabelProblem):
    """The search for a prompt under which the label words tell the labels apart."""

    runners_up = 4

    def __init__(self, task: Classification, setup: Setup | None) -> None:
        setup = setup or task.set_up()
        # The baselines keep the user's template, even where the search has chosen another.
        self.given_template = task.template
        self.task = replace(task, template=Template.parse(setup.template)) if setup.template else task
        self.reward = task.reward(setup.calibrate)
        objective = Objective(LabelScores(task.lm, setup.words, setup.precision), self.reward)
        super().__init__(task.context, setup, self.task.template, objective)

    def propose(self) -> Vocabulary:
        return self.task.propose(self.setup.words, self.objective.question, self.setup.calibrate)

    def step_rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> StepRewards:
        settings, rewards = self.context.settings, np.array([self.reward(each, rows) for each in replies])
        # The user's own reward is on a scale of its own, so nothing is mixed into it.
        if settings.task.reward or not settings.search.lenient_start:
            return StepRewards(rewards, rewards)
        lenient = LabelReward(balanced_reward("likelihood"), self.reward.labels, self.reward.unbiased or FORGIVEN_BIAS)
        early = np.array([lenient(each, rows) for each in replies])
        return StepRewards(rewards, progress * rewards + (1 - progress) * early)

    def validation_score(self, replies: np.ndarray, rows: Sequence[Example]) -> float:
        return measure(self.reward.calibrated(replies, rows), truth_of(rows, self.reward.labels)).scores["accuracy"]

    def predictor(self, prompt: PromptSource) -> Predictor:
        """With the words of the search, and offsets from the training rows that the prompt has been scored on."""
        rows, scores = self.context.evaluator.known(self.objective.question, prompt)
        train = set(map(id, self.context.splits.train))
        kept = [index for index, row in enumerate(rows) if id(row) in train]
        if self.setup.calibrate and kept:
            return self._with(prompt, calibrated(self.setup.words, scores[kept], [rows[index] for index in kept]))
        return self._with(prompt, Verbalizer(self.setup.words))

    @property
    def choice_cost(self) -> int:
        cost = self.task.chooser().cost
        return cost if self.init is None else 2 * (cost + len(self.final_rows["dev"]))

    def choose(self, winner: PromptSource) -> PromptSource:
        """Choose the winner's verbalizer. It stays the winner only if it matches the starting prompt on dev."""
        prompts = [each for each in dict.fromkeys([winner, self.init]) if each is not None]
        verbalizers = {each: self.task.chooser().choose(each, [self.setup.words])[0] for each in prompts}
        if self.init is not None:
            # The chooser sees only a part of dev, so its choice too must match what the user had.
            options = [*self.task.options.plain, verbalizers[self.init]]
            on_dev = self._on_dev(self.init, options)
            kept = -1 if matches(on_dev[-1], on_dev[0]) else 0
            verbalizers[self.init] = options[kept]
            if winner != self.init and not matches(self._on_dev(winner, [verbalizers[winner]])[0], on_dev[kept]):
                winner = self.init
        self.chosen = {prompt: self._with(prompt, verbalizer) for prompt, verbalizer in verbalizers.items()}
        return winner

    def baselines(self, winner: Predictor) -> Mapping[str, Baseline | None]:
        """`empty` is what the user had without promptopt. The others have their verbalizer chosen as the winner did."""
        settings, options, splits = self.context.settings, self.task.options, self.context.splits
        empty, manual = Prompt("", self.given_template), settings.task.manual
        tunes_empty = settings.search.layouts or (options.ready and not options.fixed)
        return {
            "empty": lambda: self._with(empty, Verbalizer(options.ready[0])) if options.ready else self._tuned(empty),
            "empty_tuned": partial(self._tuned, self.prompt("")) if tunes_empty else None,
            "manual": None if manual is None else partial(self._tuned, Prompt(manual, self.given_template)),
            "init": super().baselines(winner)["init"],
            "majority": partial(Majority, empty, splits.labels, splits.train),
        }

    def _with(self, prompt: PromptSource, verbalizer: Verbalizer) -> Predictor:
        return WordClassifier.of(prompt, self.task.lm, verbalizer)

    def _tuned(self, prompt: Prompt) -> Predictor:
        return self._with(prompt, self.task.chooser().choose(prompt)[0])

    def _on_dev(self, prompt: PromptSource, verbalizers: Sequence[Verbalizer]) -> list[Metrics]:
        """On the rows that are reported as dev. Those that the search has asked about are not charged again."""
        evaluator, rows = self.context.evaluator, self.final_rows["dev"]
        paid = len(rows) - evaluator.cost(self.objective.question, grid([prompt], rows))
        question = partial(label_scores, self.task.lm, [each.words for each in verbalizers])
        found, truth = evaluator.ask_once(question, paired(prompt, rows), paid), truth_of(rows, self.reward.labels)
        return [measure(each.adjust(scores), truth) for each, scores in zip(verbalizers, found, strict=True)]


def matches(ours: Metrics, theirs: Metrics) -> bool:
    return all(ours.scores[name] >= score for name, score in theirs.scores.items())
