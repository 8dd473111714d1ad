"""The metered evaluator. Every query that the budget counts goes through it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from promptopt.data.examples import Example
from promptopt.interrupts import holding
from promptopt.prompts.prompt import Pair, PromptSource, paired
from promptopt.search.budget import Budget

# What is asked of the task LM. It gives the replies to some (prompt, row) pairs as [pairs, width], and sees no label.
Question = Callable[[Sequence[Pair]], np.ndarray]
# One prompt's reward, as a pure function of its replies [rows, width] and of the rows with their labels.
Reward = Callable[[np.ndarray, Sequence[Example]], float]
Query = tuple[PromptSource, Example]
Item = TypeVar("Item")
Reply = TypeVar("Reply")
_NOTHING = np.empty((0, 0), np.float32)


@dataclass(frozen=True)
class Objective:
    """What is asked about a prompt, and how the replies are rewarded."""

    question: Question
    reward: Reward
    # Estimated replies serve one step, and are neither remembered nor saved.
    is_estimate: bool = False


class Evaluator:
    """It puts questions to the task LM, charges them to the budget and remembers the replies.

    A query is one prompt on one row. Rows with the same text count as one, whatever their labels.
    """

    def __init__(self, budget: Budget, rows: Sequence[Example] = ()) -> None:
        """A checkpoint refers to a row by its place in `rows`. Other rows may be asked about, but are not saved."""
        self.budget = budget
        self._rows = list(rows)
        self._ids = {_text(row): index for index, row in enumerate(rows)}
        # By question and prompt: the ids of the rows that were asked about, and the replies.
        self._replies: dict[Question, dict[PromptSource, tuple[list[int], np.ndarray]]] = defaultdict(dict)

    def add_rows(self, rows: Sequence[Example]) -> None:
        """Let checkpoints refer to these too. It must come before any question, and alike in a resumed run."""
        for row in rows:
            if not self._rows[index := self._id(row)].label:
                self._rows[index] = row

    def ask(self, question: Question, queries: Sequence[Query]) -> np.ndarray:
        """[queries, width]. Only the queries that are new are asked and charged."""
        known = self._replies[question]
        if missing := self._missing(question, queries):
            pairs = [pair for prompt, ids in missing.items() for pair in paired(prompt, [self._rows[i] for i in ids])]
            fresh = self.ask_once(question, pairs)
            for prompt, ids in missing.items():
                old_ids, old = known.get(prompt, ([], fresh[:0]))
                known[prompt] = (old_ids + ids, np.concatenate([old, fresh[: len(ids)]]))
                fresh = fresh[len(ids) :]
        replies = {prompt: dict(zip(*known[prompt], strict=True)) for prompt in {prompt for prompt, _ in queries}}
        return np.array([replies[prompt][self._id(row)] for prompt, row in queries])

    def ask_once(self, question: Callable[[Sequence[Item]], Reply], queries: Sequence[Item]) -> Reply:
        """Ask a question whose replies are not worth keeping."""
        with holding(False):
            reply = question(queries)
        self.budget.spend(len(queries))
        return reply

    def ask_step(self, objective: Objective, queries: Sequence[Query]) -> np.ndarray:
        """Like `ask`, for the objective of the steps."""
        if not objective.is_estimate:
            return self.ask(objective.question, queries)
        pairs = {(prompt, self._id(row)): paired(prompt, [row])[0] for prompt, row in queries}
        replies = dict(zip(pairs, self.ask_once(objective.question, list(pairs.values())), strict=True))
        return np.array([replies[prompt, self._id(row)] for prompt, row in queries])

    def cost(self, question: Question, queries: Sequence[Query]) -> int:
        """What `ask` would charge."""
        return sum(map(len, self._missing(question, queries).values()))

    def replies(self, question: Question, prompts: Sequence[PromptSource], rows: Sequence[Example]) -> list[np.ndarray]:
        """For each prompt, its replies on all the rows."""
        return np.split(self.ask(question, grid(prompts, rows)), len(prompts)) if prompts else []

    def rewards(self, objective: Objective, prompts: Sequence[PromptSource], rows: Sequence[Example]) -> np.ndarray:
        return np.array([objective.reward(each, rows) for each in self.replies(objective.question, prompts, rows)])

    def known(self, question: Question, prompt: PromptSource) -> tuple[list[Example], np.ndarray]:
        """The rows that a prompt has been asked about, and the replies."""
        ids, replies = self._replies[question].get(prompt, ([], _NOTHING))
        return [self._rows[i] for i in ids], replies

    def state(self, question: Question) -> tuple[list[PromptSource], dict[str, Tensor]]:
        entries = self._replies[question].values()
        return list(self._replies[question]), {
            "ends": torch.tensor([0, *(len(ids) for ids, _ in entries)]).cumsum(0),
            "examples": torch.tensor([i for ids, _ in entries for i in ids], dtype=torch.int32),
            "scores": torch.from_numpy(np.concatenate([replies for _, replies in entries] or [_NOTHING])),
        }

    def restore(self, question: Question, prompts: Sequence[PromptSource], tensors: Mapping[str, Tensor]) -> None:
        self._replies[question] = {
            prompt: (tensors["examples"][start:end].tolist(), tensors["scores"][start:end].numpy())
            for prompt, (start, end) in zip(prompts, pairwise(tensors["ends"].tolist()), strict=True)
        }

    def _id(self, row: Example) -> int:
        index = self._ids.setdefault(_text(row), len(self._rows))
        if index == len(self._rows):
            self._rows.append(row)
        return index

    def _missing(self, question: Question, queries: Sequence[Query]) -> dict[PromptSource, list[int]]:
        known = self._replies[question]
        wanted = defaultdict(set)
        for prompt, row in queries:
            wanted[prompt].add(self._id(row))
        lacking = {
            prompt: ids.difference(known[prompt][0] if prompt in known else ()) for prompt, ids in wanted.items()
        }
        return {prompt: sorted(ids) for prompt, ids in lacking.items() if ids}


def grid(prompts: Sequence[PromptSource], rows: Sequence[Example]) -> list[Query]:
    """Every prompt on every row, in the order [prompts, rows]."""
    return list(product(prompts, rows))


def mean_reward(replies: np.ndarray, rows: Sequence[Example]) -> float:
    """The reward for a question whose replies are scores already."""
    return float(replies.mean())


def _text(row: Example) -> tuple[object, ...]:
    return (row.reference, *sorted(row.fields.items()))
