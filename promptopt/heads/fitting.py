"""Fitting heads to labelled rows, and to the pseudo-labels of unlabelled ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from promptopt.data.examples import Example
from promptopt.data.sameness import copy_groups, text_key
from promptopt.heads import calibration, ridge
from promptopt.heads.head import Head
from promptopt.heads.names import Names
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.heads.readers import Reader
from promptopt.heads.windows import Windows

# Self-training adds this share of the unlabelled rows, and is judged by cross-validation in this many folds.
SURER = 0.5
FOLDS = 8


def targets_of(rows: Sequence[Example], labels: Sequence[str]) -> np.ndarray:
    """[rows, labels], of 0 and 1."""
    found = [[label in own for label in labels] for own in (row.labels for row in rows)]
    return np.array(found, float).reshape(len(rows), len(labels))


class Fitter:
    """It fits heads over any readers, on the same labelled rows."""

    def __init__(self, names: Names, rows: Sequence[Example], metric: str, several: bool) -> None:
        self.names = names
        self.labelled = list({(text_key(row), *row.labels): row for row in rows}.values())
        # Leave-one-out would score a row with its copies still in the fit, so each group of them becomes its mean.
        groups = defaultdict(list)
        for index, (group, row) in enumerate(zip(copy_groups(self.labelled), self.labelled, strict=True)):
            groups[group, *row.labels].append(index)
        self._groups = list(groups.values())
        # The first row of each group.
        self.rows = [self.labelled[group[0]] for group in self._groups]
        self.targets = targets_of(self.rows, names.labels)
        self.windows = Windows()
        self._metric = metric
        self._several = several
        self._fits: dict[Reader, ridge.Fit] = {}

    def with_rows(self, more: Sequence[Example]) -> "Fitter":
        fitter = Fitter(self.names, [*self.labelled, *more], self._metric, self._several)
        fitter.windows = self.windows
        return fitter

    def features(self, reader: Reader, more: Sequence[Example] = ()) -> np.ndarray:
        """Return [rows, width] for each group of labelled rows, and then for each row of `more`."""
        found = self.windows.features(reader.for_fitting(self.rows), [*self.labelled, *more])
        return np.vstack([*(found[group].mean(0) for group in self._groups), found[len(self.labelled) :]])

    def errors(self, readers: Sequence[Reader]) -> np.ndarray:
        """Each row's squared error in a fit without it."""
        return np.asarray(np.square(self._plain(readers)[1] - self.targets).sum(1))

    def accuracy(self, readers: Sequence[Reader]) -> float:
        """By leave-one-out: how often a row has its likeliest label."""
        return float(np.take_along_axis(self.targets, self._plain(readers)[1].argmax(1)[:, None], 1).mean())

    def fit(self, readers: Sequence[Reader]) -> Head:
        return self._calibrated(*self._plain(readers))

    def student(self, readers: Sequence[Reader], pool: PseudoLabels) -> Head:
        """A head that imitates the pool's probabilities, and is as sure as they are."""
        targets = np.vstack([self.targets, pool.probabilities])
        fits = [ridge.regress(self.features(each, pool.rows), each.prior(self.names), targets) for each in readers]
        head, held_out = _stacked(readers, fits, targets, self.windows, self._stacking(readers, fits, targets))
        head = replace(head, held_out=self._by_text(held_out), pseudo_labelled=len(pool.rows))
        return head.rescaled(calibration.sharpness(held_out[len(self.rows) :], pool.probabilities), 0.0)

    def self_trained(self, readers: Sequence[Reader], unlabelled: Sequence[Example]) -> Head | None:
        """The head that has also learned from its own surer guesses, if that is the better on held-out rows.

        Each fold guesses anew, so that no row's label reaches its own score through a guess.
        """
        fits = [self._fit(each) for each in readers]
        stacking = self._stacking(readers, fits, self.targets)
        features = [self.features(each, unlabelled) for each in readers]
        count = len(self.rows)

        def refit(places: np.ndarray, targets: np.ndarray) -> tuple[Head, np.ndarray]:
            again = [
                ridge.regress(own[places], reader.prior(self.names), targets, [fit.penalty])
                for reader, own, fit in zip(readers, features, fits, strict=True)
            ]
            head, _ = _stacked(readers, again, targets, self.windows, stacking)
            return head, sum(own @ weights.T for own, weights in zip(features, head.weights, strict=True)) + head.bias

        def both(places: np.ndarray) -> tuple[np.ndarray, np.ndarray, Head]:
            _, before = refit(places, self.targets[places])
            pool = PseudoLabels(unlabelled, self.names.labels, special.softmax(before[count:], 1))
            kept = np.array(pool.surer_places(SURER), int)
            guesses = np.eye(len(self.names.labels))[pool.probabilities[kept].argmax(1)]
            head, after = refit(np.append(places, count + kept), np.vstack([self.targets[places], guesses]))
            return before[:count], after[:count], replace(head, pseudo_labelled=len(kept))

        folds = np.argsort(np.argsort(self.targets.argmax(1), kind="stable")) % FOLDS
        held_out = np.empty((2, *self.targets.shape))
        for fold in np.unique(folds):
            held_out[:, folds == fold] = np.stack(both(np.flatnonzero(folds != fold))[:2])[:, folds == fold]
        before, after = (
            calibration.log_loss(calibration.sharpness(each, self.targets) * each, self.targets) for each in held_out
        )
        return self._calibrated(both(np.arange(count))[2], held_out[1]) if after.sum() < before.sum() else None

    def _plain(self, readers: Sequence[Reader]) -> tuple[Head, np.ndarray]:
        fits = [self._fit(each) for each in readers]
        return _stacked(readers, fits, self.targets, self.windows, self._stacking(readers, fits, self.targets))

    def _stacking(self, readers: Sequence[Reader], fits: Sequence[ridge.Fit], targets: np.ndarray) -> np.ndarray:
        """A reader that was asked a real question is expected to count for more than the others."""
        trust = np.maximum([reader.trust(self.names) for reader in readers], 1.0)
        return ridge.stacking_weights(fits, targets, trust / trust.sum())

    def _fit(self, reader: Reader) -> ridge.Fit:
        if reader not in self._fits:
            self._fits[reader] = ridge.regress(self.features(reader), reader.prior(self.names), self.targets)
        return self._fits[reader]

    def _calibrated(self, head: Head, held_out: np.ndarray) -> Head:
        calibrate = calibration.for_several_labels if self._several else calibration.for_one_label
        slopes, shift, threshold = calibrate(held_out, self.targets, self._metric)
        return replace(head, held_out=self._by_text(held_out), threshold=threshold).rescaled(slopes, shift)

    def _by_text(self, held_out: np.ndarray) -> dict[tuple[str, ...], np.ndarray]:
        by_group = zip(self._groups, held_out, strict=False)
        return {text_key(self.labelled[index]): scores for group, scores in by_group for index in group}


def _stacked(
    readers: Sequence[Reader], fits: Sequence[ridge.Fit], targets: np.ndarray, windows: Windows, stacking: np.ndarray
) -> tuple[Head, np.ndarray]:
    """The weighted sum of the readers' fits, and its held-out estimates."""
    rest = (1 - stacking.sum()) * targets.mean(0)
    weights = [weight * fit.weights for weight, fit in zip(stacking, fits, strict=True)]
    bias = stacking @ [fit.bias for fit in fits]
    held_out = np.tensordot(stacking, [fit.held_out for fit in fits], 1)
    return Head(tuple(readers), weights, bias + rest, windows), held_out + rest
