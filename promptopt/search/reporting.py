"""What the final evaluation needs to know of a kind of task."""

from collections.abc import Sequence

from promptopt.data.examples import Example, Splits
from promptopt.predictor import Advance, Evaluation, Predictor, ignore
from promptopt.search.sampling import capped
from promptopt.settings import DataSettings

# Where there is a test split, the final evaluation takes at most this many dev rows.
DEV_ROWS = 50


class Reporting:
    """The rows that are reported, the scores on them, and the doubts about those."""

    # How many of the runners-up are scored on dev.
    runners_up = 0
    # What to try if the result does no better than a baseline.
    advice = "Try a larger budget, another task.template or a larger task_lm."
    # What the result is called, and the baselines that it is only expected to match.
    subject = "the learned prompt"
    equals: tuple[str, ...] = ()

    def __init__(self, splits: Splits, data: DataSettings) -> None:
        self.rows = self.rows_of(splits, data)
        self._evaluations: dict[tuple[Predictor, str], Evaluation] = {}

    @staticmethod
    def rows_of(splits: Splits, data: DataSettings) -> dict[str, Sequence[Example]]:
        """By split."""
        limit = min(DEV_ROWS, data.max_test or DEV_ROWS) if splits.test else data.max_test
        return {"dev": capped(splits.dev, limit, data.seed)} | ({"test": list(splits.test)} if splits.test else {})

    @property
    def reported(self) -> str:
        return "test" if "test" in self.rows else "dev"

    def splits_of(self, baseline: str) -> list[str]:
        """The starting prompt is always shown on dev, where the run promises to match it."""
        return [split for split in self.rows if split == self.reported or (baseline, split) == ("init", "dev")]

    def evaluate(self, predictor: Predictor, split: str, advance: Advance = ignore) -> Evaluation:
        """Each is measured only once."""
        if (predictor, split) not in self._evaluations:
            self._evaluations[predictor, split] = predictor.evaluate(self.rows[split], split, advance)
        return self._evaluations[predictor, split]

    def excuses(self, error: Exception) -> bool:
        """Whether the run goes on without a baseline that failed in this way."""
        return False

    def doubts(self, evaluation: Evaluation) -> list[str]:
        """Warnings about the result's predictions on the reported split."""
        return []
