"""The stages that build a head: a first classifier, better readings, and the unlabelled rows."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from promptopt.data.unlabelled import FEWEST_A_LABEL
from promptopt.errors import UserError
from promptopt.heads.building import HeadBuilder
from promptopt.heads.exporting import inherited_readers
from promptopt.heads.panel import Panel
from promptopt.heads.readers import NgramReader, Reader
from promptopt.predictor import Predictor
from promptopt.runs.formatting import percent
from promptopt.search.context import Context
from promptopt.search.stages import Stage

log = logging.getLogger(__name__)

# With more labelled rows, or with a head that is right this often, the default readers are not worth their time.
MOST_ROWS, GOOD_ENOUGH = 1000, 0.99
# Under `budget.minutes`, the stages and the final evaluation may take this share of the time.
TIME_SHARE, TIMED_ROWS = 0.75, 8


class HeadStages:
    """`offer` makes a predictor of the builder's head. Without one, the head only labels the pool."""

    def __init__(
        self, context: Context, builder: HeadBuilder, offer: Callable[[], Predictor] | None, reads_task_lm: bool
    ) -> None:
        self.context, self.builder, self.panel, self._offer = context, builder, builder.panel, offer
        self._reads_task_lm = reads_task_lm
        # The seconds that each reader takes for a row, where the run has a time limit.
        self._paces: dict[Reader, float] = {}

    def stages(self) -> list[Stage]:
        steps: dict[str, Callable[[], bool]] = {"the first classifier": self._first}
        if not self.context.parent:
            if self._reads_task_lm and self.builder.task.effort != "fast":
                steps["the task LM"] = self._task_lm
            steps |= {f"the reader {name}": partial(self._other, index) for index, name in enumerate(self._names())}
        steps["the unlabelled rows"] = self._unlabelled
        return [Stage(title, partial(self._run, step)) for title, step in steps.items()]

    def _run(self, step: Callable[[], bool]) -> Predictor | None:
        return self._offer() if step() and self._offer else None

    def _names(self) -> list[str]:
        return [reader.model.name for reader in self.panel.others() if reader.model]

    def _first(self) -> bool:
        builder, panel, parent = self.builder, self.panel, self.context.parent
        if parent and parent.head:
            return builder.add(*inherited_readers(parent, panel))
        ngrams = [NgramReader(panel.slots)] if builder.several else []
        if panel.embedder:
            try:
                return builder.add(self._timed(panel.embedder), *ngrams)
            except UserError as error:
                if builder.task.embedder != "auto" or not self._reads_task_lm:
                    raise
                panel.embedder = None
                self.context.warn(f"Going on without an embedder, which may cost accuracy. {error}")
        return builder.add(self._timed(panel.task_lm(panel.plan.start)), *ngrams)

    def _task_lm(self) -> bool:
        """A task LM that the user chose, or gave a prompt, is always read."""
        builder, plan = self.builder, self.panel.plan
        if (reader := self.panel.task_lm(plan.start)) in builder.tried:
            return False
        optional = bool(plan.by_default and plan.others) and self.context.settings.prompt.init is None
        return builder.add(self._timed(reader), optional=optional and builder.task.effort == "balanced")

    def _other(self, index: int) -> bool:
        builder, reader = self.builder, self.panel.others()[index]
        assert reader.model is not None
        name, may_skip = reader.model.name, self.panel.plan.by_default and builder.task.effort == "balanced"
        if may_skip and builder.can_compare and (len(builder.fitter.rows) > MOST_ROWS or self._is_good_enough()):
            log.info("The head has enough rows to do without %s. task.effort=accurate tries it anyway.", name)
            return False
        try:
            if self._rows_in_time([]) < 0 or self._rows_in_time([self._timed(reader)]) < len(builder.unlabelled) / 2:
                self.context.warn(f"budget.minutes left no time for the reader {name}, which may cost accuracy.")
                return False
            better = builder.add(reader, optional=True)
        except UserError as error:
            if not self.panel.plan.by_default:
                raise
            self.context.warn(f"Going on without the reader {name}, which may cost accuracy. {error}")
            return False
        finally:
            self.panel.keep_loaded(builder.readers)
        if builder.can_compare and not builder.several:
            verdict = "joins the head" if reader in builder.readers else "does not pay for its time"
            accuracy = percent(builder.fitter.accuracy(builder.readers))
            log.info("%s %s. Leave-one-out accuracy: %s", name, verdict, accuracy)
        return better

    def _unlabelled(self) -> bool:
        builder, context, better = self.builder, self.context, False
        if builder.can_compare:
            room = self._rows_in_time([])
            if context.pool and context.settings.budget.minutes:
                room = len(context.pool.rows)
            builder.unlabelled = builder.unlabelled[: int(min(max(room, 0), len(builder.unlabelled)))]
        if builder.unlabelled and not builder.taught:
            read = len(builder.unlabelled)
            better = builder.use_unlabelled()
            if left_out := read - len(builder.unlabelled):
                log.info("Left out %d of %d unlabelled rows, as unlike the labelled ones.", left_out, read)
            if builder.unlabelled:
                context.pool = context.pool or builder.pool()
            if len(builder.unlabelled) < FEWEST_A_LABEL * len(self.panel.names.labels):
                wanted = f"{FEWEST_A_LABEL} a label are the least, and {10 * FEWEST_A_LABEL} are better"
                context.warn(f"{len(builder.unlabelled):,} unlabelled rows are too few to help much: {wanted}.")
        context.budget.seconds_after = self._seconds_after(builder.readers)
        self.panel.keep_loaded(())
        return better

    def _is_good_enough(self) -> bool:
        builder = self.builder
        return not builder.several and builder.fitter.accuracy(builder.readers) >= GOOD_ENOUGH

    def _timed(self, reader: Reader) -> Reader:
        if self.context.settings.budget.minutes and reader.model:
            rows = [*self.builder.fitter.rows, *self.builder.unlabelled][:TIMED_ROWS]
            reader.model()
            started = time.monotonic()
            self.builder.fitter.windows.features(reader, rows)
            self._paces[reader] = (time.monotonic() - started) / len(rows)
        return reader

    def _rows_in_time(self, more: Sequence[Reader]) -> float:
        """How many unlabelled rows there is time for, once these readers too have read the labelled ones."""
        budget, readers = self.context.budget, [*self.builder.readers, *more]
        if math.isinf(budget.max_seconds):
            return math.inf
        labelled = sum(self._paces[reader] for reader in more) * len(self.builder.fitter.rows)
        left = TIME_SHARE * budget.max_seconds - budget.seconds - labelled - self._seconds_after(readers)
        return left / (sum(self._paces.get(reader, 0.0) for reader in readers) + 2 * self._task_lm_pace() + 1e-9)

    def _seconds_after(self, readers: Sequence[Reader]) -> float:
        """The head reads the test rows, and the task LM reads every labelled row under two prompts."""
        tested, pace = len(self.context.splits.test), sum(self._paces.get(reader, 0.0) for reader in readers)
        return (pace * tested if self._offer else 0) + 2 * self._task_lm_pace() * (
            tested + len(self.builder.fitter.rows)
        )

    def _task_lm_pace(self) -> float:
        return sum(pace for reader, pace in self._paces.items() if reader.model is self.panel.lm)


def teaching_stages(context: Context, panel: Panel, reads_task_lm: bool) -> list[Stage]:
    """For a run whose result has no head: those of a head that only labels the pool, unless that is labelled."""
    if context.pool or not context.splits.unlabelled:
        return []
    if not (panel.embedder or reads_task_lm):
        context.warn("data.unlabelled has no effect, because no model here can label it. Set task.embedder.")
        return []
    return HeadStages(context, HeadBuilder(panel, context.splits, context.settings.task), None, reads_task_lm).stages()
