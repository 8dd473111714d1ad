"""The last choice of a run: how the winner's answer is read, and whether it beats the starting prompt."""

from collections.abc import Sequence

from promptopt.data.examples import Example
from promptopt.runs.records import Metrics
from promptopt.search.evaluator import Scorer
from promptopt.tasks.classification.answers import Answer, AnswerChooser
from promptopt.tasks.classification.evaluation import measure
from promptopt.tasks.classification.question import Classification


class AnswerVerdict:
    def __init__(
        self, scorer: Scorer[Classification], chooser: AnswerChooser, init: str | None, dev: Sequence[Example]
    ) -> None:
        """`dev` holds the rows that are reported as dev, so that the promise holds for the figures that users see."""
        self._scorer, self._chooser, self._init, self._dev = scorer, chooser, init, dev
        self.cost = chooser.cost if init is None else 2 * (chooser.cost + len(dev))
        # Once decided: the winner's and the starting prompt's.
        self.answers: dict[str, Answer] = {}

    def decide(self, winner: str) -> str:
        answers = {prompt: self._answer(prompt) for prompt in dict.fromkeys([winner, self._init]) if prompt is not None}
        if self._init is not None:
            # The chooser sees only a part of dev, so its choice too must match what the user had.
            readings = [*self._chooser.options.plain, answers[self._init]]
            on_dev = self._on_dev(self._init, readings)
            kept = -1 if _matches(on_dev[-1], on_dev[0]) else 0
            answers[self._init] = readings[kept]
            if winner != self._init and not _matches(self._on_dev(winner, [answers[winner]])[0], on_dev[kept]):
                winner = self._init
        self.answers = answers
        return winner

    def _answer(self, prompt: str) -> Answer:
        self._scorer.budget.spend(self._chooser.cost)
        return self._chooser.choose(prompt, also=[self._scorer.task.words])[0]

    def _on_dev(self, prompt: str, answers: Sequence[Answer]) -> list[Metrics]:
        task = self._chooser.task
        self._scorer.budget.spend(self._scorer.cost([prompt], self._dev))
        found = task.score_with([(prompt, example) for example in self._dev], [answer.words for answer in answers])
        return [
            measure(answer.adjust(scores).argmax(1), task.truth(self._dev))
            for answer, scores in zip(answers, found, strict=True)
        ]


def _matches(ours: Metrics, theirs: Metrics) -> bool:
    return all(ours.scores[name] >= score for name, score in theirs.scores.items())
