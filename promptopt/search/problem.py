"""What a kind of task tells the search. The search itself knows no kind of task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.models.endpoint.drafter import Drafter
from promptopt.models.interface import Usage
from promptopt.predictor import Advance, Evaluation, Predictor, ignore
from promptopt.prompts.instructions import Parts, demonstration
from promptopt.prompts.prompt import Prompt, PromptSource
from promptopt.prompts.template import Template
from promptopt.prompts.vocabulary import Vocabulary
from promptopt.search.budget import Budget
from promptopt.search.demonstrations import set_aside
from promptopt.search.evaluator import Evaluator, Objective
from promptopt.search.proposal import Proposer
from promptopt.search.sampling import Minibatches, balanced, capped
from promptopt.search.screening import Screening
from promptopt.search.state import Setup
from promptopt.settings import DataSettings, Settings

SCREENED_WORDS, SCREENED_ON = 48, 8
# Where there is a test split, the final evaluation takes at most this many dev rows.
DEV_ROWS = 50
# A baseline is built only when it is scored, since building it may take queries.
Baseline = Callable[[], Predictor]


class Context:
    """What every problem is given: the run's settings and rows, the evaluator and the proposer of words."""

    def __init__(
        self,
        settings: Settings,
        splits: Splits,
        proposer: Proposer,
        usage: Usage | None = None,
        show_progress: bool = False,
        drafter: Drafter | None = None,
    ) -> None:
        self.demonstrations, splits = set_aside(splits, settings.prompt.shots, settings.seed)
        self.drafter = drafter
        self.settings, self.splits, self.proposer, self.show_progress = settings, splits, proposer, show_progress
        self.budget = Budget(settings.budget, len(splits.labels), usage)
        self.evaluator = Evaluator(self.budget, [*splits.train, *splits.dev, *splits.unlabelled])
        self.search_on([])

    def search_on(self, guessed: Sequence[Example]) -> None:
        """Draw the search's rows from train and from rows with guessed labels, which are never reported."""
        self.searched, seed = [*self.splits.train, *guessed], self.settings.seed
        self.minibatches = Minibatches(self.searched, self.settings.search.examples, seed)
        # The classes take turns in these two, so any number of their first rows is balanced.
        self.train, self.dev = balanced(self.searched, seed), balanced(self.splits.dev, seed)

    def width(self, automatic: int = SCREENED_WORDS) -> int:
        """The words that a proposal keeps for each position."""
        return automatic if self.settings.search.words == "auto" else self.settings.search.words


class StepRewards(NamedTuple):
    """A step's rewards, both in a shape that `Learner.update` takes."""

    raw: np.ndarray
    # What the learner is given, which may be more lenient early in a run.
    shaped: np.ndarray


class Problem(ABC):
    """One run's task, as the search sees it. A subclass must give an objective and `predictor`.

    The other methods have defaults that suit a question whose replies are scores for each row.
    """

    # The fewest rows that successive halving may judge a prompt on.
    fewest_rows = 0
    # The last round of successive halving has so few rows that its queries would pay for this many prompts.
    last_round_prompts = 12
    # How many of the runners-up the final evaluation scores on dev.
    runners_up = 0
    # Whether the final evaluation scores the baselines on all of its splits, or only on the reported one.
    baselines_on_every_split = False
    # Those that it scores only on the reported split, even so.
    reported_only: tuple[str, ...] = ()
    # What to try if the learned prompt does no better than a baseline.
    advice = "Try a larger budget, another task.template or a larger task_lm."
    # Where the search for an instruction starts if the user gives none.
    default_instruction: str | None = None

    def __init__(self, context: Context, setup: Setup, template: Template, objective: Objective) -> None:
        self.context, self.setup, self.template = context, setup, template
        # The first rewards the steps, and the second ranks the finalists.
        self.objective = self.selection_objective = objective
        self.minibatches = context.minibatches
        self.final_rows = self.rows_to_report(context.splits, context.settings.data)
        init = context.settings.prompt.init
        # The sentences that the search for an instruction starts from. Without prompt.init, they stand in for it.
        self.start = init or context.settings.task.description or self.default_instruction
        if context.settings.prompt.is_instruction and init is None and self.start:
            init = self.parts().around(self.start)
        self.init = None if init is None else self.prompt(init)
        # The predictors that `choose` has settled on.
        self.chosen: dict[PromptSource, Predictor] = {}
        self._evaluations: dict[tuple[Predictor, str], Evaluation] = {}

    @staticmethod
    def rows_to_report(splits: Splits, data: DataSettings) -> dict[str, Sequence[Example]]:
        """By split, the rows of the final evaluation."""
        limit = min(DEV_ROWS, data.max_test or DEV_ROWS) if splits.test else data.max_test
        return {"dev": capped(splits.dev, limit, data.seed)} | ({"test": list(splits.test)} if splits.test else {})

    def prompt(self, text: str) -> Prompt:
        return Prompt(text, self.template)

    @abstractmethod
    def predictor(self, prompt: PromptSource) -> Predictor:
        """The predictor of a prompt, from what is known already where that is enough."""

    def runner_up(self, prompt: PromptSource) -> Predictor | None:
        """The same for a finalist that did not win. None where that would take queries."""
        return self.predictor(prompt)

    def propose(self) -> Vocabulary:
        """The words that the policy starts among. This may add prompts to `setup.seeded`."""
        context, rows = self.context, self.context.train[:SCREENED_ON]
        screening = Screening(context.evaluator, self.objective.question, [self.objective.reward], self.template, rows)
        return screening.vocabulary(context.proposer, context.width(), context.proposer.broadly(rows))

    def answer(self, row: Example) -> str:
        """What the task LM should reply, as a brief or a demonstration shows it."""
        return row.reference

    def parts(self) -> Parts:
        """What an instruction is completed with."""
        shown = [
            demonstration(self.template, dict(row.fields), self.answer(row)) for row in self.context.demonstrations
        ]
        labels = [self.answer(Example({}, label)) for label in self.context.splits.labels]
        return Parts(labels, shown, self.context.settings.prompt.shots)

    def mistakes(self, prompt: PromptSource) -> list[tuple[Example, str]]:
        """The rows that a prompt is known to do badly on, each with its wrong answer if that was kept."""
        rows, replies = self.context.evaluator.known(self.objective.question, prompt)
        return [(row, "") for row, own in zip(rows, replies, strict=True) if own.mean() < replies.mean()]

    def prepare(self) -> None:  # noqa: B027
        """Do any other work that precedes the first step, and note its outcome in `setup`."""

    def step_rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> StepRewards:
        """From a step's replies [prompts, rows, width]."""
        return StepRewards(replies, replies)

    def validation_score(self, replies: np.ndarray, rows: Sequence[Example]) -> float:
        """What ranks the greedy prompts on dev, in a run without successive halving."""
        return self.selection_objective.reward(replies, rows)

    @property
    def choice_cost(self) -> int:
        """The most queries that `choose` takes."""
        return 0 if self.init is None else 2 * len(self.final_rows["dev"])

    def choose(self, winner: PromptSource) -> PromptSource:
        """The search's winner, or the starting prompt if that has the better headline score on dev."""
        self.chosen = {prompt: self.predictor(prompt) for prompt in (winner, self.init) if prompt is not None}
        if self.init is None or self.init == winner:
            return winner

        rows = self.final_rows["dev"]

        def on_dev(predictor: Predictor) -> Evaluation:
            return self.context.evaluator.ask_once(lambda _: self.evaluate(predictor, "dev"), rows)

        ours, theirs = map(on_dev, self.chosen.values())
        lead = ours.metrics.scores[ours.metrics.headline] - theirs.metrics.scores[theirs.metrics.headline]
        if not self.context.settings.prompt.is_instruction:
            return winner if lead >= 0 else self.init
        # The user's own instruction wins a tie, and a lead within one standard error is a tie.
        assert ours.row_scores is not None and theirs.row_scores is not None
        return winner if lead > np.std(ours.row_scores - theirs.row_scores) / len(rows) ** 0.5 else self.init

    def evaluate(self, predictor: Predictor, split: str, advance: Advance = ignore) -> Evaluation:
        """A predictor's scores on a split of the final evaluation, which are measured only once."""
        if (predictor, split) not in self._evaluations:
            self._evaluations[predictor, split] = predictor.evaluate(self.final_rows[split], split, advance)
        return self._evaluations[predictor, split]

    def baselines(self, winner: Predictor) -> Mapping[str, Baseline | None]:
        """By their keys in result.json. None stands for a baseline that this run does not have."""
        manual, init = self.context.settings.task.manual, self.init
        return {
            "empty": partial(self.predictor, self.prompt("")),
            "manual": None if manual is None else partial(self.predictor, self.prompt(manual)),
            "init": None if init is None else lambda: self.chosen[init],
        }

    def excuses(self, error: Exception) -> bool:
        """Whether the run goes on without a baseline that failed in this way."""
        return False

    def doubts(self, evaluation: Evaluation) -> list[str]:
        """Warnings about the learned prompt's predictions on the reported split."""
        return []

    def finish(self, winner: Predictor) -> tuple[Predictor, list[str]]:
        """After the final evaluation: the predictor to save, and notes on how it was made."""
        return winner, []


# It builds a run's problem. Without a `Setup` from a checkpoint, it makes the choices that precede the first step.
ProblemFactory = Callable[[Context, Setup | None], Problem]
