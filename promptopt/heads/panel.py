"""The readers that a run may try, over one store. Their models load as they are needed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from promptopt.heads.frozen import FrozenEmbedder, FrozenLM
from promptopt.heads.plan import HeadPlan
from promptopt.heads.readers import EmbeddingReader, Reader, StateReader, reader_of
from promptopt.heads.store import Store
from promptopt.models.cache import open_store
from promptopt.models.interface import LMPlan
from promptopt.pretrained import pick_device
from promptopt.prompts.prompt import Prompt
from promptopt.settings import Settings


class Panel:
    """The embedder, the task LM under any prompt, and the other readers, cheapest first, of which one is loaded."""

    def __init__(self, plan: HeadPlan, lm: FrozenLM, device: torch.device) -> None:
        self.plan, self.names, self.lm, self.device = plan, plan.names, lm, device
        self.slots, self.embedder = tuple(plan.start.template.slots), None
        if plan.embedder:
            self.embedder = EmbeddingReader(FrozenEmbedder(plan.embedder, device, lm.store), self.slots)
        self._others = [(FrozenLM(own, own.input_limit(1), lm.store), prompt) for own, prompt in plan.others.values()]
        for model, _ in self._others:
            model.takes_turns_with = [other for other, _ in self._others if other is not model]

    def task_lm(self, prompt: Prompt) -> Reader:
        return reader_of(self.lm, prompt, self.names, self.embedder)

    def state(self, prompt: Prompt) -> StateReader | None:
        """The task LM's state at the answer, which is what its label words are computed from."""
        return None if self.lm.plan.can.entails else StateReader(self.lm, prompt)

    def others(self) -> list[Reader]:
        found = [reader_of(model, prompt, self.names, self.embedder) for model, prompt in self._others]
        return sorted(found, key=lambda reader: reader.cost)

    def keep_loaded(self, readers: Sequence[Reader]) -> None:
        """Free the memory of the other readers' models."""
        for model, _ in self._others:
            if all(model is not reader.model for reader in readers):
                model.close()

    def close(self) -> None:
        self.keep_loaded(())


@contextmanager
def open_panel(
    plan: HeadPlan, lm: LMPlan, max_length: int, settings: Settings, journal: Path | None, show_progress: bool
) -> Iterator[Panel]:
    with ExitStack() as stack:
        store = Store(stack.enter_context(open_store(settings.cache)), show_progress=show_progress)
        frozen = stack.enter_context(closing(FrozenLM(lm, max_length, store, journal)))
        yield stack.enter_context(closing(Panel(plan, frozen, pick_device(settings.device))))
