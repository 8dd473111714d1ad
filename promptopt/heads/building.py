"""Choosing a head's readers by leave-one-out."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from statistics import median_low

import numpy as np
from scipy import special

from promptopt.data.examples import Example, Splits
from promptopt.data.sameness import unseen
from promptopt.heads.fitting import Fitter
from promptopt.heads.head import Head
from promptopt.heads.panel import Panel
from promptopt.heads.readers import EmbeddingReader, Reader
from promptopt.heads.scope import on_topic
from promptopt.heads.shares import with_shares
from promptopt.heads.windows import fit_windows
from promptopt.heads.zero_shot import zero_shot_head
from promptopt.runs.intervals import leads
from promptopt.search.pool import Pool
from promptopt.settings import TaskSettings

UNLABELLED_ROWS = 400
# The class priors are estimated only if this share of the unlabelled rows is like the labelled ones.
ON_TOPIC_SHARE = 0.75
# For each embedder's worth of time that it adds to a prediction, a reader must lower the held-out error by this share.
# Fewer rows than the second number cannot show so small a gain, and the price falls with them.
PRICE, PRICED_ROWS = 0.003, 64
EMBEDDER_SIZE = 85e6
# Both are in standard errors.
DOUBT, CLEARLY_WEAKER = 1.0, 3.0
# Self-training needs this many unlabelled rows a label, and gains nothing beyond this many labelled rows.
SELF_TRAINING_ROWS, MOST_SELF_TRAINED = 10, 400
# A label without examples gets at least this many unlabelled rows in their place.
FEWEST_STAND_INS = 2


class HeadBuilder:
    """It holds the best head so far. Each method that returns True has made a better one."""

    head: Head

    def __init__(self, panel: Panel, splits: Splits, task: TaskSettings, taught: Pool | None = None) -> None:
        """With `taught`, the head imitates a teacher."""
        self.panel, self.task, self.taught, self.several = panel, task, taught, task.kind == "multilabel"
        self.fitter = Fitter(panel.names, [*splits.train, *splits.dev], task.metric, self.several)
        # `eval` may be given test rows that the run had among its unlabelled ones.
        self.unlabelled = unseen(splits.unlabelled, splits.test)[:UNLABELLED_ROWS]
        self._estimates_priors = task.shares == "auto"
        self.tried: list[Reader] = []
        self.readers: list[Reader] = []
        self._optional: set[Reader] = set()
        self._uses_unlabelled = False
        sizes = Counter(label for row in self.fitter.rows for label in row.labels)
        self._missing = [] if self.several else [label for label in panel.names.labels if label not in sizes]
        self._usual_size = median_low(sizes.values()) if sizes else 0

    @property
    def can_compare(self) -> bool:
        """Leave-one-out needs examples of every label."""
        return not (self._missing or self.taught)

    def add(self, *readers: Reader, optional: bool = False) -> bool:
        """The optional readers that do not pay for their time are left out, the dearest first."""
        tried, self._optional = [*self.tried, *readers], self._optional | set(readers if optional else ())
        if not self.tried:
            embedder = next((each for each in readers if isinstance(each, EmbeddingReader)), None)
            self.fitter.windows = fit_windows(embedder, self.fitter.rows, self.unlabelled, self.task.effort)
        kept = list(tried)
        for reader in reversed(tried) if self.can_compare else ():
            rest = [each for each in kept if each != reader]
            if reader in self._optional and rest and self._costs_more_than_it_gains(reader, kept, rest):
                kept = rest
        changed = kept != self.readers
        if changed:
            self.head, self.readers = self._fitted(kept), kept
        self.tried = tried
        return changed

    def use_unlabelled(self) -> bool:
        before, self._uses_unlabelled = self.head, True
        if self.can_compare:
            kept = on_topic(self.head, self.fitter.rows, self.unlabelled)
            # Where many rows are plainly about something else, some of the others are too.
            self._estimates_priors &= len(kept) >= ON_TOPIC_SHARE * len(self.unlabelled)
            self.unlabelled = kept
            self.head = self._fitted(self.readers)
        return self.head.guessed_rows != before.guessed_rows or self.head.shares_source != before.shares_source

    def pool(self, head: Head | None = None) -> Pool:
        head = head or self.head
        models = ", ".join(reader.model.name for reader in head.readers if reader.model)
        probabilities = special.softmax(head.scores(self.unlabelled), 1)
        return Pool(self.unlabelled, self.panel.names.labels, probabilities, f"a head over {models}")

    def snapshot(self) -> "HeadBuilder":
        """A copy that later stages leave as it is."""
        return copy(self)

    def swapped(self, reader: Reader) -> "HeadBuilder":
        """A copy in which this reader takes the place of the one with the same model."""
        other = copy(self)
        other.readers = [reader if each.model is reader.model else each for each in self.readers]
        if reader not in other.readers:
            other.readers.append(reader)
        if other.readers != self.readers:
            other.head = other._fitted(other.readers)
        return other

    def is_beaten_with(self, reader: Reader, errors: float) -> bool:
        """Whether that swap lowers the held-out error by more than this many standard errors."""
        others = [each for each in self.readers if each.model is not reader.model]
        if not self.can_compare or reader in self.readers:
            return False
        now, then = (self.fitter.errors(each) for each in (self.readers, [*others, reader]))
        return leads(now - then, errors)

    def with_rows(self, more: Sequence[Example]) -> "HeadBuilder":
        """A copy whose head has learned from these rows too."""
        other = copy(self)
        other.fitter = self._fitter(more)
        other.head = other._fitted(self.readers)
        return other

    def _fitted(self, readers: Sequence[Reader]) -> Head:
        shares, fitter = self.panel.plan.shares, self.fitter
        if self.taught:
            head = fitter.student(readers, self.taught)
            found = self.taught.probabilities.mean(0).clip(1e-6)
            if shares is None:
                return replace(head, shares=found, shares_source="teacher")
            return replace(head.rescaled(1.0, np.log(shares / found)), shares=shares, shares_source="given")
        if self._missing:
            head = zero_shot_head(readers, fitter.windows, self.panel.names, self.unlabelled, shares)
            if not fitter.rows:
                return head
            stand_ins = self.pool(head).stand_ins(self._missing, FEWEST_STAND_INS, self._usual_size)
            fitter = self._fitter(stand_ins)
            return with_shares(replace(fitter.fit(readers), guessed_rows=len(stand_ins)), fitter, shares, ())
        unlabelled = self.unlabelled if self._uses_unlabelled else []
        enough = len(unlabelled) >= SELF_TRAINING_ROWS * len(self.panel.names.labels)
        trains = enough and len(fitter.rows) <= MOST_SELF_TRAINED and fitter.targets.sum(0).min() > 1
        head = (trains and fitter.self_trained(readers, unlabelled)) or fitter.fit(readers)
        if self.several:
            return head
        return with_shares(head, fitter, shares, unlabelled if self._estimates_priors else ())

    def _fitter(self, more: Sequence[Example]) -> Fitter:
        fitter = Fitter(self.panel.names, [*self.fitter.labelled, *more], self.task.metric, self.several)
        fitter.windows = self.fitter.windows
        return fitter

    def _costs_more_than_it_gains(self, reader: Reader, kept: Sequence[Reader], rest: Sequence[Reader]) -> bool:
        """A few rows often understate a reader, so it gets the benefit of the doubt unless it is weak alone."""
        alone, now, without = (self.fitter.errors(each) for each in ([reader], kept, rest))
        doubt = 0.0 if leads(alone - without, CLEARLY_WEAKER) else DOUBT
        return leads(now - (1 - self._price(reader)) * without, doubt)

    def _price(self, reader: Reader) -> float:
        if self.task.effort == "accurate":
            return 0.0
        return PRICE * min(1.0, len(self.fitter.rows) / PRICED_ROWS) * reader.cost / EMBEDDER_SIZE
