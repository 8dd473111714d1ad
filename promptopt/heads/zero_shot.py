"""A head without labelled rows: the readers' priors, with the boundaries moved to where the rows thin out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from promptopt.data.examples import Example
from promptopt.heads.head import Head
from promptopt.heads.names import Names
from promptopt.heads.readers import Reader
from promptopt.heads.windows import Windows

# With fewer rows a label than this, the rows show no clusters, and the classes are taken to be even.
FEWEST_ROWS = 15
# No labels can then say how sure the head should be, so its scores simply get this deviation.
DEVIATION = 1.5
ROUNDS, FIRST_SHARPNESS, FIRST_BIAS = 10, 3.0, 0.5
# Each label counts this many rows more than it has, and each score this much more variance.
EXTRA_ROWS, EXTRA_VARIANCE = 3.0, 0.05


def zero_shot_head(
    readers: Sequence[Reader], windows: Windows, names: Names, rows: Sequence[Example], shares: np.ndarray | None
) -> Head:
    """`shares` are the labels' own, if the user knows them."""
    weights, scores, leaning = [], [], np.zeros(len(names.labels))
    for reader in readers:
        prior = reader.prior(names)
        prior = prior - prior.mean(0)
        own = windows.features(reader, rows) @ prior.T
        scale = reader.trust(names) / ((own - own.mean(0)).std() + 1e-12)
        weights.append(scale * prior)
        scores.append(scale * own)
        # A language model's liking for a word is mostly the word's frequency. The others' says something of the rows.
        leaning += 0 if reader.kind == "state" else scale * own.mean(0)
    total = np.sum(scores, 0)
    scale = 1 / ((total - total.mean(0)).std() + 1e-12)
    head = Head(tuple(readers), weights, -total.mean(0), windows, guessed_rows=len(rows), shares_source="even")
    if len(rows) < FEWEST_ROWS * len(names.labels):
        head = head.rescaled(DEVIATION * scale, 0.0 if shares is None else np.log(shares))
        return head if shares is None else replace(head, shares=shares, shares_source="given")
    mixing, bias, found = _mixture(scale * (total - total.mean(0)), FIRST_BIAS * scale * leaning, shares)
    return replace(
        head,
        weights=[scale * mixing @ each for each in weights],
        bias=scale * mixing @ head.bias + bias,
        shares=found,
        shares_source="estimated" if shares is None else "given",
    )


def _mixture(
    scores: np.ndarray, leaning: np.ndarray, shares: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A Gaussian for each label, with one covariance, by EM. It gives its linear discriminant, and the shares."""
    belongs, count = special.softmax(FIRST_SHARPNESS * (scores + leaning), 1), scores.shape[1]
    for _ in range(ROUNDS):
        sizes = belongs.sum(0)
        found = (sizes + EXTRA_ROWS) / (len(scores) + EXTRA_ROWS * count) if shares is None else shares
        means = belongs.T @ scores / (sizes[:, None] + 1e-9)
        covariance = (scores.T @ scores - (sizes * means.T) @ means) / len(scores) + EXTRA_VARIANCE * np.eye(count)
        mixing = np.linalg.solve(covariance, means.T).T
        bias = np.log(found) - (mixing * means).sum(1) / 2
        belongs = special.softmax(scores @ mixing.T + bias, 1)
    return mixing, bias, found
