"""Label words are found from the data: they and their offsets imitate the labels, and any pseudo-labels."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from promptopt.data.examples import Example
from promptopt.deadline import check_time
from promptopt.heads.fitting import targets_of
from promptopt.prompts.prompt import Verbalizer

# Each label's words are picked from the likeliest words, and among those from the ones that correlate best with it.
LIKELY_WORDS = 5000
SHORTLIST = 100
MOST_WORDS = 16
OFFSET_STEPS = 5
# This much of a labelled row's probability is spread over all labels.
LABEL_SMOOTHING = 0.1


def soft_targets(rows: Sequence[Example], labels: Sequence[str]) -> np.ndarray:
    return (1 - LABEL_SMOOTHING) * targets_of(rows, labels) + LABEL_SMOOTHING / len(labels)


def distilled_verbalizer(
    logits: np.ndarray, targets: np.ndarray, labels: Sequence[str], words: Sequence[str], most: int = MOST_WORDS
) -> Verbalizer:
    """`logits` are [rows, words], and `targets` the probabilities [rows, labels] to imitate.

    The labels take turns to add the word that most lowers the cross-entropy, up to `most` each.
    A word serves one label only.
    """
    likely = np.sort(np.argsort(-logits.mean(0), kind="stable")[:LIKELY_WORDS])
    logits = special.log_softmax(logits[:, likely], 1).astype(np.float32)
    targets = targets.astype(np.float32)
    centred = logits - logits.mean(0)
    correlations = (targets - targets.mean(0)).T @ centred / (centred.std(0) + 1e-6)
    shortlists = np.argsort(-correlations, axis=1, kind="stable")
    chosen: list[list[int]] = [[] for _ in labels]
    free = np.ones(len(likely), bool)
    scores = np.empty_like(targets)
    for label, ranked in enumerate(shortlists):
        first = ranked[free[ranked]][0]
        chosen[label] = [first]
        free[first] = False
        scores[:, label] = logits[:, first]
    offsets = -scores.mean(0)
    for _ in range(most - 1):
        check_time()
        for label, ranked in enumerate(shortlists):
            options = ranked[free[ranked]][:SHORTLIST]
            # The first column is the label as it stands, and each other one has a word more.
            tried = np.column_stack([scores[:, label], np.logaddexp(scores[:, [label]], logits[:, options])])
            others = special.logsumexp(np.delete(scores + offsets, label, 1), 1, keepdims=True)
            guesses = offsets[label] + tried[:, 0].mean() - tried.mean(0)
            shifts, losses = _best_offsets(tried - others, targets[:, [label]], guesses)
            best = int(losses.argmin())
            scores[:, label] = tried[:, best]
            offsets[label] = shifts[best]
            if best:
                chosen[label].append(options[best - 1])
                free[options[best - 1]] = False
    spelled = {label: [words[index] for index in likely[own]] for label, own in zip(labels, chosen, strict=True)}
    return Verbalizer(spelled, dict(zip(labels, (offsets - offsets.mean()).tolist(), strict=True)))


def _best_offsets(leads: np.ndarray, wanted: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column of one label's leads over the others, the best offset by Newton's method, and the loss there."""
    for _ in range(OFFSET_STEPS):
        shares = special.expit(leads + offsets)
        offsets = offsets + ((wanted - shares).sum(0) / ((shares * (1 - shares)).sum(0) + 1e-6)).clip(-1, 1)
    return offsets, (np.logaddexp(0, leads + offsets) - wanted * (leads + offsets)).sum(0)
