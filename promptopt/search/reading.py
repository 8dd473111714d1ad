"""A reading: how a prompt becomes a predictor, by fitting whatever turns the task LM's answers into predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from promptopt.predictor import Evaluation, Predictor
from promptopt.prompts.prompt import Prompt, PromptSource, Template
from promptopt.runs.intervals import leads
from promptopt.search.context import Context
from promptopt.search.reporting import Reporting

# A baseline is built only when it is scored, since building it may take queries.
Baseline = Callable[[], Predictor]


class Finished(NamedTuple):
    """The predictor to save, and notes on how it was made."""

    predictor: Predictor
    notes: list[str]


class Reading(ABC):
    """It reads the search's winner, and the baselines in the same way."""

    def __init__(self, context: Context, template: Template, init: Prompt | None, report: Reporting) -> None:
        self.context, self.template, self.init, self.report = context, template, init, report
        # The predictors that `choose` has settled on.
        self.chosen: dict[PromptSource, Predictor] = {}

    @property
    def start(self) -> Prompt:
        """The result of a run without steps."""
        return self.init or Prompt("", self.template)

    @abstractmethod
    def predictor(self, prompt: PromptSource) -> Predictor:
        """The predictor of a prompt, from what is known already where that is enough."""

    def runner_up(self, prompt: PromptSource) -> Predictor | None:
        """The same for a finalist that did not win. None where that would take queries."""
        return self.predictor(prompt)

    @property
    def choice_cost(self) -> int:
        """The most queries that `choose` takes."""
        return 0 if self.init is None else 2 * len(self.report.rows["dev"])

    def choose(self, winner: PromptSource) -> PromptSource:
        """The search's winner, or the starting prompt if that has the better headline score on dev."""
        self.chosen = {prompt: self.predictor(prompt) for prompt in (winner, self.init) if prompt is not None}
        if self.init is None or self.init == winner:
            return winner
        return winner if self.wins(*map(self._on_dev, self.chosen.values())) else self.init

    def wins(self, ours: Evaluation, theirs: Evaluation) -> bool:
        """The user's own instruction wins a tie, and a lead within one standard error is a tie."""
        if not self.context.settings.prompt.is_instruction:
            return ours.metrics.scores[ours.metrics.headline] >= theirs.metrics.scores[theirs.metrics.headline]
        assert ours.row_scores is not None and theirs.row_scores is not None
        return leads(ours.row_scores - theirs.row_scores, 1.0)

    def baselines(self, winner: Predictor) -> Mapping[str, Baseline | None]:
        """By their keys in result.json. None stands for a baseline that this run does not have."""
        manual, init = self.context.settings.task.manual, self.init
        return {
            "empty": partial(self.predictor, Prompt("", self.template)),
            "manual": None if manual is None else partial(self.predictor, Prompt(manual, self.template)),
            "init": None if init is None else lambda: self.chosen[init],
        }

    def finish(self, winner: Predictor) -> Finished:
        """It is called after the final evaluation."""
        return Finished(winner, [])

    def _on_dev(self, predictor: Predictor) -> Evaluation:
        return self.context.evaluator.ask_once(
            lambda _: self.report.evaluate(predictor, "dev"), self.report.rows["dev"]
        )
