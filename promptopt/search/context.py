"""What every part of a run is given."""

import logging
from collections.abc import Sequence

from promptopt.data.examples import Example, Splits
from promptopt.models.endpoint.drafter import Drafter
from promptopt.models.interface import Usage
from promptopt.runs.export import Export
from promptopt.search.budget import Budget
from promptopt.search.demonstrations import set_aside
from promptopt.search.evaluator import Evaluator
from promptopt.search.pool import Pool, shares_in_use
from promptopt.search.proposal import Proposer
from promptopt.search.sampling import Minibatches, balanced
from promptopt.settings import Settings

log = logging.getLogger(__name__)

SCREENED_WORDS = 48


class Context:
    """The run's settings and rows, its budget and evaluator, and the proposer of words."""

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
        # A teacher or a stage of the run fills it.
        self.pool: Pool | None = None
        # The export of the run that this one updates.
        self.parent: Export | None = None
        self.warnings: list[str] = []
        self.search_on(splits.train, splits.dev)

    def search_on(self, train: Sequence[Example], dev: Sequence[Example]) -> None:
        """Set the search's rows. They may include rows with guessed labels, which are never reported."""
        search, seed = self.settings.search, self.settings.seed
        self.searched = list(train)
        self.evaluator.add_rows([*train, *dev])
        self.minibatches = Minibatches(self.searched, search.examples, seed, search.estimate)
        # The classes take turns in these two, so any number of their first rows is balanced.
        self.train, self.dev = balanced(self.searched, seed), balanced(dev, seed)

    @property
    def shares(self) -> dict[str, float] | None:
        return shares_in_use(self.pool, self.settings.task, self.splits.labels)

    def width(self, automatic: int = SCREENED_WORDS) -> int:
        """The words that a proposal keeps for each position."""
        return automatic if self.settings.search.words == "auto" else self.settings.search.words

    def warn(self, message: str) -> None:
        """Print a warning, and keep it for the result."""
        self.warnings.append(message)
        log.warning(message)
