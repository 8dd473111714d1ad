"""Building a head in stages: a first classifier, better readers, and then the unlabelled rows."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from statistics import median_low

import numpy as np
from scipy import special

from promptopt.data.examples import Example, Splits
from promptopt.data.sameness import unseen
from promptopt.data.unlabelled import FEWEST_A_LABEL
from promptopt.errors import UserError
from promptopt.heads.cascade import with_exits
from promptopt.heads.fitting import Fitter
from promptopt.heads.head import Head
from promptopt.heads.models import HeadModels
from promptopt.heads.priors import with_priors, zero_shot_head
from promptopt.heads.pseudo_labels import PseudoLabels, stated_priors
from promptopt.heads.readers import EmbeddingReader, NgramReader, Reader
from promptopt.heads.scope import on_topic
from promptopt.heads.windows import fit_windows
from promptopt.runs.formatting import percent
from promptopt.runs.intervals import leads
from promptopt.search.budget import Budget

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
# With more labelled rows, or with a head that is right this often, the default readers are not worth their time.
MOST_ROWS = 1000
GOOD_ENOUGH = 0.99
# Self-training needs this many unlabelled rows a label, and gains nothing beyond this many labelled rows.
SELF_TRAINING_ROWS = 10
MOST_SELF_TRAINED = 400
# A label without examples gets at least this many unlabelled rows in their place.
FEWEST_STAND_INS = 2
# Under `budget.minutes`, the stages and the final evaluation may take this fraction of the time.
TIME_FRACTION = 0.75
TIMED_ROWS = 8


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
        models = ", ".join(reader.model.name for reader in head.readers if reader.model)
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
        return with_exits(head, fitter, unlabelled) if self._exits_early else head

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


class HeadStages:
    """It feeds a builder its readers and then the unlabelled rows, as far as `budget.minutes` allows.

    A stage is deterministic, so a resumed run repeats it on the outputs that the store has kept.
    """

    def __init__(self, builder: HeadBuilder, budget: Budget, tested: int, warn: Callable[[str], object]) -> None:
        """`tested` is the number of rows that the final evaluation will read."""
        self.builder = builder
        self.models = builder.models
        self._budget = budget
        self._tested = tested
        self._warn = warn
        # The seconds that each reader takes for a row, where the run has a time limit.
        self._paces: dict[Reader, float] = {}

    def run(self, inherited: Sequence[Reader], pool: PseudoLabels | None) -> Iterator[tuple[str, bool]]:
        """Yield each stage's title, and whether it made a better head. An update keeps the `inherited` readers."""
        builder = self.builder
        models = self.models
        yield "the first classifier", builder.add(*inherited) if inherited else self._first()
        if not inherited:
            if models.start and builder.settings.effort != "fast":
                yield "the task LM", self._task_lm(models.reader(models.start))
            for name, reader in sorted(models.others.items(), key=lambda item: item[1].cost):
                yield f"the reader {name}", self._other(name, reader)
        yield "the unlabelled rows", self._unlabelled(pool)

    def _first(self) -> bool:
        models = self.models
        ngrams = [NgramReader(models.slots)] if self.builder.several else []
        if models.embedder:
            try:
                return self.builder.add(self._timed(models.embedder), *ngrams)
            except UserError as error:
                if self.builder.settings.embedder != "auto" or models.start is None:
                    raise
                models.embedder = None
                self._warn(f"Going on without an embedder, which may cost accuracy. {error}")
        assert models.start is not None
        return self.builder.add(self._timed(models.reader(models.start)), *ngrams)

    def _task_lm(self, reader: Reader) -> bool:
        """A task LM that the user chose, or gave a prompt, is always read."""
        is_optional = self._has_default_readers() and self.models.settings.prompt.init is None
        return reader not in self.builder.tried and self.builder.add(self._timed(reader), optional=is_optional)

    def _other(self, name: str, reader: Reader) -> bool:
        builder = self.builder
        is_scored = builder.can_compare and not builder.several
        is_good = is_scored and builder.fitter.accuracy(builder.readers) >= GOOD_ENOUGH
        if self._has_default_readers() and builder.can_compare and (is_good or len(builder.fitter.rows) > MOST_ROWS):
            log.info("The head has enough rows to do without %s. task.effort=accurate tries it anyway.", name)
            return False
        try:
            if self._rows_in_time([]) < 0 or self._rows_in_time([self._timed(reader)]) < len(builder.unlabelled) / 2:
                self._warn(f"budget.minutes left no time for the reader {name}, which may cost accuracy.")
                return False
            is_better = builder.add(reader, optional=True)
        except UserError as error:
            if builder.settings.readers != "auto":
                raise
            self._warn(f"Going on without the reader {name}, which may cost accuracy. {error}")
            return False
        finally:
            self.models.close_others(but=builder.readers)
        if is_scored:
            verdict = "joins the head" if reader in builder.readers else "does not pay for its time"
            accuracy = percent(builder.fitter.accuracy(builder.readers))
            log.info("%s %s. Leave-one-out accuracy: %s", name, verdict, accuracy)
        return is_better

    def _unlabelled(self, pool: PseudoLabels | None) -> bool:
        builder = self.builder
        if builder.can_compare and self._budget.settings.minutes:
            room = len(pool.rows) if pool else self._rows_in_time([])
            builder.unlabelled = builder.unlabelled[: int(max(room, 0))]
        if 0 < len(builder.unlabelled) < FEWEST_A_LABEL * len(self.models.names.labels) and not builder.taught:
            wanted = f"{FEWEST_A_LABEL} a label are the least, and {10 * FEWEST_A_LABEL} are better"
            self._warn(f"{len(builder.unlabelled):,} unlabelled rows are too few to help much: {wanted}.")
        self._budget.seconds_after = self._seconds_after(builder.readers)
        return builder.use_unlabelled()

    def _has_default_readers(self) -> bool:
        settings = self.builder.settings
        return settings.readers == "auto" and settings.effort == "balanced" and bool(self.models.others)

    def _timed(self, reader: Reader) -> Reader:
        if self._budget.settings.minutes and reader.model:
            rows = [*self.builder.fitter.rows, *self.builder.unlabelled][:TIMED_ROWS]
            reader.model.load()
            started = time.monotonic()
            self.builder.fitter.windows.features(reader, rows)
            self._paces[reader] = (time.monotonic() - started) / len(rows)
        return reader

    def _rows_in_time(self, more: Sequence[Reader]) -> float:
        """Return how many unlabelled rows there is time for, once these readers too have read the labelled ones."""
        if math.isinf(self._budget.max_seconds):
            return math.inf
        readers = [*self.builder.readers, *more]
        needed = self._pace(more) * len(self.builder.fitter.rows) + self._seconds_after(readers)
        left = TIME_FRACTION * self._budget.max_seconds - self._budget.seconds - needed
        return left / (self._pace(readers) + 2 * self._task_lm_pace() + 1e-9)

    def _seconds_after(self, readers: Sequence[Reader]) -> float:
        """A classifier's head reads the test rows, and the task LM reads every labelled row under two prompts."""
        head = self._pace(readers) * self._tested if self.builder.settings.verbalizer == "fitted" else 0
        return head + 2 * self._task_lm_pace() * (self._tested + len(self.builder.fitter.rows))

    def _pace(self, readers: Sequence[Reader]) -> float:
        return sum(self._paces.get(reader, 0.0) for reader in readers)

    def _task_lm_pace(self) -> float:
        return self._pace([reader for reader in self._paces if reader.model is self.models.lm])
