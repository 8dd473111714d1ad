"""A saved run in use: the one way in which the command line, Python and the server get their answers."""

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from promptopt.config.compose import compose
from promptopt.config.overrides import from_mapping
from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.heads.frozen import FrozenLM
from promptopt.heads.scope import in_scope
from promptopt.heads.store import Store
from promptopt.models.cache import open_store
from promptopt.models.interface import LMPlan
from promptopt.models.plans import is_cut, plan_lm
from promptopt.predictor import Answer, Predictor, Unanswered, is_empty
from promptopt.pretrained import pick_device
from promptopt.prompts.prompt import PromptSource, paired
from promptopt.runs.export import Export, ScopeExport
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import counted
from promptopt.search.per_input import exported_prompt
from promptopt.settings import CacheSettings
from promptopt.tasks import task_of
from promptopt.workflows.asking import Asking
from promptopt.workflows.exports import scope_of
from promptopt.workflows.neighbours import Neighbours, labelled_rows
from promptopt.workflows.stored_rows import stored_splits

log = logging.getLogger(__name__)

# The vectors that stay in memory: enough for the rows of one batch, which are asked for more than once.
KEPT_VECTORS = 4096


@dataclass(frozen=True)
class Cache:
    """The store on disk, for a predictor that may meet rows which a run has read."""

    settings: CacheSettings
    writes: bool


class SavedPredictor:
    """Its models load when they are first needed, and stay until it is dropped. Threads may share it."""

    def __init__(self, path: Path, export: Export, device: str, url: str | None, cache: Cache | None = None) -> None:
        if url is not None and export.endpoint is None:
            raise UserError(f"{path} uses a local model, so an endpoint's URL does not apply.")
        given = {"device": device} | ({"task_lm.url": url, "task_lm.name": export.task_lm} if url else {})
        self.export, self._settings = export, export.task_lm_settings(compose(from_mapping(given)).task_lm)
        self._path, self._device_name, self._cache = path, device, cache
        self._device, self._lock = pick_device(device), threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no model, and picks its device again where it is opened."""
        return {name: vars(self)[name] for name in ("export", "_settings", "_path", "_device_name", "_cache")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def answer(self, rows: Sequence[Example], asking: Asking | None = None) -> list[Answer]:
        asking = asking or Asking()
        asking.check(self._path, self.export)
        with self._lock:
            size = self.predictor.batch_rows
            self._store.keep_for(list(rows))
            found = {index: self._blank("empty") for index, row in enumerate(rows) if is_empty(row)}
            # Rows of like length need less padding.
            order = sorted(range(len(rows)), key=lambda index: sum(map(len, rows[index].fields.values())))
            order = [index for index in order if index not in found]
            self._counts.update(rows=len(rows), empty=len(found))
            for batch in (order[start : start + size] for start in range(0, len(order), size)):
                found |= zip(batch, self._answer([rows[index] for index in batch], asking), strict=True)
            self._counts.update(cut=sum(each.cut for each in found.values()))
            return [found[index] for index in range(len(rows))]

    def prompts(self, rows: Sequence[Example]) -> list[str]:
        with self._lock:
            return [prompt.text for prompt in self._prompt.for_rows(rows)]

    def load(self) -> None:
        with self._lock:
            self.predictor.load()

    def warn(self, quote: bool = False) -> None:
        """Report what went wrong with the inputs since the last call. A quoted reply may repeat a user's text."""
        with self._lock:
            rows = counted(self._counts["rows"], "row")
            if empty := self._counts["empty"]:
                log.warning(f"{empty:,} of {rows} had an empty text, and got no prediction.")
            if cut := self._counts["cut"]:
                log.warning(f"{cut:,} of {rows} had a text that was cut to fit the model, and so was read in part.")
            self._counts.clear()
            if self.plan:
                self.plan.usage.cut.clear()
                self.plan.usage.report(log.warning, quote)

    @cached_property
    def predictor(self) -> Predictor:
        export = self.export
        lm = None
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        if plan := self.plan:
            if disk := stack.enter_context(open_store(self._cache.settings if self._cache else None)):
                disk.read_only, self._store.disk = not (self._cache and self._cache.writes), disk
            longest = max(map(plan.token_count, chain(export.room_for, *export.words.values())), default=1)
            frozen = FrozenLM(plan, plan.input_limit(longest), self._store)
            lm = stack.enter_context(closing(frozen.expecting(export.fingerprint)))
        predictor = task_of(export.task_kind).open(export, self._prompt, lm, self._device)
        return replace(predictor, is_cut=partial(is_cut, lm.plan, lm.max_length)) if lm else predictor

    def _answer(self, rows: Sequence[Example], asking: Asking) -> list[Answer]:
        answers = [
            replace(answer, cut=cut) for answer, cut in zip(self._predict(rows), self.predictor.cuts(rows), strict=True)
        ]
        # A row without a label has no confidence at all.
        sure = np.array(
            [max(each.probabilities.values()) if each.prediction and self.export.labels else 0 for each in answers]
        )
        if asking.min_confidence:
            answers = _unanswered(answers, sure < asking.min_confidence, "confidence")
        if asking.in_scope and self._scope:
            answers = _unanswered(answers, ~in_scope(self._scope, self.predictor.vectors(rows), sure), "scope")
        if asking.explain:
            answers = [replace(each, nearest=own) for each, own in zip(answers, self._neighbours(rows), strict=True)]
        return answers

    def _predict(self, rows: Sequence[Example]) -> list[Answer]:
        """A row whose request failed gets no prediction, whatever the predictor made of the missing reply."""
        if not (self.plan and self.export.endpoint):
            return self.predictor.predict(rows)
        usage = self.plan.usage
        usage.failed_texts.clear()
        answers = self.predictor.predict(rows)
        return [
            self._blank("failed") if usage.has_failed(prompt.render(row)) else answer
            for answer, (prompt, row) in zip(answers, paired(self._prompt, rows), strict=True)
        ]

    def _blank(self, why: Unanswered) -> Answer:
        labels = self.export.labels
        probabilities = {label: 0.0 if self.export.thresholds else 1 / len(labels) for label in labels}
        return Answer(None, probabilities, unanswered=why)

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter()

    @cached_property
    def _device(self) -> torch.device:
        return pick_device(self._device_name)

    @cached_property
    def _scope(self) -> ScopeExport | None:
        return scope_of(self._path, self.export)

    @cached_property
    def _store(self) -> Store:
        return Store(most=KEPT_VECTORS)

    @cached_property
    def _prompt(self) -> PromptSource:
        return exported_prompt(self.export, self._device)

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.predictor, labelled_rows(stored_splits(RunFolder(self._path))))

    @cached_property
    def plan(self) -> LMPlan | None:
        export, cache = self.export, self._cache.settings if self._cache and self._cache.writes else None
        if not export.task_lm:
            return None
        return plan_lm(self._settings, str(self._device), cache, key=None, probes_thought=export.skips_thought)


def _unanswered(answers: Sequence[Answer], which: np.ndarray, why: Unanswered) -> list[Answer]:
    """A row that is unanswered already keeps its reason."""
    return [
        replace(answer, prediction=None, unanswered=answer.unanswered or why) if is_left else answer
        for answer, is_left in zip(answers, which, strict=True)
    ]
