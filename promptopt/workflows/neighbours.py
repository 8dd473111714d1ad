"""Which rows are alike, as a predictor sees them."""

from collections.abc import Sequence

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.predictor import Predictor
from promptopt.search.sampling import capped

NEIGHBOURS, SEARCHED_ROWS = 3, 2000
COLUMNS = [f"nearest_{rank}{part}" for rank in range(1, NEIGHBOURS + 1) for part in ("", "_label")]


def points(views: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> np.ndarray:
    """[rows, width]: the views side by side, each centred on the reference rows and of length 1."""
    centred = (view - own.mean(0) for view, own in zip(views, reference, strict=True))
    return np.hstack([each / (np.linalg.norm(each, axis=1, keepdims=True) + 1e-9) for each in centred])


def labelled_rows(splits: Splits) -> list[Example]:
    """Those that the user gave to learn from."""
    return [*splits.train, *splits.dev, *(splits.test if splits.test_was_drawn else ())]


class Neighbours:
    """`predict --explain`: the labelled rows that are nearest to a text."""

    def __init__(self, predictor: Predictor, labelled: Sequence[Example]) -> None:
        rows = list({tuple(row.fields.values()): row for row in labelled}.values())
        self._predictor, self._rows = predictor, capped(rows, SEARCHED_ROWS, 0)
        self._reference = predictor.vectors(self._rows)
        self._points = points(self._reference, self._reference)

    def __call__(self, rows: Sequence[Example]) -> list[dict[str, str]]:
        likeness = points(self._predictor.vectors(rows), self._reference) @ self._points.T
        found = []
        for ranked in np.argsort(-likeness, axis=1, kind="stable")[:, :NEIGHBOURS]:
            nearest = map(self._rows.__getitem__, ranked)
            cells = [cell for row in nearest for cell in (" ".join(row.fields.values()), row.label or row.reference)]
            found.append(dict.fromkeys(COLUMNS, "") | dict(zip(COLUMNS, cells, strict=False)))
        return found
