"""Fitting the early exits of a head, by which its later readers see only the rows that are in doubt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, permutations
from typing import NamedTuple

import numpy as np
from scipy import special

from promptopt.heads import ridge
from promptopt.heads.head import Exit, Head
from promptopt.heads.readers import Reader

# Fewer rows than this cannot show where an exit starts to go wrong.
FEWEST_ROWS = 64
# Thresholds fit their own rows too well. So for n rows, each exit gives up this many n-ths of its least sure ones.
CAUTION = 16
# This many of a head's last readers are tried in every order.
REORDERED = 3
# What losing a row's label may be worth, where the time of all the readers on one row is 1.
PRICES = np.geomspace(1000, 0.1, 80)


class Plan(NamedTuple):
    """For each exit the confidence from which it answers, and the time and the loss of a row that follow."""

    time: float
    loss: float
    thresholds: list[float]


def with_exits(
    head: Head, features: Sequence[np.ndarray], scores: np.ndarray, characters: float, allowed: float, fixed: int = 0
) -> Head:
    """Return the head with the order of readers and the exits that are fastest, within an `allowed` loss of accuracy.

    `features` are each reader's and `scores` are the head's, for rows of about this many `characters`. The first
    `fixed` readers keep their places.
    """
    steps = list(head.steps())
    if len(steps) < 2 or len(scores) < FEWEST_ROWS:
        return head
    scores = scores - scores.mean(1, keepdims=True)
    wanted = special.softmax(scores, 1)
    all_features = np.hstack(features)
    all_weights = np.hstack(head.weights)
    # Each step's features estimate the scores alone, and an exit stacks the estimates of the steps before it.
    alone = {step: ridge.regress(all_features[:, own], all_weights[:, own], scores) for step, own in steps}
    times = {step: step.time(characters) for step in alone}

    @cache
    def estimate(before: tuple[Reader, ...]) -> tuple[Exit, np.ndarray, np.ndarray]:
        fits = [alone[step] for step in before]
        estimates = np.hstack([fit.held_out for fit in fits])
        stacked = ridge.regress(estimates, np.zeros((scores.shape[1], estimates.shape[1])), scores)
        mixing = np.hsplit(stacked.weights, len(fits))
        weights = np.hstack([own @ fit.weights for own, fit in zip(mixing, fits, strict=True)])
        bias = stacked.bias + stacked.weights @ np.hstack([fit.bias for fit in fits])
        confidence = special.softmax(stacked.held_out, 1).max(1)
        return Exit(weights, bias, 1.0), confidence, expected_losses(wanted, stacked.held_out.argmax(1))

    def planned(order: list[int]) -> tuple[float, Head]:
        ordered = replace(head, readers=[head.readers[i] for i in order], weights=[head.weights[i] for i in order])
        own = [step for step, _ in ordered.steps()]
        exits, confidences, losses = zip(*map(estimate, accumulate((step,) for step in own[:-1])), strict=True)
        plan = best_plan(confidences, losses, np.array([times[step] for step in own]), allowed)
        kept = [
            replace(each, threshold=float(np.quantile(confidence[is_sure], CAUTION / len(scores))))
            for each, confidence, threshold in zip(exits, confidences, plan.thresholds, strict=True)
            if (is_sure := confidence >= threshold).any()
        ]
        return plan.time, replace(ordered, exits=kept)

    places = list(range(len(head.readers)))
    fixed = max(fixed, len(places) - REORDERED)
    plans = [planned([*places[:fixed], *last]) for last in permutations(places[fixed:])]
    return min(plans, key=lambda each: each[0])[1]


def expected_losses(probabilities: np.ndarray, said: np.ndarray) -> np.ndarray:
    """Return how much less likely each row's `said` label is than its best. A rare one counts more, as in macro-F1."""
    rows = np.arange(len(said))
    best = probabilities.argmax(1)
    rarity = 1 / (probabilities.shape[1] * probabilities.mean(0) + 1e-9)
    weights = np.maximum(1, (rarity[best] + rarity[said]) / 2)
    return np.asarray(weights * (probabilities[rows, best] - probabilities[rows, said]))


def best_plan(
    confidences: Sequence[np.ndarray], losses: Sequence[np.ndarray], times: np.ndarray, allowed: float
) -> Plan:
    """Return the fastest plan within the `allowed` loss. Each step takes its time, and all but the last have an exit.

    At a given price of a loss, the best thresholds follow from the last exit backwards.
    """
    times = times / (times.sum() + 1e-9)
    orders = [np.argsort(-confidence, kind="stable") for confidence in confidences]
    plans = [Plan(1.0, 0.0, [np.inf] * len(orders))]
    for price in PRICES:
        # These are what each row takes and loses if it goes on past the exit in hand.
        time = np.full(len(orders[0]), times[-1])
        loss = np.zeros(len(time))
        thresholds: list[float] = []
        for place, order in reversed(list(enumerate(orders))):
            gains = np.cumsum((time + price * (loss - losses[place]))[order])
            thresholds.insert(0, confidences[place][order[gains.argmax()]] if gains.max() > 0 else np.inf)
            stops = confidences[place] >= thresholds[0]
            time = times[place] + np.where(stops, 0, time)
            loss = np.where(stops, losses[place], loss)
        plans.append(Plan(time.mean(), loss.mean(), thresholds))
    return min(plan for plan in plans if plan.loss <= allowed)
