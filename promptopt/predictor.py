"""The predictor: what a run returns, and the one thing that `load`, `eval`, `predict` and the final evaluation use."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.model import Input
from promptopt.models.ngrams import ngram_vectors
from promptopt.prompts.prompt import PromptSource, paired
from promptopt.runs.records import Metrics, Record

# It is told how many more rows are done.
Advance = Callable[[int], object]
Unanswered = Literal["empty", "no_label", "failed", "confidence", "scope"]


def ignore(rows: int) -> None:
    """The `Advance` of work that shows no progress."""


def is_empty(row: Example) -> bool:
    """A row is empty if its texts hold only white space and characters that do not show."""
    categories = map(unicodedata.category, "".join(row.fields.values()))
    return bool(row.fields) and all(category in ("Cc", "Cf", "Zs", "Zl", "Zp") for category in categories)


class Neighbour(NamedTuple):
    """A labelled row that is like the one that was asked about."""

    text: str
    label: str


@dataclass(frozen=True)
class Answer:
    """What a saved run says about one row.

    Attributes:
        prediction: A label, a list of labels or a generated text. None if the row was left unanswered.
        probabilities: Each label's. They are all equal if there was nothing to judge by, and absent in generation.
        prompt: In generation, the prompt that this row was given.
        unanswered: Why there is no prediction. The text was `empty`, the reply named `no_label`, the request
            `failed`, or the row fell short of the `confidence` or the `scope` that was asked for.
        nearest: If an explanation was asked for, the most similar labelled rows.
        cut: Whether the text was too long to be read whole.
        by_student: Whether the student of `predict --student` gave the answer.
    """

    prediction: str | list[str] | None
    probabilities: dict[str, float] = field(default_factory=dict)
    prompt: str | None = None
    unanswered: Unanswered | None = None
    nearest: tuple[Neighbour, ...] = ()
    cut: bool = False
    by_student: bool = False


@dataclass(frozen=True)
class Evaluation:
    """A predictor's scores on the rows of one split."""

    # None where the rows had no prompt in common.
    prompt: str | None
    split: str
    metrics: Metrics
    # One for each row, as predictions.jsonl holds them.
    records: Sequence[Record] = ()
    # Each row's headline score, for paired intervals.
    row_scores: np.ndarray | None = None
    # What a reader should know of how the scores were judged.
    judges: Mapping[str, str | float] = field(default_factory=dict)
    # How the task LM's answers were read, where there is more than one way.
    reading: str | None = None


@dataclass(frozen=True, eq=False)
class Predictor(ABC):
    """A prompt, together with the way that the task LM's answers to it are read."""

    prompt: PromptSource
    # It tells whether the task LM reads only a part of an input. A saved run sets it from that model.
    is_cut: Callable[[Input], bool] | None = field(default=None, kw_only=True)
    # A saved run answers this many rows at a time.
    batch_rows: ClassVar[int] = 256

    @abstractmethod
    def predict(self, rows: Sequence[Example]) -> list[Answer]: ...

    @abstractmethod
    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation: ...

    def cuts(self, rows: Sequence[Example]) -> list[bool]:
        """Each row gets True if its text is too long to be read whole."""
        if self.is_cut is None:
            return [False] * len(rows)
        return [self.is_cut(prompt.render(row)) for prompt, row in paired(self.prompt, rows)]

    def vectors(self, rows: Sequence[Example]) -> np.ndarray:
        """[rows, width], in which rows that are alike lie near each other."""
        return ngram_vectors([" ".join(row.fields.values()) for row in rows])

    def margin(self, probabilities: np.ndarray) -> np.ndarray:
        """From [rows, labels], how far each row is from getting another prediction."""
        ranked = np.sort(probabilities, 1)
        return np.asarray(ranked[:, -1] - ranked[:, -2])

    def load(self) -> None:  # noqa: B027
        """Load any model that would otherwise wait for the first prediction."""

    def exported(self) -> dict[str, Any]:
        """The fields of an export that say how the answers are read."""
        return {}
