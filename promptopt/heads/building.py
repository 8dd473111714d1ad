"""Building a head: which readers it keeps, and what it learns from the unlabelled rows."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from statistics import median_low

import numpy as np
from scipy import special

from promptopt.data.examples import Example, Splits
from promptopt.data.sameness import unseen
from promptopt.heads.cascade import with_exits
from promptopt.heads.fitting import Fitter
from promptopt.heads.head import Head
from promptopt.heads.models import HeadModels
from promptopt.heads.priors import with_priors, zero_shot_head
from promptopt.heads.pseudo_labels import PseudoLabels, stated_priors
from promptopt.heads.readers import EmbeddingReader, Reader
from promptopt.heads.scope import on_topic
from promptopt.heads.windows import fit_windows
from promptopt.runs.intervals import leads

log = logging.getLogger(__name__)

UNLABELLED_ROWS = 400
# The class priors are estimated only if this fraction of the unlabelled rows is like the labelled ones.
ON_TOPIC = 0.75
# For each embedder's worth of time that it adds, a reader must lower the held-out error by this fraction.
PRICE = 0.003
EMBEDDER_SIZE = 85e6
# Fewer rows than this cannot show so small a gain, and the price falls with them.
PRICED_ROWS = 64
# Both are in standard errors.
DOUBT = 1.0
CLEARLY_WEAKER = 3.0
# Self-training needs this many unlabelled rows a label, and gains nothing beyond this many labelled rows.
SELF_TRAINING_ROWS = 10
MOST_SELF_TRAINED = 400
# A label without examples gets at least this many unlabelled rows in their place.
FEWEST_STAND_INS = 2
# All the exits together may be expected to lose this much accuracy or macro-F1.
ALLOWED_LOSS = 0.0075


class HeadBuilder:
    """It holds the best head so far, and chooses its readers by leave-one-out."""

    head: Head

    def __init__(self, models: HeadModels, splits: Splits, pool: PseudoLabels | None = None) -> None:
        """If the pool's labels are a teacher's, the head imitates them."""
        self.models = models
        self.settings = models.settings.task
        self.several = self.settings.kind == "multilabel"
        self.taught = pool if pool and pool.from_teacher else None
        self.fitter = Fitter(models.names, [*splits.train, *splits.dev], self.settings.metric, self.several)
        # `eval` may be given test rows that the run had among its unlabelled ones.
        self.unlabelled = unseen(splits.unlabelled, splits.test)[:UNLABELLED_ROWS]
        self.tried: list[Reader] = []
        self.readers: list[Reader] = []
        self._optional: set[Reader] = set()
        self._uses_unlabelled = False
        self._estimates_priors = self.settings.shares == "auto"
        # A head that merely labels the pool needs no exits, and only test rows can say what they cost.
        has_exits = self.settings.verbalizer == "fitted" and self.settings.effort != "accurate"
        self._exits_early = bool(splits.test) and has_exits
        self._sizes = Counter(label for row in self.fitter.rows for label in row.labels)
        self._missing = [] if self.several else [label for label in splits.labels if label not in self._sizes]

    @property
    def can_compare(self) -> bool:
        """Leave-one-out needs examples of every label."""
        return not (self._missing or self.taught)

    def add(self, *readers: Reader, optional: bool = False) -> bool:
        """Return whether the head changed. Optional readers that do not pay for their time go, the dearest first."""
        if not self.tried:
            embedder = next((each for each in readers if isinstance(each, EmbeddingReader)), None)
            self.fitter.windows = fit_windows(embedder, self.fitter.rows, self.unlabelled, self.settings.effort)
        self._optional |= set(readers if optional else ())
        tried = kept = [*self.tried, *readers]
        for reader in reversed(tried) if self.can_compare else ():
            rest = [each for each in kept if each != reader]
            if reader in self._optional and rest and self._costs_more_than_it_gains(reader, kept, rest):
                kept = rest
        changed = kept != self.readers
        if changed:
            self.head = self.fit(kept)
            self.readers = kept
        self.tried = tried
        return changed

    def use_unlabelled(self) -> bool:
        """Return whether the unlabelled rows changed the head."""
        before = self.head
        self._uses_unlabelled = True
        if self.can_compare and self.unlabelled:
            kept = on_topic(self.head, self.fitter.rows, self.unlabelled)
            if left_out := len(self.unlabelled) - len(kept):
                log.info("Left out %d of %d unlabelled rows, as unlike the others.", left_out, len(self.unlabelled))
            # Where many rows are plainly about something else, some of the others are too.
            self._estimates_priors &= len(kept) >= ON_TOPIC * len(self.unlabelled)
            self.unlabelled = kept
            self.head = self.fit(self.readers)
        return (self.head.pseudo_labelled, self.head.priors_source) != (before.pseudo_labelled, before.priors_source)

    def pseudo_labels(self, head: Head) -> PseudoLabels:
        models = ", ".join(model.name for model in head.models)
        probabilities = special.softmax(replace(head, exits=()).scores(self.unlabelled), 1)
        return PseudoLabels(self.unlabelled, self.models.names.labels, probabilities, f"a head over {models}")

    def with_rows(self, more: Sequence[Example]) -> "HeadBuilder":
        """Return a copy whose head has learned from these rows too."""
        other = copy(self)
        other.fitter = self.fitter.with_rows(more)
        other.head = other.fit(self.readers)
        return other

    def fit(self, readers: Sequence[Reader]) -> Head:
        names = self.models.names
        priors = stated_priors(self.settings, names.labels)
        fitter = self.fitter
        if self.taught:
            head = fitter.student(readers, self.taught)
            found = self.taught.probabilities.mean(0).clip(1e-6)
            if priors is None:
                return replace(head, priors=found, priors_source="teacher")
            return replace(head.rescaled(1.0, np.log(priors / found)), priors=priors, priors_source="given")
        if self._missing:
            head = zero_shot_head(readers, fitter.windows, names, self.unlabelled, priors)
            if not fitter.rows:
                return head
            usual_size = median_low(self._sizes.values())
            stand_ins = self.pseudo_labels(head).stand_ins(self._missing, FEWEST_STAND_INS, usual_size)
            fitter = fitter.with_rows(stand_ins)
            return with_priors(replace(fitter.fit(readers), pseudo_labelled=len(stand_ins)), fitter, priors, ())
        unlabelled = self.unlabelled if self._uses_unlabelled else []
        is_enough = len(unlabelled) >= SELF_TRAINING_ROWS * len(names.labels)
        trains = is_enough and len(fitter.rows) <= MOST_SELF_TRAINED and fitter.targets.sum(0).min() > 1
        head = (trains and fitter.self_trained(readers, unlabelled)) or fitter.fit(readers)
        if self.several:
            return head
        head = with_priors(head, fitter, priors, unlabelled if self._estimates_priors else ())
        if not self._exits_early:
            return head
        # The head has all but memorised its labelled rows, so only their held-out scores are like those of new rows.
        rows = [*fitter.rows, *unlabelled]
        features = [fitter.features(reader, unlabelled) for reader in readers]
        characters = float(np.mean([row.size for row in rows]))
        return with_exits(head, features, head.honest_scores(rows, "train"), characters, ALLOWED_LOSS)

    def accuracies(self) -> Mapping[str, float]:
        """Return the leave-one-out accuracy of each model that was tried, when it reads alone."""
        tried = self.tried if self.can_compare and not self.several else []
        return {reader.model.name: self.fitter.accuracy([reader]) for reader in tried if reader.model}

    def _costs_more_than_it_gains(self, reader: Reader, kept: Sequence[Reader], rest: Sequence[Reader]) -> bool:
        """A few rows often understate a reader, so it gets the benefit of the doubt unless it is weak alone."""
        without = self.fitter.errors(rest)
        doubt = 0.0 if leads(self.fitter.errors([reader]) - without, CLEARLY_WEAKER) else DOUBT
        price = PRICE * min(1.0, len(self.fitter.rows) / PRICED_ROWS) * reader.cost / EMBEDDER_SIZE
        if self.settings.effort == "accurate":
            price = 0.0
        return leads(self.fitter.errors(kept) - (1 - price) * without, doubt)
