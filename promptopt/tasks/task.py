"""A task is what a prompt is for: its rows, its frozen model, its reward, and how a prompt becomes a predictor."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.models.endpoint import Drafter
from promptopt.models.model import TaskLM
from promptopt.models.opening import open_lm
from promptopt.models.store import Store
from promptopt.predictor import Advance, Evaluation, Predictor, ignore
from promptopt.prompts.instructions import Parts
from promptopt.prompts.prompt import Prompt, PromptSource, Template, demonstration
from promptopt.prompts.words import Vocabulary
from promptopt.runs.export import Export
from promptopt.runs.intervals import leads
from promptopt.search.budget import Budget
from promptopt.search.evaluator import Evaluator, Objective
from promptopt.search.propose.screening import Screening
from promptopt.search.propose.shortlist import Shortlist
from promptopt.search.sampling import Minibatches, balanced, capped, seeded, set_aside
from promptopt.search.state import Choices
from promptopt.settings import BudgetSettings, Settings

log = logging.getLogger(__name__)

SCREENED_WORDS = 48
SCREENED_ON = 8
# Where there is a test split, the final evaluation takes at most this many dev rows.
DEV_ROWS = 50
# However short `budget.minutes` is, the result is scored on this many rows.
FEWEST_SCORED = 4

# A baseline is built only when it is scored, since building it may take queries. None is one that a run lacks.
Baselines = dict[str, Callable[[], Predictor] | None]


class Workload(NamedTuple):
    """This is what a run asks of the task LM, as far as the task decides it."""

    # The budget does not count the queries of the final evaluation.
    final_queries: int
    requests_a_query: int = 1
    # A reply has at most this many tokens. None stands for about as many as the input has.
    output_tokens: int | None = 1


class Task(ABC):
    """Building a task checks all that can be checked without weights. Its models load when they are first asked."""

    # Successive halving judges a prompt on at least this many rows, and its last round affords this many prompts.
    fewest_rows: ClassVar[int] = 0
    last_round_prompts: ClassVar[int] = 12
    # The search for an instruction starts here if the user gives none.
    default_instruction: ClassVar[str | None] = None
    # If so, the stages give the result's classifier, and the search only adds a text prompt.
    stages_classify: ClassVar[bool] = False
    # This many of the runners-up are scored on dev.
    runners_up: ClassVar[int] = 0
    # Under `budget.minutes`, its score may take this share of the time left. The baselines need the same rows.
    reported_share: ClassVar[float] = 0.45
    # Warnings call the result `subject`. It need only match the baselines in `equals`, and beat the others.
    subject: ClassVar[str] = "the learned prompt"
    equals: ClassVar[tuple[str, ...]] = ()
    advice: ClassVar[str] = "Try a larger budget, another task.template or a larger task_lm."

    # A subclass sets the template when it is built, and the objectives in `set_up`.
    template: Template
    # The first rewards the steps, and the second ranks the finalists.
    objective: Objective
    exact_objective: Objective

    def __init__(self, settings: Settings, splits: Splits, pins: Mapping[str, str], show_progress: bool) -> None:
        """`pins` are the models' revisions in a run that has begun."""
        self.settings = settings
        self.pins = pins
        self.show_progress = show_progress
        # An instruction shows this many demonstrations. Messages get theirs as turns instead.
        self.shots = settings.prompt.shots if settings.prompt.is_instruction and not settings.task.messages else 0
        self.demonstrations, self.splits = set_aside(splits, self.shots, settings.seed)
        self.store = Store(settings.cache, show_progress=show_progress)
        self.lm = self.open_lm()
        self.settings = settings.model_copy(update={"budget": self.sized_budget()})
        # A task without data has one row, which successive halving cannot double.
        race = 0.0 if len(self.splits.train) == 1 and not self.splits.unlabelled else settings.search.race
        self.budget = Budget(self.settings.budget, len(splits.labels), self.lm.usage if self.lm else None, race)
        self.deadline = self.budget.deadline
        self.evaluator = Evaluator(self.budget, [*self.splits.train, *self.splits.dev, *self.splits.unlabelled])
        self.choices = Choices()
        self.warnings: list[str] = []
        # Training sets these: the pool's pseudo-labels, the export of the run that it updates, and the proposer.
        self.pool: PseudoLabels | None = None
        self.parent: Export | None = None
        self.drafter: Drafter | None = None
        # `choose` keeps the predictors that it has settled on here.
        self.chosen: dict[PromptSource, Predictor] = {}
        self._evaluations: dict[tuple[Predictor, str, int], Evaluation] = {}
        self.search_on(self.splits.train, self.splits.dev)

    # The models and the size of the run.

    def open_lm(self) -> TaskLM | None:
        settings = self.settings
        return open_lm(settings.task_lm, settings.device, self.store, workers=settings.workers)

    @cached_property
    def shortlist(self) -> Shortlist:
        return Shortlist(self.settings)

    @property
    def revisions(self) -> dict[str, str]:
        """These are the revisions of the models that the task itself uses, by their keys in run.json."""
        return {"task_lm": self.lm.revision} if self.lm else {}

    @property
    def searches(self) -> bool:
        return self.settings.budget.steps != 0

    def sized_budget(self) -> BudgetSettings:
        """Return the budget, with `auto` decided where that depends on the task LM."""
        return self.settings.budget

    def needs(self) -> list[tuple[str, int, str]]:
        """Return each piece of work that needs queries of its own, the fewest, and how to do without it."""
        dev = len(self.reported_rows.get("dev", ()))
        need = (f"comparing with prompt.init on {dev:,} dev rows", 4 * dev, "use fewer dev rows")
        return [] if self.settings.prompt.init is None else [need]

    @abstractmethod
    def workload(self) -> Workload: ...

    def check_room(self, prompt: PromptSource, row: Example) -> None:
        if self.lm:
            self.lm.check_room(self.prompt(prompt.text).render(row))

    def warn(self, message: str) -> None:
        """Print a warning, and keep it for the result."""
        self.warnings.append(message)
        log.warning(message)

    def close(self) -> None:
        if self.lm:
            self.lm.close()
        if self.drafter:
            self.drafter.close()
        self.store.close()

    # The work before the search.

    def stages(self) -> Iterator[tuple[str, Predictor | None]]:
        """Label the pool. Yield each stage's title, with a predictor if that is better than those before it."""
        return iter(())

    def set_up(self, choices: Choices | None) -> None:
        """Make the choices that precede the first step, unless a checkpoint has them, and set the objectives."""
        self.choices = choices or Choices()

    def search_on(self, train: Sequence[Example], dev: Sequence[Example]) -> None:
        """Set the search's rows. They may include rows with pseudo-labels, which are never reported."""
        search = self.settings.search
        self.searched = list(train)
        self.evaluator.add_rows([*train, *dev])
        self.minibatches = Minibatches(self.searched, search.examples, self.settings.seed, search.estimate)
        # The classes take turns in these two, so any number of their first rows is balanced.
        self.train = balanced(self.searched, self.settings.seed)
        self.dev = balanced(dev, self.settings.seed)

    def propose(self) -> Vocabulary:
        """Return the words that the policy starts among. This may add prompts to `choices.seeded`."""
        rows = self.train[:SCREENED_ON]
        screening = Screening(self.evaluator, self.objective.question, [self.objective.reward], self.template, rows)
        return screening.vocabulary(self.shortlist, self.width(), self.shortlist.broadly(rows))

    def width(self, automatic: int = SCREENED_WORDS) -> int:
        """Return the number of words that a proposal keeps for each position."""
        return automatic if self.settings.search.words == "auto" else self.settings.search.words

    # The search.

    def prompt(self, text: str) -> Prompt:
        return Prompt(text, self.template)

    @property
    def first_instruction(self) -> str | None:
        return self.settings.prompt.init or self.settings.task.description or self.default_instruction

    @property
    def init(self) -> Prompt | None:
        """This is the starting prompt, which the result must match on dev."""
        text = self.settings.prompt.init
        if text is None and self.settings.prompt.is_instruction and self.first_instruction:
            text = self.parts().around(self.first_instruction)
        return None if text is None else self.prompt(text)

    @property
    def start(self) -> Prompt:
        """This is the result of a run without steps."""
        return self.init or self.prompt("")

    def rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> tuple[np.ndarray, np.ndarray]:
        """From a step's replies [prompts, rows, width], return the rewards and what the learner is given for them."""
        rewards = np.array([self.objective.reward(each, rows) for each in replies])
        return rewards, rewards

    def validation_score(self, replies: np.ndarray, rows: Sequence[Example]) -> float:
        """Return what ranks the greedy prompts on dev, in a run without successive halving."""
        return self.exact_objective.reward(replies, rows)

    def answer(self, row: Example) -> str:
        """Return what the task LM should reply, as a brief or a demonstration shows it."""
        return row.reference

    def parts(self) -> Parts:
        """Return what an instruction is completed with."""
        shown = [demonstration(self.template, dict(row.fields), self.answer(row)) for row in self.demonstrations]
        labels = [self.answer(Example({}, label)) for label in self.splits.labels]
        return Parts(labels, shown, self.shots)

    def mistakes(self, prompt: PromptSource) -> list[tuple[Example, str]]:
        """Return the rows that a prompt is known to do badly on, each with its wrong answer if that was kept."""
        rows, replies = self.evaluator.known(self.objective.question, prompt)
        return [(row, "") for row, own in zip(rows, replies, strict=True) if own.mean() < replies.mean()]

    # From prompts to predictors.

    @abstractmethod
    def predictor(self, prompt: PromptSource) -> Predictor:
        """Return the predictor of a prompt, from what is known already where that is enough."""

    def finalist(self, prompt: PromptSource) -> Predictor | None:
        """Return the predictor of a prompt that the result lists, unless that would take queries."""
        return self.chosen.get(prompt) or self.predictor(prompt)

    def tuned(self, prompt: PromptSource) -> Predictor:
        """Return the best predictor of a prompt that may become the result."""
        return self.predictor(prompt)

    @property
    def choice_cost(self) -> int:
        """`choose` takes at most this many queries."""
        return 0 if self.init is None else 2 * len(self.reported_rows["dev"])

    def choose(self, winner: PromptSource) -> PromptSource:
        """Return the search's winner, or the starting prompt if that does as well on dev."""
        init = self.init
        self.chosen = {prompt: self.tuned(prompt) for prompt in dict.fromkeys([winner, init]) if prompt is not None}
        if init is None or init == winner:
            return winner
        with self.deadline.attempt("the comparison with the starting prompt, which was therefore kept"):
            theirs = self.evaluate_in_time(self.chosen[init], "dev", self.reported_share)
            ours = self.evaluate(self.chosen[winner], "dev")
            self.budget.spend(2 * len(self.reported_rows["dev"]))
            return winner if self.wins(ours, theirs) else init
        return init

    def wins(self, ours: Evaluation, theirs: Evaluation) -> bool:
        """The user's own instruction wins a tie, and a lead within one standard error is a tie."""
        if not self.settings.prompt.is_instruction:
            return ours.metrics.scores[ours.metrics.headline] >= theirs.metrics.scores[theirs.metrics.headline]
        assert ours.row_scores is not None and theirs.row_scores is not None
        return leads(ours.row_scores - theirs.row_scores, 1.0)

    def finish(self, winner: Predictor) -> tuple[Predictor, list[str]]:
        """After the final evaluation, return the predictor to save, and notes on how it was made."""
        return winner, []

    def exported(self, predictor: Predictor) -> dict[str, Any]:
        """Return the fields of an export that name the task LM and say how its answers are read."""
        if self.lm is None:
            nothing = {"kind": "none", "task_lm": "", "revision": None, "max_length": self.settings.task_lm.max_length}
            return nothing | predictor.exported()
        return self.lm.exported() | {"fingerprint": self.lm.fingerprint()} | predictor.exported()

    # The final evaluation.

    @cached_property
    def reported_rows(self) -> dict[str, Sequence[Example]]:
        data = self.settings.data
        limit = min(DEV_ROWS, data.max_test or DEV_ROWS) if self.splits.test else data.max_test
        tested = {"test": self.splits.test} if self.splits.test else {}
        return {"dev": capped(self.splits.dev, limit, data.seed), **tested}

    def splits_of(self, baseline: str) -> list[str]:
        """The starting prompt is always shown on dev, where the run promises to match it."""
        splits = list(self.reported_rows)
        return splits if baseline == "init" else splits[-1:]

    def evaluate(self, predictor: Predictor, split: str, advance: Advance = ignore) -> Evaluation:
        """Each predictor is measured on each split only once."""
        rows = self.reported_rows[split]
        key = (predictor, split, len(rows))
        if key not in self._evaluations:
            self._evaluations[key] = predictor.evaluate(rows, split, advance)
        return self._evaluations[key]

    def evaluate_in_time(self, predictor: Predictor, split: str, share: float, advance: Advance = ignore) -> Evaluation:
        """Evaluate on as many rows as fit in this share of the time left. From then on, the split has only those."""
        rows = self.reported_rows[split]
        order = seeded(self.settings.data.seed, "scored").sample(range(len(rows)), len(rows))

        def scored_on(count: int) -> tuple[list[Example], Evaluation]:
            self.reported_rows[split] = some = [rows[index] for index in sorted(order[:count])]
            return some, self.evaluate(predictor, split, advance if count == len(rows) else ignore)

        fewest = len(rows) if (predictor, split, len(rows)) in self._evaluations else FEWEST_SCORED
        found = self.deadline.as_many_as_fit(f"{split} rows to score", len(rows), scored_on, share, fewest)
        self.reported_rows[split], evaluation = found
        return evaluation

    def baselines(self, winner: Predictor) -> Baselines:
        """Return the baselines by their keys in result.json."""
        manual = self.settings.task.manual
        init = self.init
        return {
            "empty": partial(self.predictor, self.prompt("")),
            "manual": None if manual is None else partial(self.predictor, self.prompt(manual)),
            "init": None if init is None else lambda: self.chosen[init],
        }

    def excuses(self, error: Exception) -> bool:
        """Return whether the run goes on without a baseline that failed in this way."""
        return False

    def doubts(self, evaluation: Evaluation) -> list[str]:
        """Return warnings about the result's predictions on the reported split."""
        return []
