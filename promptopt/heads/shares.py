"""The labels' shares in use, which often differ from those among the labelled rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special, stats

from promptopt.data.examples import Example
from promptopt.data.sameness import text_key
from promptopt.heads.fitting import Fitter
from promptopt.heads.head import Head

# The chance of finding other shares where there are none.
FALSE_ALARM = 0.02
ROUNDS, EXTRA_ROWS = 50, 10


def with_shares(head: Head, fitter: Fitter, given: np.ndarray | None, unlabelled: Sequence[Example]) -> Head:
    """The head with its bias moved to the `given` shares, or else to those that the unlabelled rows clearly show."""
    held_out = special.softmax([head.held_out[text_key(row)] for row in fitter.rows], 1)
    labelled, assumed = fitter.targets.mean(0), held_out.mean(0).clip(1e-6)
    shares, source = given, "given"
    if given is None and len(unlabelled) > 1:
        found = special.softmax(head.scores(unlabelled), 1)
        shares, source = _estimated(found, assumed) if _differ(found, held_out, fitter.targets) else None, "estimated"
    if shares is None:
        return replace(head, shares=labelled)
    return replace(head.rescaled(1.0, np.log(shares / assumed)), shares=shares, shares_source=source)


def _differ(found: np.ndarray, held_out: np.ndarray, targets: np.ndarray) -> bool:
    """Whether some label's mean probability differs between the unlabelled rows and the labelled ones."""
    within = held_out - targets @ (targets.T @ held_out / targets.sum(0).clip(1)[:, None])
    error = np.sqrt(found.var(0) / len(found) + within.var(0) / len(held_out)) + 1e-9
    return bool((np.abs(found.mean(0) - held_out.mean(0)) / error).max() > stats.norm.isf(FALSE_ALARM / len(error)))


def _estimated(found: np.ndarray, assumed: np.ndarray) -> np.ndarray:
    """By EM (Saerens et al. 2002), drawn a little towards the shares that the head assumes."""
    shares, extra = assumed, EXTRA_ROWS * len(assumed) * assumed
    for _ in range(ROUNDS):
        adjusted = found * shares / assumed
        counts = (adjusted / adjusted.sum(1, keepdims=True)).sum(0) + extra
        shares = counts / counts.sum()
    return shares
