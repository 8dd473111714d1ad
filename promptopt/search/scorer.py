"""The task behind a memory: a (prompt, example) pair is scored, and paid for, once."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from promptopt.data.examples import Example
from promptopt.interrupts import holding
from promptopt.search.budget import Budget
from promptopt.tasks.classification import Classification


class Scorer:
    def __init__(self, task: Classification, examples: Sequence[Example], budget: Budget) -> None:
        """`examples` holds all that may be asked for. Those with the same text count as one."""
        self.task = task
        self.budget = budget
        self._examples = examples
        self._ids = {_text(example): index for index, example in enumerate(examples)}
        self._known: dict[str, tuple[list[int], np.ndarray]] = {}  # prompt -> example ids, their scores

    def cost(self, prompts: Sequence[str], examples: Sequence[Example]) -> int:
        return sum(map(len, self._missing(prompts, examples).values()))

    def scores(self, prompts: Sequence[str], examples: Sequence[Example]) -> list[np.ndarray]:
        """For each prompt, [examples, classes]."""
        if missing := self._missing(prompts, examples):
            with holding(False):
                fresh = self.task.score([(p, self._examples[i]) for p, ids in missing.items() for i in ids])
            self.budget.spend(len(fresh))
            for prompt, ids in missing.items():
                old_ids, old = self._known.get(prompt, ([], fresh[:0]))
                self._known[prompt] = (old_ids + ids, np.concatenate([old, fresh[: len(ids)]]))
                fresh = fresh[len(ids) :]
        wanted = [self._ids[_text(example)] for example in examples]
        found = []
        for ids, scores in map(self._known.__getitem__, prompts):
            row = {example: index for index, example in enumerate(ids)}
            found.append(scores[[row[example] for example in wanted]])
        return found

    def rewards(self, prompts: Sequence[str], examples: Sequence[Example]) -> np.ndarray:
        return np.array([self.task.reward(scores, examples) for scores in self.scores(prompts, examples)])

    def known(self, prompt: str) -> tuple[list[Example], np.ndarray]:
        """The examples that a prompt has met, and its scores on them."""
        ids, scores = self._known.get(prompt, ([], np.empty((0, len(self.task.words)), np.float32)))
        return [self._examples[i] for i in ids], scores

    def state(self) -> tuple[list[str], dict[str, Tensor]]:
        entries = self._known.values()
        return list(self._known), {
            "ends": torch.tensor([0, *(len(ids) for ids, _ in entries)]).cumsum(0),
            "examples": torch.tensor([i for ids, _ in entries for i in ids], dtype=torch.int32),
            "scores": torch.from_numpy(np.concatenate([scores for _, scores in entries] or [self.known("")[1]])),
        }

    def restore(self, prompts: Sequence[str], tensors: Mapping[str, Tensor]) -> None:
        self._known = {
            prompt: (tensors["examples"][start:end].tolist(), tensors["scores"][start:end].numpy())
            for prompt, (start, end) in zip(prompts, pairwise(tensors["ends"].tolist()), strict=True)
        }

    def _missing(self, prompts: Sequence[str], examples: Sequence[Example]) -> dict[str, list[int]]:
        wanted = {self._ids[_text(example)] for example in examples}
        lacking = {p: wanted.difference(self._known[p][0] if p in self._known else ()) for p in prompts}
        return {prompt: sorted(ids) for prompt, ids in lacking.items() if ids}


def _text(example: Example) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(example.fields.items()))
