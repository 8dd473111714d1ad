"""A frozen sentence embedder, which may join the task LM in a fitted verbalizer."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel

from promptopt.errors import UserError
from promptopt.models.cache import ScoreStore
from promptopt.models.local.text_model import TextModel
from promptopt.pretrained import Pretrained, find

MAX_TOKENS = 256


def find_embedder(name: str, revision: str | None) -> Pretrained:
    source = find(name, revision, "task.embedder")
    if type(source.config) not in MODEL_FOR_MASKED_LM_MAPPING or source.config.is_encoder_decoder:
        raise UserError(f"task.embedder must be a text encoder, but {name} is a {source.config.model_type} model.")
    return source


class Embedder:
    """It gives the mean of a text's last hidden states, scaled to length 1, as sentence-transformers models expect."""

    def __init__(self, source: Pretrained, device: torch.device, store: ScoreStore | None = None) -> None:
        self.source, self._store, self._device = source, store, device
        self.max_length = min(source.positions, MAX_TOKENS)
        self._identity = f"{source.name}@{source.revision} {self.max_length} {device.type}"

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """[texts, width]."""
        return (
            self._store.remembered([self._identity, "embed"], texts, self._embed) if self._store else self._embed(texts)
        )

    @cached_property
    def _model(self) -> TextModel:
        model = TextModel(self.source, AutoModel, self._device)
        model.limit = self.max_length
        return model

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        rows = self._model.tokenize(texts)
        means = self._model.read(rows, lambda output, index, row: output.last_hidden_state[index, : len(row)].mean(0))
        return torch.nn.functional.normalize(torch.stack(means)).cpu().numpy()
