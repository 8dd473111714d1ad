"""The frozen models of readers. Each loads only when the store lacks what it would compute."""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from promptopt.heads.store import Item, Store
from promptopt.models.embedder import Embedder, EmbedderPlan
from promptopt.models.encoding import Encoder
from promptopt.models.fingerprints import check_fingerprint, rounded
from promptopt.models.interface import LMPlan

log = logging.getLogger(__name__)

# A collection takes half a second, which only a model with this many weights repays.
WORTH_COLLECTING = 1e6


class Frozen:
    """A model that loads when it is first called for, and again after `close`."""

    def __init__(self, name: str, revision: str | None, identity: str | None, size: int, store: Store) -> None:
        self.name, self.revision, self.identity, self.size, self.store = name, revision, identity, size, store
        # The fingerprint that an export holds. A model that gives another is refused as it loads.
        self.expected: Sequence[float] | None = None
        # The models that are closed to make room for this one.
        self.takes_turns_with: Sequence[Frozen] = ()
        self._stack = ExitStack()
        self._model: Any = None

    def __call__(self) -> Any:
        if self._model is None:
            for other in self.takes_turns_with:
                other.close()
            model = self._stack.enter_context(self._load())
            if self.expected:
                check_fingerprint(self.name, self.expected, model.fingerprint())
            self._model = model
        return self._model

    def expecting(self, fingerprint: Sequence[float] | None) -> Self:
        self.expected = fingerprint
        return self

    def computed(self, what: str, items: Sequence[Item], compute: Callable[[Any, list[Item]], Any]) -> np.ndarray:
        """[items, width]: `compute(model, items)`, from the store where it can be."""
        self._check_stored_fingerprint()
        return self.store.get(self.identity, what, items, lambda some: compute(self(), some))

    def fingerprint(self) -> list[float] | None:
        if self.identity is None:
            return None
        return rounded(self.store.get(self.identity, "fingerprint", [0], lambda _: np.array([self().fingerprint()]))[0])

    def close(self) -> None:
        was_loaded, self._model = self._model is not None, None
        self._stack.close()
        if was_loaded and self.size > WORTH_COLLECTING:
            gc.collect()  # a model's hooks hold it in a cycle

    def _check_stored_fingerprint(self) -> None:
        """Another run may have stored what a swapped model computes, and then that model never loads."""
        if self.expected and self._model is None:
            check_fingerprint(self.name, self.expected, self.fingerprint())

    def _load(self) -> AbstractContextManager[Any]:
        raise NotImplementedError


class FrozenLM(Frozen):
    """A task LM, or a language model that reads beside it."""

    def __init__(self, plan: LMPlan, max_length: int, store: Store, journal: Path | None = None) -> None:
        named = plan.exported()
        super().__init__(named["task_lm"], named["revision"], plan.identity(max_length), plan.size, store)
        self.plan, self.max_length, self._journal = plan, max_length, journal

    def _load(self) -> AbstractContextManager[Any]:
        return self.plan.load(self.max_length, self._journal)


class FrozenEmbedder(Frozen):
    """A sentence embedder."""

    def __init__(self, plan: EmbedderPlan, device: torch.device, store: Store) -> None:
        source = plan.source
        identity = f"{source.name}@{source.revision} {device.type} {plan.applies} {plan.prefix!r}"
        super().__init__(source.name, source.hub_revision, identity, source.size, store)
        self.plan, self._device = plan, device

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.plan.source.tokenizer, "masked")

    @cached_property
    def max_length(self) -> int:
        """The most tokens that it reads of a text."""
        if self.plan.max_length:
            return self.plan.max_length
        return int(self.computed("limit", [0], lambda model, _: np.array([[model.max_length]])).item())

    def _load(self) -> AbstractContextManager[Any]:
        log.info("Loading %s (embedder) on %s", self.name, self._device)
        return nullcontext(Embedder(self.plan, self._device))
