"""Seeded choices of examples. Each draw has a seed of its own, so a run's random state is its seed and step."""

import math
import random
from collections.abc import Sequence
from itertools import zip_longest

import torch

from promptopt.data.examples import Example

MINIBATCH, LARGEST_MINIBATCH = 6, 24
# Cheap steps take fewer rows.
SMALL_MINIBATCH, LARGEST_SMALL_MINIBATCH = 4, 8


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
