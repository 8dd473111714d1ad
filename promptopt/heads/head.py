"""A head: a linear function of its readers' features."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from promptopt.data.examples import Example
from promptopt.data.splitting import TextKey, text_key
from promptopt.errors import UserError
from promptopt.heads.readers import Reader
from promptopt.predictor import Advance, ignore

# The characters that are read from the start and from the end of a text. None stands for all of it.
Excerpt = tuple[int, int] | None
WINDOW = 128


def middle_of(excerpt: tuple[int, int]) -> str:
    """The pattern of the part that a space replaces. ONNX's tokenizers use it too."""
    return rf"(?<=\A[\s\S]{{{excerpt[0]}}})[\s\S]+(?=[\s\S]{{{excerpt[1]}}})"


def excerpts(rows: Sequence[Example], excerpt: Excerpt) -> Sequence[Example]:
    if excerpt is None:
        return rows
    middle = re.compile(middle_of(excerpt))
    return [replace(row, fields={slot: middle.sub(" ", text, 1) for slot, text in row.fields.items()}) for row in rows]


@dataclass(frozen=True, eq=False)
class Head:
    """Its scores are log-probabilities up to a constant or, with several labels a row, each label's log-odds."""

    readers: Sequence[Reader]
    weights: Sequence[np.ndarray]  # for each reader, [labels, width]
    bias: np.ndarray
    excerpt: Excerpt = None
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
        rows, total = excerpts(rows, self.excerpt), self.bias
        for reader, weights in zip(self.readers, self.weights, strict=True):
            total = total + _scores_of(reader, weights, rows)
        return total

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
        windows = [unseen[start : start + WINDOW] for start in range(0, len(unseen), WINDOW)]
        shown = [excerpts([rows[index] for index in window], self.excerpt) for window in windows]
        # A reader takes all the windows before the next begins, since a run keeps only one large model loaded.
        costs = np.cumsum([0, *(reader.cost + 1 for reader in self.readers)])
        for reader, weights, (start, end) in zip(self.readers, self.weights, pairwise(costs / costs[-1]), strict=True):
            for window, some in zip(windows, shown, strict=True):
                found[window] += _scores_of(reader, weights, some)
                advance(round(end * len(window)) - round(start * len(window)))
        return found

    def vectors(self, rows: Sequence[Example]) -> np.ndarray:
        """The embedder's features or, without one, the first reader's. Rows that are alike lie near each other."""
        reader = min(self.readers, key=lambda each: each.kind != "embedding")
        return reader.features(excerpts(rows, self.excerpt))

    def rescaled(self, slopes: np.ndarray | float, shift: np.ndarray | float) -> "Head":
        """Each label's score becomes `slopes * score + shift`."""
        held_out = {key: slopes * scores + shift for key, scores in self.held_out.items()}
        weights = [np.reshape(slopes, (-1, 1)) * each for each in self.weights]
        return replace(self, weights=weights, bias=slopes * self.bias + shift, held_out=held_out)


def _scores_of(reader: Reader, weights: np.ndarray, rows: Sequence[Example]) -> np.ndarray:
    if (features := reader.features(rows)).shape[1] != weights.shape[1]:
        raise UserError("The export's `head` was fitted for another model. Undo the edit.")
    return np.asarray(features @ weights.T)
