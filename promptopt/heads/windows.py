"""Reading long texts in windows. A row's features are a weighted mean of its windows' features."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import special

from promptopt.data.examples import Example
from promptopt.heads.readers import EmbeddingReader, Reader, unit_rows

# The characters that are read from the start and from the end of a text. None stands for all of it.
Excerpt = tuple[int, int] | None
LIMIT = (6000, 2000)
# Beside a head, the search for a prompt reads only this much, since it asks about each row many times.
SEARCHED = (450, 150)
# A window has at most this many characters, and fills at most this share of the embedder's tokens.
LONGEST_WINDOW = 600
FILLED = 0.8
# Language models are slow, so beside an embedder they read only this many of a text's windows.
LM_WINDOWS = 2
# The labelled texts are long if more than this share of them takes several windows.
LONG_SHARE = 0.1
# A centroid is the mean of at least this many rows, so that it gives none of them away.
CENTROID_ROWS = 8
# A window's cosine with the nearest centroid is multiplied by this, before the softmax over a text's windows.
FOCUS = 50.0


def excerpts(rows: Sequence[Example], excerpt: Excerpt) -> Sequence[Example]:
    if excerpt is None:
        return rows

    def shortened(text: str) -> str:
        return text if len(text) <= sum(excerpt) else f"{text[: excerpt[0]]} {text[-excerpt[1] :]}"

    return [replace(row, fields={slot: shortened(text) for slot, text in row.fields.items()}) for row in rows]


def split(text: str, size: int, with_sentences: bool) -> list[str]:
    """Return a text's first window, its last and then the others. They end with a sentence or a word if they can."""
    if len(text) <= size:
        return [text]
    some = f".{{{size // 2},{size - 1}}}"
    parts = re.findall(rf"(?s).{{1,{size}}}\Z|{some}[.!?。！？\n]|{some}\s|.{{{size}}}", text)
    parts = [parts[0], parts[-1], *parts[1:-1]]
    if with_sentences:
        parts += re.findall(rf"(?s).{{20,{size - 2}}}?(?:[.!?]\s|[。！？\n]|\Z)|.{{1,{size}}}", text)
    return list(dict.fromkeys(filter(None, map(str.strip, parts)))) or [""]


@dataclass(frozen=True, eq=False)
class Windows:
    """How a head reads a text that is longer than `size` characters. Without a size, each model reads what it can."""

    excerpt: Excerpt = None
    size: int | None = None
    lm_windows: int | None = None
    # A head that has learned from short texts weighs the windows and the sentences by their likeness to those.
    embedder: EmbeddingReader | None = None
    centroids: np.ndarray | None = None  # [centroids, width], each of length `FOCUS`

    def of(self, row: Example) -> list[Example]:
        """A field with fewer windows than another repeats its own."""
        (row,) = excerpts([row], self.excerpt)
        if self.size is None or not row.fields:
            return [row]
        parts = {slot: split(text, self.size, self.centroids is not None) for slot, text in row.fields.items()}
        count = max(map(len, parts.values()))
        return [Example({slot: own[i % len(own)] for slot, own in parts.items()}, "") for i in range(count)]

    def features(self, reader: Reader, rows: Sequence[Example]) -> np.ndarray:
        """Return [rows, width]."""
        windows = [self.of(row) for row in rows]
        if all(len(own) == 1 for own in windows):
            return reader.features([own[0] for own in windows])
        weights = self._weights(windows)
        most = None if reader.kind in ("embedding", "ngrams") else self.lm_windows
        kept = [np.argsort(-own, kind="stable")[:most] for own in weights]
        found = reader.features([own[index] for own, some in zip(windows, kept, strict=True) for index in some])
        by_row = zip(_grouped(found, kept), weights, kept, strict=True)
        return np.stack([np.average(own, 0, weight[some]) for own, weight, some in by_row]).astype(np.float32)

    def cuts(self, readers: Sequence[Reader], row: Example) -> bool:
        """Return whether a part of the row is left out, or a window is too long for a reader."""
        if self.excerpt and any(len(text) > sum(self.excerpt) for text in row.fields.values()):
            return True
        return any(reader.cuts(window) for window in self.of(row) for reader in readers)

    def _weights(self, windows: Sequence[Sequence[Example]]) -> list[np.ndarray]:
        if self.embedder is None or self.centroids is None:
            return [np.ones(len(own)) for own in windows]
        vectors = self.embedder.features([window for own in windows for window in own])
        return [special.softmax(own) for own in _grouped((vectors @ self.centroids.T).max(1), windows)]


def fit_windows(
    embedder: EmbeddingReader | None, labelled: Sequence[Example], unlabelled: Sequence[Example], effort: str
) -> Windows:
    """Choose how a head that is fitted on these rows reads long texts."""
    if embedder is None:
        return Windows(LIMIT, LONGEST_WINDOW)
    texts = [text[:LONGEST_WINDOW] for row in [*labelled[:200], *unlabelled[:200]] for text in row.fields.values()]
    token_length = sum(map(len, texts)) / max(1, sum(map(len, embedder.model.encoder.words(texts))))
    size = int(np.clip(FILLED * embedder.model.max_length * token_length, 40, LONGEST_WINDOW))
    windows = Windows(LIMIT, size, None if effort == "accurate" else LM_WINDOWS)
    short = [row for row in labelled if all(len(text) <= size for text in row.fields.values())]
    if len(short) < max(CENTROID_ROWS, (1 - LONG_SHARE) * len(labelled)):
        return windows
    vectors = embedder.features(short)
    labels = np.array([row.label for row in short])
    classes = [vectors[labels == label] for label in sorted(set(labels) - {""})]
    centroids = np.stack([each.mean(0) for each in [vectors, *classes] if len(each) >= CENTROID_ROWS])
    return replace(windows, embedder=embedder, centroids=FOCUS * unit_rows(centroids))


def _grouped(values: np.ndarray, groups: Sequence[Sequence[object] | np.ndarray]) -> list[np.ndarray]:
    return [values[start:end] for start, end in pairwise(np.cumsum([0, *map(len, groups)]))]
