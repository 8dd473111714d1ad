"""Class priors in use, which often differ from those among the labelled rows, and heads without labelled rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from promptopt.data.examples import Example
from promptopt.data.sameness import text_key
from promptopt.heads.fitting import Fitter
from promptopt.heads.head import Head
from promptopt.heads.names import Names
from promptopt.heads.readers import Reader
from promptopt.heads.windows import Windows

# The chance of finding other priors where there are none.
FALSE_ALARM = 0.02
EM_ROUNDS = 50
EM_EXTRA_ROWS = 10
# With fewer rows a label than this, the rows show no clusters, and the classes are taken to be even.
FEWEST_ROWS = 15
# No labels can then say how sure the head should be, so its scores simply get this deviation.
DEVIATION = 1.5
ROUNDS = 10
FIRST_SHARPNESS = 3.0
FIRST_BIAS = 0.5
# Each label counts this many rows more than it has, and each score this much more variance.
EXTRA_ROWS = 3.0
EXTRA_VARIANCE = 0.05


def with_priors(head: Head, fitter: Fitter, given: np.ndarray | None, unlabelled: Sequence[Example]) -> Head:
    """The head with its bias moved to the `given` priors, or else to those that the unlabelled rows clearly show."""
    held_out = special.softmax([head.held_out[text_key(row)] for row in fitter.rows], 1)
    labelled = fitter.targets.mean(0)
    assumed = held_out.mean(0).clip(1e-6)
    priors = given
    source = "given"
    if given is None and len(unlabelled) > 1:
        found = special.softmax(head.scores(unlabelled), 1)
        priors = _estimated(found, assumed) if _differ(found, held_out, fitter.targets) else None
        source = "estimated"
    if priors is None:
        return replace(head, priors=labelled)
    return replace(head.rescaled(1.0, np.log(priors / assumed)), priors=priors, priors_source=source)


def _differ(found: np.ndarray, held_out: np.ndarray, targets: np.ndarray) -> bool:
    """Whether some label's mean probability differs between the unlabelled rows and the labelled ones."""
    within = held_out - targets @ (targets.T @ held_out / targets.sum(0).clip(1)[:, None])
    error = np.sqrt(found.var(0) / len(found) + within.var(0) / len(held_out)) + 1e-9
    return bool((np.abs(found.mean(0) - held_out.mean(0)) / error).max() > -special.ndtri(FALSE_ALARM / len(error)))


def _estimated(found: np.ndarray, assumed: np.ndarray) -> np.ndarray:
    """By EM (Saerens et al. 2002), drawn a little towards the priors that the head assumes."""
    priors = assumed
    extra = EM_EXTRA_ROWS * len(assumed) * assumed
    for _ in range(EM_ROUNDS):
        adjusted = found * priors / assumed
        counts = (adjusted / adjusted.sum(1, keepdims=True)).sum(0) + extra
        priors = counts / counts.sum()
    return priors


def zero_shot_head(
    readers: Sequence[Reader], windows: Windows, names: Names, rows: Sequence[Example], priors: np.ndarray | None
) -> Head:
    """Add up the readers' priors, and move the boundaries to where the rows thin out. The user may know `priors`."""
    weights = []
    scores = []
    leaning = np.zeros(len(names.labels))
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
    head = Head(tuple(readers), weights, -total.mean(0), windows, pseudo_labelled=len(rows), priors_source="even")
    if len(rows) < FEWEST_ROWS * len(names.labels):
        head = head.rescaled(DEVIATION * scale, 0.0 if priors is None else np.log(priors))
        return head if priors is None else replace(head, priors=priors, priors_source="given")
    mixing, bias, found = _mixture(scale * (total - total.mean(0)), FIRST_BIAS * scale * leaning, priors)
    return replace(
        head,
        weights=[scale * mixing @ each for each in weights],
        bias=scale * mixing @ head.bias + bias,
        priors=found,
        priors_source="estimated" if priors is None else "given",
    )


def _mixture(
    scores: np.ndarray, leaning: np.ndarray, priors: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A Gaussian for each label, with one covariance, by EM. It gives its linear discriminant, and the priors."""
    belongs = special.softmax(FIRST_SHARPNESS * (scores + leaning), 1)
    count = scores.shape[1]
    for _ in range(ROUNDS):
        sizes = belongs.sum(0)
        found = (sizes + EXTRA_ROWS) / (len(scores) + EXTRA_ROWS * count) if priors is None else priors
        means = belongs.T @ scores / (sizes[:, None] + 1e-9)
        covariance = (scores.T @ scores - (sizes * means.T) @ means) / len(scores) + EXTRA_VARIANCE * np.eye(count)
        mixing = np.linalg.solve(covariance, means.T).T
        bias = np.log(found) - (mixing * means).sum(1) / 2
        belongs = special.softmax(scores @ mixing.T + bias, 1)
    return mixing, bias, found
