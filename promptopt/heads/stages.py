"""A head is built in stages: a first classifier, better readers, and then the unlabelled rows."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from promptopt.data.examples import Splits
from promptopt.data.splitting import FEWEST_A_LABEL
from promptopt.deadline import Deadline, check_time
from promptopt.errors import UserError
from promptopt.heads.building import HeadBuilder
from promptopt.heads.fitting import Fitter
from promptopt.heads.models import HeadModels
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.heads.readers import NgramReader, Reader
from promptopt.runs.formatting import percent
from promptopt.search.sampling import balanced

log = logging.getLogger(__name__)

# With more labelled rows, or with a head that is right this often, the default readers are not worth their time.
MOST_ROWS = 1000
GOOD_ENOUGH = 0.99
# Under `budget.minutes`, each stage may take this share of the time that is left. A head that only labels the
# pool must leave more for the search.
SHARE = 0.6
SHARE_FOR_A_POOL = 0.3
TIMED_ROWS = 16
# A reader is slow if its weights times the characters that it would read exceed this, which is minutes of one core.
# It is then tried on this many rows first, or on four a label.
SLOW = 2e13
SAMPLED_ROWS = 64


class HeadStages:
    """It feeds a builder its readers and then the unlabelled rows, as far as `budget.minutes` allows.

    A stage is deterministic, so a resumed run repeats it on the outputs that the store has kept.
    """

    def __init__(
        self,
        models: HeadModels,
        splits: Splits,
        pool: PseudoLabels | None,
        deadline: Deadline,
        warn: Callable[[str], object],
    ) -> None:
        self.models = models
        self.builder = HeadBuilder(models, splits, pool)
        self._settings = models.settings.task
        self._splits = splits
        self._pool = pool
        self._deadline = deadline
        self._warn = warn
        self._share = SHARE if self._settings.verbalizer == "fitted" else SHARE_FOR_A_POOL

    def run(self, inherited: Sequence[Reader]) -> Iterator[tuple[str, bool]]:
        """Yield each stage's title, and whether it made a better head. An update keeps the `inherited` readers."""
        models = self.models
        yield "the first classifier", self.builder.add(*inherited) if inherited else self._first()
        if not inherited:
            if models.start and self._settings.effort != "fast":
                yield "the task LM", self._task_lm(models.reader(models.start))
            for name, reader in sorted(models.others.items(), key=lambda item: item[1].cost):
                yield f"the reader {name}", self._other(name, reader)
        yield "the unlabelled rows", self._unlabelled()

    def _first(self) -> bool:
        models = self.models
        if models.embedder:
            try:
                return self._start_with(models.embedder)
            except UserError as error:
                if self._settings.embedder != "auto" or models.start is None:
                    raise
                models.embedder = None
                self._warn(f"Going on without an embedder, which may cost accuracy. {error}")
        assert models.start is not None
        return self._start_with(models.reader(models.start))

    def _start_with(self, reader: Reader) -> bool:
        """Fit the first head on as many rows as there is time to read, and on one of each label at least."""
        whole = self.builder
        ngrams = [NgramReader(self.models.slots)] if whole.several else []
        labelled = balanced(whole.fitter.labelled, 0)
        # Where a label has no examples, the first head needs the unlabelled rows too.
        total = max(len(labelled), 0 if whole.can_compare else len(whole.unlabelled))

        def fitted_on(count: int) -> HeadBuilder:
            splits = self._splits
            if count < total:
                unlabelled = whole.unlabelled[: None if whole.can_compare else count]
                splits = replace(splits, train=labelled[:count], dev=[], unlabelled=unlabelled)
            builder = HeadBuilder(self.models, splits, self._pool)
            builder.add(reader, *ngrams)
            return builder

        fewest = max(2 * TIMED_ROWS, len(self._splits.labels))
        share = self._share / SHARE
        self.builder = self._deadline.as_many_as_fit("rows of the first classifier", total, fitted_on, share, fewest)
        return True

    def _task_lm(self, reader: Reader) -> bool:
        """A task LM that the user chose, or gave a prompt, joins the head whether or not it helps."""
        is_optional = self._has_default_readers() and self.models.settings.prompt.init is None
        return reader not in self.builder.tried and self._add(self.models.lm.name, reader, is_optional)

    def _other(self, name: str, reader: Reader) -> bool:
        builder = self.builder
        is_scored = builder.can_compare and not builder.several
        is_good = is_scored and builder.fitter.accuracy(builder.readers) >= GOOD_ENOUGH
        if self._has_default_readers() and builder.can_compare and (is_good or len(builder.fitter.rows) > MOST_ROWS):
            log.info("The head has enough rows to do without %s. task.effort=accurate tries it anyway.", name)
            return False
        try:
            is_better = self._add(name, reader, True)
        except UserError as error:
            if self._settings.readers != "auto":
                raise
            self._warn(f"Going on without the reader {name}, which may cost accuracy. {error}")
            return False
        finally:
            self.models.close_others(but=builder.readers)
        if is_scored and reader in builder.tried:
            verdict = "joins the head" if reader in builder.readers else "does not pay for its time"
            accuracy = percent(builder.fitter.accuracy(builder.readers))
            log.info("%s %s. Leave-one-out accuracy: %s", name, verdict, accuracy)
        return is_better

    def _add(self, name: str, reader: Reader, is_optional: bool) -> bool:
        """A sample shows first whether the reader has time for all the rows, and whether a slow one is worth it."""
        builder = self.builder
        rows = [*builder.fitter.labelled, *([] if builder.can_compare else builder.unlabelled)]
        with self._deadline.attempt(f"the reader {name}", self._share):
            if reader.model and math.isfinite(self._deadline.limit):
                reader.model.load()
                started = time.monotonic()
                builder.fitter.windows.features(reader, rows[:TIMED_ROWS])
                check_time((time.monotonic() - started) * (len(rows) / TIMED_ROWS - 1))
            if is_optional and self._fails_on_a_sample(reader):
                log.info("%s is slow on these texts, and did not help on a sample of them.", name)
                return False
            return builder.add(reader, optional=is_optional)
        return False

    def _fails_on_a_sample(self, reader: Reader) -> bool:
        builder = self.builder
        rows = builder.fitter.rows
        windows = builder.fitter.windows
        size = max(SAMPLED_ROWS, 4 * len(self._splits.labels))
        if self._settings.effort == "accurate" or not builder.can_compare or len(rows) < 2 * size:
            return False
        read = [window for row in rows for window in windows.of(row)[: windows.lm_windows]]
        if reader.cost * sum(len(text) for window in read for text in window.fields.values()) < SLOW:
            return False
        sample = Fitter(self.models.names, balanced(rows, 0)[:size], self._settings.metric, builder.several)
        sample.windows = windows
        return bool(sample.errors([*builder.readers, reader]).sum() >= sample.errors(builder.readers).sum())

    def _unlabelled(self) -> bool:
        builder = self.builder
        rows = builder.unlabelled
        if 0 < len(rows) < FEWEST_A_LABEL * len(self._splits.labels) and not builder.taught:
            wanted = f"{FEWEST_A_LABEL} a label are the least, and {10 * FEWEST_A_LABEL} are better"
            self._warn(f"{len(rows):,} unlabelled rows are too few to help much: {wanted}.")

        def read(count: int) -> int:
            for reader in builder.readers if count else ():
                builder.fitter.windows.features(reader, rows[:count])
            return count

        if builder.can_compare and math.isfinite(self._deadline.limit):
            count = self._deadline.as_many_as_fit("unlabelled rows", len(rows), read, self._share, 0)
            builder.unlabelled = rows[:count]
        return builder.use_unlabelled()

    def _has_default_readers(self) -> bool:
        return self._settings.readers == "auto" and self._settings.effort == "balanced" and bool(self.models.others)
