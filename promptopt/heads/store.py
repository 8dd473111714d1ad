"""What the readers computed, kept so that no row is read twice."""

import json
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from promptopt.models.cache import ScoreStore
from promptopt.progress import RowProgress

CHUNK = 128

Item = TypeVar("Item", bound=Hashable)


class Store:
    """It looks in memory, then in the cache on disk, and only then asks a model."""

    def __init__(self, disk: ScoreStore | None = None, in_memory: bool = True, show_progress: bool = False) -> None:
        """A classifier in use meets rows without end, so it keeps none `in_memory`."""
        self.disk, self.in_memory, self.show_progress = disk, in_memory, show_progress
        self._known: dict[tuple[str | None, str], dict[Any, np.ndarray]] = {}

    def get(
        self, identity: str | None, what: str, items: Sequence[Item], compute: Callable[[list[Item]], np.ndarray]
    ) -> np.ndarray:
        """[items, width]. `identity` names all that decides a model's answers. Without one, the disk is not used."""
        known = self._known.setdefault((identity, what), {}) if self.in_memory else {}
        # Items of like length need less padding.
        missing = sorted(dict.fromkeys(item for item in items if item not in known), key=lambda x: len(json.dumps(x)))
        shown = self.show_progress and len(missing) > CHUNK
        with closing(RowProgress("Reading rows", shown, len(missing))) as progress:
            for chunk in (missing[start : start + CHUNK] for start in range(0, len(missing), CHUNK)):
                if self.disk and identity:
                    found = self.disk.remembered([identity, what], chunk, compute)
                else:
                    found = compute(chunk)
                known.update(zip(chunk, found, strict=True))
                progress.advance(len(chunk))
        return np.stack([known[item] for item in items])
