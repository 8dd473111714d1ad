"""A head is a linear function of its readers' features. It is stored as the `head` of an export."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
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
from promptopt.models.model import TaskLM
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
    """It estimates a head's scores from its first readers, and answers the rows that it is sure enough of."""

    weights: Sequence[np.ndarray]  # for each of those readers, [labels, width]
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
            return f"head over {len(others)} readers"
        return "fitted head and embedder" if "embedding" in kinds else "fitted head"

    def load(self) -> None:
        for model in filter(None, (reader.model for reader in self.readers)):
            model.load()

    def close(self) -> None:
        """Free its models' memory. They load again if they are needed."""
        for model in filter(None, (reader.model for reader in self.readers)):
            model.close()

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        return self.honest_scores(rows, "test")

    def cuts(self, rows: Sequence[Example]) -> list[bool]:
        return [self.windows.cuts(self.readers, row) for row in rows]

    def honest_scores(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> np.ndarray:
        """A head all but memorises the rows of its fit, so in train and dev those get their held-out scores."""
        found = np.full((len(rows), len(self.bias)), self.bias, float)
        unseen = []
        for index, row in enumerate(rows):
            if split != "test" and (known := self.held_out.get(text_key(row))) is not None:
                found[index] = known
            else:
                unseen.append(index)
        advance(len(rows) - len(unseen))
        unseen.sort(key=lambda index: sum(map(len, rows[index].fields.values())))
        batches = [unseen[start : start + BATCH_ROWS] for start in range(0, len(unseen), BATCH_ROWS)]
        # A reader takes all the batches before the next begins, since a run keeps only one large model loaded.
        costs = np.cumsum([0, *(reader.cost + 1 for reader in self.readers)])
        early = {each: np.full(found.shape, each.bias, float) for each in self.exits}
        goes_on = np.ones(len(rows), bool)
        for place, (start, end) in enumerate(pairwise(costs / costs[-1])):
            for batch in batches:
                if asked := [index for index in batch if goes_on[index]]:
                    features = self.windows.features(self.readers[place], [rows[index] for index in asked])
                    if features.shape[1] != self.weights[place].shape[1]:
                        raise UserError("The export's `head` was fitted for another model. Undo the edit.")
                    found[asked] += features @ self.weights[place].T
                    for each, scores in early.items():
                        if place < len(each.weights):
                            scores[asked] += features @ each.weights[place].T
                        if place + 1 == len(each.weights):
                            stopped = np.compress(special.softmax(scores[asked], 1).max(1) >= each.threshold, asked)
                            found[stopped] = scores[stopped]
                            goes_on[stopped] = False
                advance(round(end * len(batch)) - round(start * len(batch)))
        return found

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
        return {
            "labels": labels,
            "kinds": [reader.kind for reader in self.readers],
            "readers": readers,
            "bias": _listed(self.bias),
            "exits": [
                {"weights": list(map(_listed, each.weights)), "bias": _listed(each.bias), "threshold": each.threshold}
                for each in self.exits
            ],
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
    embedder = None
    readers: list[Reader] = []
    for each in spec.readers:
        if each.kind == "embedding":
            options = {"applies": each.applies, "prefix": each.prompt, "max_length": each.max_length}
            model = Embedder(str(each.name), each.revision, device, store, key=None, **options)  # type: ignore[arg-type]
            model.expected = each.fingerprint
            embedder = EmbeddingReader(model, slots)
            readers.append(embedder)
        elif each.kind == "ngrams":
            readers.append(NgramReader(slots))
        else:
            readers.append(_prompted_reader(each, lm, embedder, device, store))
    centroids = np.array(spec.centroids) if spec.centroids else None
    windows = Windows(spec.excerpt, spec.window, spec.lm_windows, embedder, centroids)
    exits = [Exit(list(map(np.array, each.weights)), np.array(each.bias), each.threshold) for each in spec.exits]
    return Head(readers, [np.array(each.weights) for each in spec.readers], np.array(spec.bias), windows, exits=exits)


def open_reader_lm(name: str, revision: str | None, device: str, store: Store, key: str | None, **more: Any) -> TaskLM:
    """Open a language model that reads beside the task LM. `more` holds other settings of its own."""
    own = {"max_length": READER_TOKENS, "precision": "fp32", "prefix_cache_mb": 64, "batch_tokens": None} | more
    return open_lm(TaskLMSettings.model_validate({"name": name, "revision": revision, **own}), device, store, key=key)


def _prompted_reader(
    spec: ReaderExport, lm: TaskLM, embedder: EmbeddingReader | None, device: str, store: Store
) -> Reader:
    if spec.name:
        lm = open_reader_lm(spec.name, spec.revision, device, store, None, max_length=spec.max_length or READER_TOKENS)
        lm.expected = spec.fingerprint
    prompt = Prompt(spec.prompt or "", Template.unchecked(spec.source_template))
    if spec.kind == "entailment":
        return EntailmentReader(lm, prompt, tuple(spec.claims), spec.shortlist, embedder)
    return (StateReader if spec.kind == "state" else EncoderDecoderReader)(lm, prompt)


def _listed(values: np.ndarray) -> list:
    """Round to seven digits, which is all that the features have."""
    return list(np.char.mod("%.7g", values).astype(float).tolist())
