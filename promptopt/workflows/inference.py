"""A saved run in use: the one way in which the command line, Python and the server get their answers."""

import logging
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from promptopt.config.compose import compose
from promptopt.config.overrides import from_mapping
from promptopt.data.examples import Example, counted
from promptopt.errors import UserError
from promptopt.heads.readers import unit_rows
from promptopt.heads.scope import in_scope
from promptopt.models.model import Input, Segment, TaskLM
from promptopt.models.opening import open_lm
from promptopt.models.store import Store
from promptopt.models.workers import check_workers, on_workers
from promptopt.predictor import Advance, Answer, Neighbour, Predictor, Unanswered, ignore, is_empty
from promptopt.pretrained import pick_device
from promptopt.progress import RowProgress
from promptopt.prompts.prompt import paired
from promptopt.runs.export import Export, ScopeExport
from promptopt.runs.folder import RunFolder
from promptopt.runs.loading import Asking, scope_of
from promptopt.search.sampling import capped
from promptopt.settings import CacheSettings, WorkerSettings
from promptopt.tasks import open_predictor
from promptopt.workflows.splits import stored_splits

log = logging.getLogger(__name__)

# This many vectors stay in memory, which is enough for the rows of one batch. Those are asked for more than once.
KEPT_VECTORS = 4096
# An explanation shows this many labelled rows, out of at most the second number.
NEIGHBOURS = 3
SEARCHED_ROWS = 2000


class SavedPredictor:
    """Its models load when they are first needed, and stay until it is dropped. Threads may share it."""

    def __init__(
        self,
        path: Path,
        export: Export,
        device: str,
        url: str | None,
        cache: CacheSettings | None = None,
        writes: bool = False,
    ) -> None:
        """`cache` is for a predictor that may meet rows which a run has read. It is only read, unless `writes`."""
        if url is not None and export.endpoint is None:
            raise UserError(f"{path} uses a local model, so an endpoint's URL does not apply.")
        given = {"device": device} | ({"task_lm.url": url, "task_lm.name": export.task_lm} if url else {})
        self._settings = export.task_lm_settings(compose(from_mapping(given)).task_lm)
        pick_device(device)
        self.path = path
        self.export = export
        self.device = device
        self.url = url
        self._lock = threading.RLock()
        self._counts = Counter[str]()
        self._workers: Any = None
        self._resources = ExitStack()
        self.store = self._resources.enter_context(closing(Store(cache, writes=writes, most=KEPT_VECTORS)))
        weakref.finalize(self, self._resources.close)

    def __reduce__(self) -> tuple[type, tuple]:
        """A pickle holds no model, and picks its device again where it is opened."""
        return type(self), (self.path, self.export, self.device, self.url)

    @property
    def batch_rows(self) -> int:
        return self.predictor.batch_rows * int(self._workers.shape.count if self._workers else 1)

    def use_workers(self, settings: WorkerSettings) -> None:
        """From now on, copies of this predictor on the workers share the rows, if the settings name any."""
        check_workers(settings)
        if settings.name == "ray":
            workers = on_workers(partial(_Worker, self), "masked", settings, pick_device(self.device))
            self._workers = self._resources.enter_context(workers)

    def answer(self, rows: Sequence[Example], asking: Asking | None = None, advance: Advance = ignore) -> list[Answer]:
        asking = asking or Asking()
        asking.check(self.path, self.export)
        with self._lock:
            size = self.batch_rows
            self.store.keep_for(list(rows))
            found = {index: self._blank("empty") for index, row in enumerate(rows) if is_empty(row)}
            # Rows of like length need less padding.
            order = sorted(set(range(len(rows))) - set(found), key=lambda index: rows[index].size)
            self._counts.update(rows=len(rows), empty=len(found))
            advance(len(found))
            for batch in (order[start : start + size] for start in range(0, len(order), size)):
                found |= zip(batch, self._answer([rows[index] for index in batch], asking), strict=True)
                advance(len(batch))
            self._counts.update(cut=sum(each.cut for each in found.values()))
            return [found[index] for index in range(len(rows))]

    def prompts(self, rows: Sequence[Example]) -> list[str]:
        with self._lock:
            return [prompt.text for prompt in self.predictor.prompt.for_rows(rows)]

    def load(self) -> None:
        with self._lock:
            self.predictor.load()
            # A head loads only the models that it reads.
            if self.lm and not self.export.head:
                self.lm.load()

    def warn(self, quote: bool = False) -> None:
        """Report what went wrong with the inputs since the last call. A quoted reply may repeat a user's text."""
        with self._lock:
            rows = counted(self._counts["rows"], "row")
            if empty := self._counts["empty"]:
                log.warning(f"{empty:,} of {rows} had an empty text, and got no prediction.")
            if cut := self._counts["cut"]:
                log.warning(f"{cut:,} of {rows} had a text that was cut to fit the model, and so was read in part.")
            self._counts.clear()
            if self.lm:
                self.lm.usage.cut.clear()
                self.lm.usage.report(log.warning, quote)

    def close(self) -> None:
        self._resources.close()

    def most_helpful(self, rows: Sequence[Example], count: int) -> list[int]:
        """Return the places of the rows to label next: in each of `count` clusters, the one that is least sure."""
        from sklearn.cluster import KMeans

        predictor = self.predictor
        probabilities = []
        parts = []
        with closing(RowProgress("Reading rows", True, len(rows))) as progress:
            for start in range(0, len(rows), predictor.batch_rows):
                batch = rows[start : start + predictor.batch_rows]
                probabilities += [list(answer.probabilities.values()) for answer in self.answer(batch)]
                parts.append(predictor.vectors(batch))
                progress.advance(len(batch))
        vectors = np.concatenate(parts)
        with warnings.catch_warnings(action="ignore"):  # texts with equal vectors leave clusters empty
            clusters = KMeans(count, n_init=1, random_state=0).fit_predict(unit_rows(vectors - vectors.mean(0)))
        unsure = np.argsort(predictor.margin(np.array(probabilities)), kind="stable")
        firsts = unsure[np.sort(np.unique(clusters[unsure], return_index=True)[1])]
        return list(dict.fromkeys([*firsts, *unsure]))[:count]

    @cached_property
    def lm(self) -> TaskLM | None:
        if not self.export.task_lm:
            return None
        lm = open_lm(self._settings, self.device, self.store, key=None, skips_thought=self.export.skips_thought)
        return self._resources.enter_context(closing(lm))

    @cached_property
    def predictor(self) -> Predictor:
        return open_predictor(self.export, self.lm, self.device, self.store)

    def _answer(self, rows: Sequence[Example], asking: Asking) -> list[Answer]:
        if self._workers:
            inputs = [tuple(Segment("text", text) for text in row.fields.values()) for row in rows]
            return list(self._workers.answer(inputs, list(rows[0].fields), asking))
        answers = self._predict(rows)
        # A row without a label has no confidence at all.
        sure = np.array([max(each.probabilities.values(), default=0) * bool(each.prediction) for each in answers])
        fits = np.ones(len(rows), bool)
        if asking.in_scope and self._scope:
            fits = in_scope(self._scope, self.predictor.vectors(rows), sure)
        nearest = self._nearest(rows) if asking.explain else [()] * len(rows)
        for index, cut in enumerate(self.predictor.cuts(rows)):
            answer = replace(answers[index], cut=cut, nearest=nearest[index])
            is_unsure = sure[index] < (asking.min_confidence or 0)
            if is_unsure or not fits[index]:
                why: Unanswered = answer.unanswered or ("confidence" if is_unsure else "scope")
                answer = replace(answer, prediction=None, unanswered=why)
            answers[index] = answer
        return answers

    def _nearest(self, rows: Sequence[Example]) -> list[tuple[Neighbour, ...]]:
        neighbours, centre, points = self._labelled
        likeness = unit_rows(self.predictor.vectors(rows) - centre) @ points.T
        return [tuple(neighbours[index] for index in own) for own in np.argsort(-likeness, 1, "stable")[:, :NEIGHBOURS]]

    def _predict(self, rows: Sequence[Example]) -> list[Answer]:
        """A row whose request failed gets no prediction, whatever the predictor made of the missing reply."""
        if not (self.lm and self.export.endpoint):
            return self.predictor.predict(rows)
        usage = self.lm.usage
        usage.failed_texts.clear()
        answers = self.predictor.predict(rows)
        return [
            self._blank("failed") if usage.has_failed(prompt.render(row)) else answer
            for answer, (prompt, row) in zip(answers, paired(self.predictor.prompt, rows), strict=True)
        ]

    def _blank(self, why: Unanswered) -> Answer:
        labels = self.export.labels
        probabilities = {label: 0.0 if self.export.thresholds else 1 / len(labels) for label in labels}
        return Answer(None, probabilities, unanswered=why)

    @cached_property
    def _scope(self) -> ScopeExport | None:
        return scope_of(self.path, self.export)

    @cached_property
    def _labelled(self) -> tuple[list[Neighbour], np.ndarray, np.ndarray]:
        """The labelled rows that explain an answer, the mean of their vectors, and their directions from that."""
        splits = stored_splits(RunFolder(self.path))
        given = [*splits.train, *splits.dev, *(splits.test if splits.test_was_drawn else ())]
        rows = capped(list({tuple(row.fields.values()): row for row in given}.values()), SEARCHED_ROWS, 0)
        vectors = self.predictor.vectors(rows)
        neighbours = [Neighbour(" ".join(row.fields.values()), row.label or row.reference) for row in rows]
        return neighbours, vectors.mean(0), unit_rows(vectors - vectors.mean(0))


class _Worker:
    """A worker's copy of a saved predictor. The workers divide inputs, so a row comes as its texts."""

    def __init__(self, saved: SavedPredictor, device: Any) -> None:
        saved.device = device.type
        self._saved = saved

    def answer(self, inputs: Sequence[Input], slots: Sequence[str], asking: Asking) -> list[Answer]:
        rows = [Example({slot: text for slot, (_, text) in zip(slots, each, strict=True)}, "") for each in inputs]
        answers = self._saved.answer(rows, asking)
        # The driver counts the cut rows itself.
        self._saved._counts.clear()
        self._saved.warn(quote=True)
        return answers
