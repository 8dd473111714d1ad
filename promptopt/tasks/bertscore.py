"""BERTScore (Zhang et al. 2020) is an F1 without IDF weights, rescaled so that unrelated texts get 0 and a copy 100."""

import csv
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModel

from promptopt.data.sources import SAMPLE
from promptopt.models.text_model import TextModel
from promptopt.pretrained import Pretrained

# The layer and the baseline that BERTScore's authors published.
KNOWN = {"roberta-large": (17, 0.83122575), "distilroberta-base": (5, 0.8473319)}
OWNERS = ("", "FacebookAI", "distilbert")
# Any other model is read this far up, and its baseline is measured on unrelated sentences of the bundled sample.
DEPTH = 0.75
BASELINE_PAIRS = 64
KEPT_INPUTS = 2048
# More inputs at once than this are an evaluation's. They do not recur, so they share batches instead.
MANY_INPUTS = 128


class Embedded(NamedTuple):
    """This is a text as the content model sees it."""

    vectors: Tensor  # [tokens, width], of length 1
    # Special tokens may be matched, but their own matches do not count.
    weights: Tensor


class BertScore:
    """It scores how much of a text's content a rewrite keeps."""

    def __init__(self, source: Pretrained, device: torch.device) -> None:
        owner, _, name = source.name.rpartition("/")
        known = KNOWN.get(name) if owner in OWNERS else None
        layer = known[0] if known else max(1, round(DEPTH * source.config.num_hidden_layers))
        self._model = TextModel(source, AutoModel, device, num_hidden_layers=layer)
        self._special = set(source.tokenizer.all_special_ids) - {source.tokenizer.unk_token_id}
        # An input runs alone, so that its last bits do not depend on what else the cache lacked.
        self._input = lru_cache(KEPT_INPUTS)(lambda text: self.embed([text])[text])
        self._baseline = known[1] if known else self._measure_baseline()

    def embed(self, texts: Sequence[str]) -> dict[str, Embedded]:
        distinct = list(dict.fromkeys(texts))
        rows = self._model.tokenize([text.strip() for text in distinct])
        states = self._model.read(rows, lambda output, index, row: output.last_hidden_state[index, : len(row)].cpu())
        weights = [torch.tensor([float(token not in self._special) for token in row]) for row in rows]
        return {
            text: Embedded(torch.nn.functional.normalize(vectors), weight / weight.sum().clamp(min=1))
            for text, vectors, weight in zip(distinct, states, weights, strict=True)
        }

    def scores(self, inputs: Sequence[str], outputs: Sequence[str], embedded: Mapping[str, Embedded]) -> np.ndarray:
        """`embedded` holds the outputs."""
        pairs = list(zip(inputs, outputs, strict=True))
        read = self._input if len(set(inputs)) <= MANY_INPUTS else self.embed(inputs).__getitem__
        found = {pair: _f1(read(pair[0]), embedded[pair[1]]) for pair in dict.fromkeys(pairs)}
        raw = np.array([found[pair] for pair in pairs])
        return 100 * np.clip((raw - self._baseline) / (1 - self._baseline), 0, 1)

    def _measure_baseline(self) -> float:
        with SAMPLE.open(encoding="utf-8", newline="") as file:
            texts = [row["text"] for row in islice(csv.DictReader(file), 2 * BASELINE_PAIRS)]
        embedded = list(self.embed(texts).values())
        return min(float(np.mean(list(map(_f1, embedded[:BASELINE_PAIRS], embedded[BASELINE_PAIRS:])))), 0.999)


def _f1(first: Embedded, second: Embedded) -> float:
    similarity = first.vectors @ second.vectors.T
    recall = float(similarity.amax(1) @ first.weights)
    precision = float(similarity.amax(0) @ second.weights)
    return 0.0 if precision + recall <= 0 else 2 * precision * recall / (precision + recall)
