"""The task behind a memory: a (prompt, example) pair is scored, and paid for, once."""

from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from promptopt.data.examples import Example
from promptopt.interrupts import holding
from promptopt.search.budget import Budget
from promptopt.tasks.interface import Pair, Task

AnyTask = TypeVar("AnyTask", bound=Task)
_NOTHING = np.empty((0, 0), np.float32)


class Scorer(Generic[AnyTask]):
    def __init__(self, task: AnyTask, examples: Sequence[Example], budget: Budget) -> None:
        """`examples` holds all that may be asked for. Those with the same text count as one."""
        self.task = task
        self.budget = budget
        self.examples = examples
        self._ids = {_text(example): index for index, example in enumerate(examples)}
        self._known: dict[str, tuple[list[int], np.ndarray]] = {}  # prompt -> example ids, their scores

    def pair_cost(self, pairs: Sequence[Pair]) -> int:
        return sum(map(len, self._missing(pairs).values()))

    def pair_scores(self, pairs: Sequence[Pair]) -> np.ndarray:
        """[pairs, width]."""
        if missing := self._missing(pairs):
            with holding(False):
                fresh = self.task.score([(p, self.examples[i]) for p, ids in missing.items() for i in ids])
            self.budget.spend(len(fresh))
            for prompt, ids in missing.items():
                old_ids, old = self._known.get(prompt, ([], fresh[:0]))
                self._known[prompt] = (old_ids + ids, np.concatenate([old, fresh[: len(ids)]]))
                fresh = fresh[len(ids) :]
        rows = {prompt: dict(zip(*self._known[prompt], strict=True)) for prompt in {prompt for prompt, _ in pairs}}
        return np.array([rows[prompt][self._ids[_text(example)]] for prompt, example in pairs])

    def cost(self, prompts: Sequence[str], examples: Sequence[Example]) -> int:
        return self.pair_cost(list(product(prompts, examples)))

    def scores(self, prompts: Sequence[str], examples: Sequence[Example]) -> list[np.ndarray]:
        """For each prompt, [examples, width]."""
        return np.split(self.pair_scores(list(product(prompts, examples))), len(prompts)) if prompts else []

    def rewards(self, prompts: Sequence[str], examples: Sequence[Example]) -> np.ndarray:
        return np.array([self.task.reward(scores, examples) for scores in self.scores(prompts, examples)])

    def known(self, prompt: str) -> tuple[list[Example], np.ndarray]:
        """The examples that a prompt has met, and its scores on them."""
        ids, scores = self._known.get(prompt, ([], _NOTHING))
        return [self.examples[i] for i in ids], scores

    def state(self) -> tuple[list[str], dict[str, Tensor]]:
        entries = self._known.values()
        return list(self._known), {
            "ends": torch.tensor([0, *(len(ids) for ids, _ in entries)]).cumsum(0),
            "examples": torch.tensor([i for ids, _ in entries for i in ids], dtype=torch.int32),
            "scores": torch.from_numpy(np.concatenate([scores for _, scores in entries] or [_NOTHING])),
        }

    def restore(self, prompts: Sequence[str], tensors: Mapping[str, Tensor]) -> None:
        self._known = {
            prompt: (tensors["examples"][start:end].tolist(), tensors["scores"][start:end].numpy())
            for prompt, (start, end) in zip(prompts, pairwise(tensors["ends"].tolist()), strict=True)
        }

    def _missing(self, pairs: Sequence[Pair]) -> dict[str, list[int]]:
        wanted: dict[str, set[int]] = {}
        for prompt, example in pairs:
            wanted.setdefault(prompt, set()).add(self._ids[_text(example)])
        lacking = {p: ids.difference(self._known[p][0] if p in self._known else ()) for p, ids in wanted.items()}
        return {prompt: sorted(ids) for prompt, ids in lacking.items() if ids}


def _text(example: Example) -> tuple[object, ...]:
    return (example.reference, *sorted(example.fields.items()))
