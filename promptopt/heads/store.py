"""What the readers computed, kept so that no row is read twice."""

import hashlib
import json
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from typing import TypeVar

import numpy as np

from promptopt.models.cache import ScoreStore
from promptopt.progress import RowProgress

CHUNK = 128
Item = TypeVar("Item", bound=Hashable)


class Store:
    """It looks in memory, then in the cache on disk, and only then asks a model."""

    def __init__(self, disk: ScoreStore | None = None, most: float = math.inf, show_progress: bool = False) -> None:
        """A classifier in use meets rows without end, so its store forgets all once it holds `most` vectors."""
        self.disk, self.most, self.show_progress = disk, most, show_progress
        self._known: dict[bytes, np.ndarray] = {}
        self._rows: object = None

    def keep_for(self, rows: object) -> None:
        """Forget what other rows left. A vector's last digits depend on its batch, and earlier calls must not show."""
        if rows != self._rows:
            self._known, self._rows = {}, rows

    def get(
        self, identity: str | None, what: str, items: Sequence[Item], compute: Callable[[list[Item]], np.ndarray]
    ) -> np.ndarray:
        """[items, width]. `identity` names all that decides a model's answers. Without one, the disk is not used."""
        if len(self._known) > self.most:
            self._known = {}
        texts = [json.dumps([identity, what, item]).encode() for item in items]
        keys = [hashlib.blake2b(text, digest_size=16).digest() for text in texts]
        places = {key: index for index, key in enumerate(keys) if key not in self._known}
        # Items of like length need less padding.
        missing = sorted(places.values(), key=lambda index: len(texts[index]))
        with closing(
            RowProgress("Reading rows", self.show_progress and len(missing) > CHUNK, len(missing))
        ) as progress:
            for chunk in (missing[start : start + CHUNK] for start in range(0, len(missing), CHUNK)):
                some = [items[index] for index in chunk]
                found = (
                    self.disk.remembered([identity, what], some, compute) if self.disk and identity else compute(some)
                )
                self._known.update(zip((keys[index] for index in chunk), found, strict=True))
                progress.advance(len(chunk))
        return np.stack([self._known[key] for key in keys])
