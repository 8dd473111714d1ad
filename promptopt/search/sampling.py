"""Seeded choices of examples. Each draw has a seed of its own, so a run's random state is its seed and step."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import torch

from promptopt.data.examples import Example, Splits
from promptopt.data.sameness import text_key
from promptopt.errors import UserError

MINIBATCH = 6
LARGEST_MINIBATCH = 24
# Cheap steps take fewer rows.
SMALL_MINIBATCH = 4
LARGEST_SMALL_MINIBATCH = 8
# The policy chooses its demonstrations among at most this many rows, and among this many for each.
MOST_SET_ASIDE = 32
SET_ASIDE_A_SHOT = 3


def generator(seed: int, *purpose: object) -> torch.Generator:
    return torch.Generator().manual_seed(seeded(seed, *purpose).getrandbits(63))


def balanced(examples: Sequence[Example], seed: int) -> list[Example]:
    """All the examples, shuffled with the classes taking turns, so that any start is as balanced as can be."""
    turns = zip_longest(*by_class(examples, seed))
    return [example for turn in turns for example in turn if example is not None]


def capped(examples: Sequence[Example], limit: int | None, seed: int) -> list[Example]:
    """A uniform sample in the original order."""
    if limit is None or len(examples) <= limit:
        return list(examples)
    return [examples[i] for i in sorted(seeded(seed, "cap").sample(range(len(examples)), limit))]


def automatic_size(classes: int, small: bool) -> int:
    """As many rows of each class as reach the usual size. Very many classes take turns."""
    usual, largest = (SMALL_MINIBATCH, LARGEST_SMALL_MINIBATCH) if small else (MINIBATCH, LARGEST_MINIBATCH)
    return min(classes * math.ceil(usual / classes), largest)


class Minibatches:
    """Class-balanced batches. Each class goes through its examples at its own pace, so rare ones recur."""

    def __init__(self, examples: Sequence[Example], size: int | str, seed: int, small: bool = False) -> None:
        self._all = list(examples)
        self._classes = by_class(examples, seed)
        self._seed = seed
        automatic = automatic_size(len(self._classes) or 1, small)
        self.size = min(len(examples), {"auto": automatic, "all": len(examples)}.get(str(size)) or int(size))

    def __getitem__(self, step: int) -> list[Example]:
        if self.size == len(self._all):
            return self._all
        batch = []
        for index in range(step * self.size, (step + 1) * self.size):
            turn, label = divmod(index, len(self._classes))
            members = self._classes[label]
            epoch, place = divmod(turn, len(members))
            # Shifting each epoch changes which examples meet in a batch.
            shift = seeded(self._seed, label, epoch).randrange(len(members))
            batch.append(members[(place + shift) % len(members)])
        return batch


def by_class(examples: Sequence[Example], seed: int) -> list[list[Example]]:
    classes: dict[str, list[Example]] = {}
    for example in seeded(seed, "order").sample(list(examples), len(examples)):
        classes.setdefault(example.label, []).append(example)
    return list(classes.values())


def seeded(seed: int, *purpose: object) -> random.Random:
    return random.Random(repr((seed, *purpose)))


def set_aside(splits: Splits, shots: int, seed: int) -> tuple[list[Example], Splits]:
    """Return the rows that may serve as demonstrations, and the splits without them.

    No row is then scored with itself in the prompt. They are at most half of train, and the shorter rows.
    """
    if not shots:
        return [], splits
    scored = set(map(text_key, [*splits.dev, *splits.test]))
    free = [row for key, row in {text_key(row): row for row in splits.train}.items() if key not in scored]
    # In the exported text, such a row would read as a slot.
    free = [row for row in free if not any(f"{{{slot}}}" in f"{row}" for slot in row.fields)]
    if len(free) < 2 * shots:
        raise UserError(
            f"prompt.shots={shots} needs {2 * shots} training rows that are in neither dev nor test, and there are "
            f"{len(free)}. Lower it, or add rows."
        )
    size = min(MOST_SET_ASIDE, len(free) // 2, max(SET_ASIDE_A_SHOT * shots, 2 * len(splits.labels)))
    shorter = sorted(free, key=lambda row: sum(map(len, row.fields.values())))[: max(size, 2 * len(free) // 3)]
    rows = balanced(shorter, seed)[:size]
    taken = set(map(text_key, rows))
    return rows, replace(splits, train=[row for row in splits.train if text_key(row) not in taken])
