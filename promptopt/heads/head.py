"""A head: a linear function of its readers' features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from promptopt.data.examples import Example
from promptopt.data.sameness import TextKey, text_key
from promptopt.errors import UserError
from promptopt.heads.readers import Reader
from promptopt.heads.windows import Windows
from promptopt.predictor import Advance, ignore

BATCH_ROWS = 128


@dataclass(frozen=True, eq=False)
class Head:
    """Its scores are log-probabilities up to a constant or, with several labels a row, each label's log-odds."""

    readers: Sequence[Reader]
    weights: Sequence[np.ndarray]  # for each reader, [labels, width]
    bias: np.ndarray
    windows: Windows = field(default_factory=Windows)
    # For each labelled row of the fit, by its text, the scores of a head that was fitted without that row.
    held_out: Mapping[TextKey, np.ndarray] = field(default_factory=dict)
    # The unlabelled rows that it learned from.
    guessed_rows: int = 0
    # With several labels a row, the probability from which one is given.
    threshold: float = 0.5
    # The labels' shares that the bias is set for, and where those came from.
    shares: np.ndarray | None = None
    shares_source: str = "labelled"

    @property
    def reading(self) -> str:
        """In a few words."""
        kinds = {reader.kind for reader in self.readers} - {"ngrams"}
        if kinds == {"embedding"}:
            return "embedder's head"
        if len(others := [reader for reader in self.readers if reader.model]) > 1 + ("embedding" in kinds):
            return f"head over {len(others)} readers"
        return "fitted head and embedder" if "embedding" in kinds else "fitted head"

    def load(self) -> None:
        for model in filter(None, (reader.model for reader in self.readers)):
            model()

    def close(self) -> None:
        """Free its models' memory. They load again if they are needed."""
        for model in filter(None, (reader.model for reader in self.readers)):
            model.close()

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        return self.honest_scores(rows, "test")

    def cuts(self, rows: Sequence[Example]) -> list[bool]:
        return [self.windows.cuts(self.readers, row) for row in rows]

    def honest_scores(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> np.ndarray:
        """A head all but memorises the rows of its fit, so in train and dev those get their held-out scores."""
        found, unseen = np.full((len(rows), len(self.bias)), self.bias, float), []
        for index, row in enumerate(rows):
            if split != "test" and (known := self.held_out.get(text_key(row))) is not None:
                found[index] = known
            else:
                unseen.append(index)
        advance(len(rows) - len(unseen))
        unseen.sort(key=lambda index: sum(map(len, rows[index].fields.values())))
        batches = [unseen[start : start + BATCH_ROWS] for start in range(0, len(unseen), BATCH_ROWS)]
        # A reader takes all the batches before the next begins, since a run keeps only one large model loaded.
        costs = np.cumsum([0, *(reader.cost + 1 for reader in self.readers)])
        for reader, weights, (start, end) in zip(self.readers, self.weights, pairwise(costs / costs[-1]), strict=True):
            for batch in batches:
                features = self.windows.features(reader, [rows[index] for index in batch])
                if features.shape[1] != weights.shape[1]:
                    raise UserError("The export's `head` was fitted for another model. Undo the edit.")
                found[batch] += features @ weights.T
                advance(round(end * len(batch)) - round(start * len(batch)))
        return found

    def vectors(self, rows: Sequence[Example]) -> np.ndarray:
        """The embedder's features or, without one, the first reader's. Rows that are alike lie near each other."""
        reader = min(self.readers, key=lambda each: each.kind != "embedding")
        return self.windows.features(reader, rows)

    def rescaled(self, slopes: np.ndarray | float, shift: np.ndarray | float) -> "Head":
        """Each label's score becomes `slopes * score + shift`."""
        held_out = {key: slopes * scores + shift for key, scores in self.held_out.items()}
        weights = [np.reshape(slopes, (-1, 1)) * each for each in self.weights]
        return replace(self, weights=weights, bias=slopes * self.bias + shift, held_out=held_out)
