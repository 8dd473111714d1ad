"""A head is a linear function of its readers' features. It is stored as the `head` of an export."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import special

from promptopt.data.examples import Example
from promptopt.data.sameness import TextKey, text_key
from promptopt.errors import UserError
from promptopt.heads.readers import (
    EmbeddingReader,
    EncoderDecoderReader,
    EntailmentReader,
    NgramReader,
    Reader,
    StateReader,
)
from promptopt.heads.windows import Windows
from promptopt.models.embedder import Embedder
from promptopt.models.lowering import reader_precision
from promptopt.models.model import Model, TaskLM
from promptopt.models.opening import open_lm
from promptopt.models.store import Store
from promptopt.predictor import Advance, ignore
from promptopt.prompts.prompt import Prompt, Template
from promptopt.runs.export import Export, ReaderExport
from promptopt.settings import TaskLMSettings

BATCH_ROWS = 128
READER_TOKENS = 512


@dataclass(frozen=True, eq=False)
class Exit:
    """It estimates a head's scores from its first features, and answers the rows that it is sure enough of."""

    weights: np.ndarray  # [labels, those features]
    bias: np.ndarray
    threshold: float


@dataclass(frozen=True, eq=False)
class Head:
    """Its scores are log-probabilities up to a constant or, with several labels a row, each label's log-odds."""

    readers: Sequence[Reader]
    weights: Sequence[np.ndarray]  # for each reader, [labels, width]
    bias: np.ndarray
    windows: Windows = field(default_factory=Windows)
    # For each labelled row of the fit, by its text, the scores of a head that was fitted without that row.
    held_out: Mapping[TextKey, np.ndarray] = field(default_factory=dict)
    # The unlabelled rows that it learned from.
    pseudo_labelled: int = 0
    # With several labels a row, the probability from which one is given.
    threshold: float = 0.5
    # The class priors that the bias is set for, and where those came from.
    priors: np.ndarray | None = None
    priors_source: str = "labelled"
    # They imitate the scores as they were, so they are fitted last.
    exits: Sequence[Exit] = ()

    @property
    def reading(self) -> str:
        """In a few words."""
        kinds = {reader.kind for reader in self.readers} - {"ngrams"}
        if kinds == {"embedding"}:
            return "embedder's head"
        if len(others := [reader for reader in self.readers if reader.model]) > 1 + ("embedding" in kinds):
            return f"combines {len(others)} models"
        return "fitted head and embedder" if "embedding" in kinds else "fitted head"

    @property
    def models(self) -> list[Model]:
        return [reader.model for reader in self.readers if reader.model]

    def load(self) -> None:
        for model in self.models:
            model.load()

    def steps(self) -> Iterator[tuple[Reader, slice]]:
        """Yield each part of each reader, with the place of its features among all."""
        start = 0
        for reader, weights in zip(self.readers, self.weights, strict=True):
            parts = reader.parts()
            for part in parts:
                end = start + weights.shape[1] // len(parts)
                yield part, slice(start, end)
                start = end

    def cuts(self, rows: Sequence[Example]) -> list[bool]:
        return [self.windows.cuts(self.readers, row) for row in rows]

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        return self.read(rows)[0]

    def honest_scores(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> np.ndarray:
        """A head all but memorises the rows of its fit, so in train and dev those get their held-out scores."""
        known = [None if split == "test" else self.held_out.get(text_key(row)) for row in rows]
        unseen = [row for row, scores in zip(rows, known, strict=True) if scores is None]
        advance(len(rows) - len(unseen))
        fresh = iter(self.read(unseen, advance)[0])
        return np.reshape([next(fresh) if scores is None else scores for scores in known], (-1, len(self.bias)))

    def read(self, rows: Sequence[Example], advance: Advance = ignore) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's scores, and whether it took an exit."""
        edited = UserError("The export's `head` was fitted for another model. Undo the edit.")
        # The whole head is the last exit, which is sure of every row.
        exits = [*self.exits, Exit(np.hstack(self.weights), self.bias, 0.0)]
        scores = np.tile([each.bias for each in exits], (len(rows), 1, 1))
        taken = np.zeros(len(rows), int)
        asked = np.argsort([row.size for row in rows], kind="stable")
        # A step takes all its rows before the next begins, since a run keeps only one large model loaded.
        for step, columns in self.steps():
            ahead = [(index, each) for index, each in enumerate(exits) if each.weights.shape[1] >= columns.stop]
            goes_on = np.ones(len(rows), bool)
            for batch in (asked[start : start + BATCH_ROWS] for start in range(0, len(asked), BATCH_ROWS)):
                features = self.windows.features(step, [rows[index] for index in batch])
                if features.shape[1] != columns.stop - columns.start:
                    raise edited
                for index, each in ahead:
                    scores[batch, index] += features @ each.weights[:, columns].T
                index, nearest = ahead[0]
                if nearest.weights.shape[1] == columns.stop:
                    taken[batch] = index
                    goes_on[batch] = special.softmax(scores[batch, index], 1).max(1) < nearest.threshold
                advance(int((~goes_on[batch]).sum()))
            asked = asked[goes_on[asked]]
        if len(asked):
            raise edited
        return scores[np.arange(len(rows)), taken], taken < len(self.exits)

    def vectors(self, rows: Sequence[Example]) -> np.ndarray:
        """The embedder's features or, without one, the first reader's. Rows that are alike lie near each other."""
        reader = min(self.readers, key=lambda each: each.kind != "embedding")
        return self.windows.features(reader, rows)

    def rescaled(self, slopes: np.ndarray | float, shift: np.ndarray | float) -> "Head":
        """Each label's score becomes `slopes * score + shift`."""
        held_out = {key: slopes * scores + shift for key, scores in self.held_out.items()}
        weights = [np.reshape(slopes, (-1, 1)) * each for each in self.weights]
        return replace(self, weights=weights, bias=slopes * self.bias + shift, held_out=held_out)

    def exported(self, lm: TaskLM, labels: Sequence[str]) -> dict[str, Any]:
        """Return the fields of a `HeadExport` that the head itself decides. `lm` is the export's own task LM."""
        readers = []
        for reader, weights in zip(self.readers, self.weights, strict=True):
            readers.append({"kind": reader.kind, "weights": _listed(weights), **reader.exported()})
            if (model := reader.model) and model is not lm:
                readers[-1] |= {"name": model.name, "revision": model.hub_revision, "fingerprint": model.fingerprint()}
                readers[-1]["precision"] = model.precision
        ends = np.cumsum([weights.shape[1] for weights in self.weights])
        exits = []
        for each in self.exits:
            by_reader = np.hsplit(each.weights, ends[ends < each.weights.shape[1]])
            exits.append(
                {"weights": list(map(_listed, by_reader)), "bias": _listed(each.bias), "threshold": each.threshold}
            )
        return {
            "labels": labels,
            "kinds": [reader.kind for reader in self.readers],
            "readers": readers,
            "bias": _listed(self.bias),
            "exits": exits,
            "excerpt": self.windows.excerpt,
            "window": self.windows.size,
            "lm_windows": self.windows.lm_windows,
            "centroids": None if self.windows.centroids is None else _listed(self.windows.centroids),
            "unlabelled_rows": self.pseudo_labelled,
            "shares": None if self.priors is None else dict(zip(labels, _listed(self.priors), strict=True)),
        }


def open_head(export: Export, lm: TaskLM, device: str, store: Store) -> Head:
    """No weights load yet."""
    spec = export.head
    assert spec is not None
    slots = tuple(export.slots)

    def opened(each: ReaderExport) -> Any:
        if not each.name:
            return lm
        model: Model
        if each.kind == "embedding":
            options = {"applies": each.applies, "prefix": each.prompt, "max_length": each.max_length}
            model = Embedder(each.name, each.revision, device, store, key=None, **options)  # type: ignore[arg-type]
        else:
            length = each.max_length or READER_TOKENS
            model = open_reader_lm(each.name, each.revision, device, store, None, max_length=length)
        model.expected = each.fingerprint
        # A device that lacks the precision in which the head was fitted computes in fp32.
        model.precision = each.precision if each.precision == reader_precision(model) else "fp32"
        return model

    models = list(map(opened, spec.readers))
    # A student's small embedder comes before the head's own.
    embedder = next((EmbeddingReader(model, slots) for model in models[::-1] if isinstance(model, Embedder)), None)
    readers = [_reader(each, model, slots, embedder) for each, model in zip(spec.readers, models, strict=True)]
    centroids = np.array(spec.centroids) if spec.centroids else None
    windows = Windows(spec.excerpt, spec.window, spec.lm_windows, embedder, centroids)
    exits = [Exit(np.hstack(each.weights), np.array(each.bias), each.threshold) for each in spec.exits]
    return Head(readers, [np.array(each.weights) for each in spec.readers], np.array(spec.bias), windows, exits=exits)


def open_reader_lm(name: str, revision: str | None, device: str, store: Store, key: str | None, **more: Any) -> TaskLM:
    """Open a language model that reads beside the task LM. `more` holds other settings of its own."""
    own = {"max_length": READER_TOKENS, "precision": "fp32", "prefix_cache_mb": 64, "batch_tokens": None} | more
    return open_lm(TaskLMSettings.model_validate({"name": name, "revision": revision, **own}), device, store, key=key)


def _reader(spec: ReaderExport, model: Any, slots: tuple[str, ...], embedder: EmbeddingReader | None) -> Reader:
    if spec.kind == "ngrams":
        return NgramReader(slots)
    if spec.kind == "embedding":
        return EmbeddingReader(model, slots)
    prompt = Prompt(spec.prompt or "", Template.unchecked(spec.source_template))
    if spec.kind == "entailment":
        return EntailmentReader(model, prompt, tuple(spec.claims), spec.shortlist, embedder)
    return (StateReader if spec.kind == "state" else EncoderDecoderReader)(model, prompt)


def _listed(values: np.ndarray) -> list:
    """Round to seven digits, which is all that the features have."""
    return list(np.char.mod("%.7g", values).astype(float).tolist())
