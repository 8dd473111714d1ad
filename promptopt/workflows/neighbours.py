"""Which rows are alike, as a predictor sees them."""

from collections.abc import Sequence

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.heads.readers import unit_rows
from promptopt.predictor import Neighbour, Predictor
from promptopt.search.sampling import capped

NEIGHBOURS, SEARCHED_ROWS = 3, 2000


def labelled_rows(splits: Splits) -> list[Example]:
    """Those that the user gave to learn from."""
    return [*splits.train, *splits.dev, *(splits.test if splits.test_was_drawn else ())]


class Neighbours:
    """`predict --explain`: the labelled rows that are nearest to a text."""

    def __init__(self, predictor: Predictor, labelled: Sequence[Example]) -> None:
        rows = list({tuple(row.fields.values()): row for row in labelled}.values())
        self._predictor, self._rows = predictor, capped(rows, SEARCHED_ROWS, 0)
        vectors = predictor.vectors(self._rows)
        self._centre = vectors.mean(0)
        self._points = unit_rows(vectors - self._centre)

    def __call__(self, rows: Sequence[Example]) -> list[tuple[Neighbour, ...]]:
        likeness = unit_rows(self._predictor.vectors(rows) - self._centre) @ self._points.T
        nearest = (map(self._rows.__getitem__, each) for each in np.argsort(-likeness, 1, "stable")[:, :NEIGHBOURS])
        return [
            tuple(Neighbour(" ".join(row.fields.values()), row.label or row.reference) for row in own)
            for own in nearest
        ]
