"""The last choice of a run: how the winner's answer is read, and whether it beats the starting prompt."""

from collections.abc import Sequence

from promptopt.data.examples import Example
from promptopt.search.classification.answers import Answer, AnswerChooser
from promptopt.search.classification.evaluation import measure, probabilities
from promptopt.search.scorer import Scorer
from promptopt.tasks.classification import Classification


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
        task, found = self._scorer.task, []
        for prompt, answer in answers.items() if len(answers) > 1 else ():
            self._scorer.budget.spend(self._scorer.cost([prompt], self._dev))
            found.append(measure(probabilities(task, prompt, answer, self._dev).argmax(1), task.truth(self._dev)))
        self.answers = answers
        worse = found and any(score < found[1].scores[name] for name, score in found[0].scores.items())
        return list(answers)[-1] if worse else winner

    def _answer(self, prompt: str) -> Answer:
        self._scorer.budget.spend(self._chooser.cost)
        return self._chooser.choose(prompt, also=[self._scorer.task.words])[0]
