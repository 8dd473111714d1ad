"""The last choice of a run: how the winner's answer is read, and whether it beats the starting prompt."""

from promptopt.search.answers import Answer
from promptopt.search.evaluation import closing_rows, measure, probabilities
from promptopt.search.problem import Problem
from promptopt.search.scorer import Scorer


class Verdict:
    def __init__(self, problem: Problem, scorer: Scorer) -> None:
        self._scorer = scorer
        self._chooser = problem.chooser(scorer.budget)
        self._init = problem.settings.prompt.init
        # The rows whose scores are reported as dev, so that the promise holds for the figures that the user sees.
        self._dev = closing_rows(problem.splits, problem.settings.data)["dev"]
        # The most queries that `decide` takes.
        self.cost = self._chooser.cost if self._init is None else 2 * (self._chooser.cost + len(self._dev))

    def decide(self, winner: str) -> dict[str, Answer]:
        """The winner and the starting prompt, if there is one, with their answers. The better one is first."""
        answers = {prompt: self._answer(prompt) for prompt in dict.fromkeys([winner, self._init]) if prompt is not None}
        if len(answers) == 1:
            return answers
        task, found = self._scorer.task, []
        for prompt, answer in answers.items():
            self._scorer.budget.spend(self._scorer.cost([prompt], self._dev))
            found.append(measure(probabilities(task, prompt, answer, self._dev).argmax(1), task.truth(self._dev)))
        learned, start = found
        no_worse = learned.accuracy >= start.accuracy and learned.macro_f1 >= start.macro_f1
        return answers if no_worse else dict(reversed(answers.items()))

    def _answer(self, prompt: str) -> Answer:
        self._scorer.budget.spend(self._chooser.cost)
        return self._chooser.choose(prompt, also=[self._scorer.task.words])[0]
