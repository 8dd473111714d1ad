"""What the final evaluation of a classifier covers, whatever its verbalizer."""

from collections import Counter
from collections.abc import Sequence

from promptopt.data.examples import Example, Splits
from promptopt.predictor import Evaluation
from promptopt.runs.formatting import percent
from promptopt.runs.intervals import leads
from promptopt.search.reporting import Reporting
from promptopt.search.sampling import capped
from promptopt.settings import DataSettings

# Beside the reported split, the final evaluation takes at most this many rows of the others.
OTHER_ROWS = 500


class LabelReporting(Reporting):
    """Every baseline is scored on every split."""

    runners_up = 4
    advice = "Try other task.words, a larger task_lm or more data."

    @staticmethod
    def rows_of(splits: Splits, data: DataSettings) -> dict[str, Sequence[Example]]:
        other = min(OTHER_ROWS, data.max_test or OTHER_ROWS)
        rows = {
            "train": capped(splits.train, other, data.seed),
            "dev": capped(splits.dev, other if splits.test else data.max_test, data.seed),
            "test": list(splits.test),
        }
        return {split: each for split, each in rows.items() if each}

    def splits_of(self, baseline: str) -> list[str]:
        return list(self.rows)

    def doubts(self, evaluation: Evaluation) -> list[str]:
        said = {dict(record)["prediction"] for record in evaluation.records}
        counts, split = Counter(row.label for row in self.rows[evaluation.split]), evaluation.split
        if len(said) == 1 < len(counts) and "" not in said:
            return [f"{self.subject.capitalize()} predicts {said.pop()!r} for every {split} row. {self.advice}"]
        label, count = counts.most_common(1)[0]
        if (
            evaluation.row_scores is None
            or len(counts) < 2
            or not leads(count / counts.total() - evaluation.row_scores, 2)
        ):
            return []
        return [
            f"Always answering {label!r} would be right on {percent(count / counts.total())}% of the {split} rows, so "
            f"{self.subject} lost to that. If some classes are far commoner in use than among your labelled rows, "
            "set data.unlabelled or task.shares."
        ]


class HeadReporting(LabelReporting):
    """A head hardly depends on its prompt, so it need only match itself under another."""

    runners_up = 0
    subject = "the classifier"
    equals = ("plain", "empty_tuned", "manual", "init")
    advice = "Try more labelled rows, task.descriptions or task.effort=accurate."

    def splits_of(self, baseline: str) -> list[str]:
        """The text prompts' words are fitted on train and dev."""
        return [self.reported] if baseline.startswith("plain") else list(self.rows)
