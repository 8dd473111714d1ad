"""A frozen sentence embedder. sentence-transformers runs it, on tokens in which no user's text is a control token."""

import json
import logging
import re
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from promptopt import onednn
from promptopt.errors import UserError
from promptopt.models.backends import padded
from promptopt.models.encoding import Encoder
from promptopt.models.model import PROBE, Model, Segment
from promptopt.models.store import Store
from promptopt.models.text_model import MAX_TOKENS, read_rows
from promptopt.pretrained import SAFE_LOADING, Pretrained, find, pick_device

log = logging.getLogger(__name__)

# How much of the embedder's own files applies: all, only its pooling and plain layers, or none but a mean.
Applies = Literal["all", "layers", "mean"]
# It stands in for a text, to show what a chat template puts around one.
_MARK = "promptopt"


class Embedder(Model):
    """It turns a text into a vector of length 1. Its own files give any `prefix` or `max_length` that is left out."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        device: str,
        store: Store,
        *,
        key: str | None = "task.embedder",
        applies: Applies = "all",
        prefix: str | None = None,
        max_length: int | None = None,
    ) -> None:
        super().__init__(name, store, find(name, revision, key))
        self.device = pick_device(device)
        self.applies = applies
        self.asked_length = max_length
        if applies != "mean":
            _check_files(self.source)
            prefix = _prefix(self.source) if prefix is None else prefix
        self.prefix = prefix or ""

    @property
    def identity(self) -> str:
        return f"{self.name}@{self.revision} {self.device.type} {self.applies} {self.prefix!r}"

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.source.tokenizer, "masked")

    @cached_property
    def max_length(self) -> int:
        """It reads at most this many tokens of a text."""
        return self.asked_length or int(self._stored("limit", [0], lambda _: np.array([[self.loaded.limit]])).item())

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        started = time.monotonic() - self.store.loading_seconds
        found = self._stored(f"embedding {self.max_length}", texts, lambda some: self.loaded.embed(some))
        self.store.embedding_seconds += time.monotonic() - self.store.loading_seconds - started
        return found

    def is_cut(self, text: str) -> bool:
        return len(self.encoder.texts([self.prefix + text], self.max_length + 1)[0]) > self.max_length

    def _open(self) -> "EmbedderModule":
        log.info("Loading %s (embedder) on %s", self.name, self.device)
        module = EmbedderModule(self, self.device)
        onednn.speed_up(module)
        return module


class EmbedderModule(nn.Module):
    """The loaded weights of an `Embedder`."""

    def __init__(self, embedder: Embedder, device: torch.device) -> None:
        super().__init__()
        self.source = embedder.source
        self.prefix = embedder.prefix
        self.model = _load(self.source, embedder.applies, device)
        self.limit = embedder.asked_length or min(self.model.max_seq_length, self.source.positions, MAX_TOKENS)
        self._more: dict[str, Any] = {}
        self._width = None
        if embedder.applies == "all":
            self._follow_the_files()
        else:
            self.encoder = embedder.encoder

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        device = self.model.device
        rows = [ids or [0] for ids in self.tokens(texts, self.limit)]
        return torch.stack(read_rows(rows, device, lambda batch: self(*padded(batch, device)))).cpu().numpy()

    def tokens(self, texts: Sequence[str], max_length: int) -> list[list[int]]:
        if self.encoder.chat:
            return [list(row.ids) for row in self.encoder.encode([(Segment("text", x),) for x in texts], max_length)]
        return self.encoder.texts([self.prefix + text for text in texts], max_length)

    def fingerprint(self) -> np.ndarray:
        (vector,) = self.embed([PROBE])
        return vector[:16] * len(vector) ** 0.5

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        ids = ids.masked_fill(mask == 0, getattr(self.source.config, "pad_token_id", None) or 0)
        found = self.model({"input_ids": ids, "attention_mask": mask, **self._more})
        return nn.functional.normalize(found["sentence_embedding"][:, : self._width])

    def _follow_the_files(self) -> None:
        """Take over the library's lower-casing, chat template, pooling of the prompt and width."""
        tokenizer = self.model.tokenizer
        given = self.model.preprocess([_MARK], prompt=self.prefix)
        wanted = given.pop("input_ids")[0].tolist()
        self.encoder = Encoder(tokenizer, "masked")
        if given.get("modality") == "message":
            before, _, after = tokenizer.decode(wanted).partition(_MARK)
            self.encoder = Encoder(tokenizer, "causal", (before, after))
        if self.tokens([_MARK], MAX_TOKENS) != [wanted] and len(wanted) < self.limit:
            raise UserError(f"promptopt cannot prepare texts as {self.source.name} asks. Change task.embedder.")
        self._more = {key: given[key] for key in ("modality", "prompt_length") if key in given}
        self._width = self.model.truncate_dim


def _check_files(source: Pretrained) -> None:
    """Fetch the embedder's small files now. sentence-transformers would take one that it cannot fetch for absent."""
    name = source.name
    modules = _json(source, "modules.json")
    if source.config.is_encoder_decoder or not (modules or type(source.config) in MODEL_FOR_MASKED_LM_MAPPING):
        raise UserError(f"task.embedder must be a text encoder, but {name} is a {source.config.model_type} model.")
    source.file("sentence_bert_config.json")
    for module in modules:
        package, _, kind = module["type"].rpartition(".")
        if package.partition(".")[0] != "sentence_transformers":
            raise UserError(f"The embedder {name} needs remote code for its {kind} layer. Change task.embedder.")
        needed = {"Transformer": [], "Normalize": [], "Pooling": ["config.json"], "Dropout": ["config.json"]}
        for file in needed.get(kind, ["config.json", "model.safetensors"]):
            if source.file(f"{module['path']}/{file}") is None:
                raise UserError(f"The embedder {name} lacks {module['path']}/{file}. Its weights must be safetensors.")


def _load(source: Pretrained, applies: Applies, device: torch.device) -> Any:
    # This import takes seconds, which a run that finds its embeddings in the cache is spared.
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    options = dict(SAFE_LOADING)
    with source.loading():
        if applies == "mean":
            pinned = {"revision": source.hub_revision, "trust_remote_code": False}
            encoder = Transformer(
                source.name, model_kwargs=options | pinned, processor_kwargs=dict(pinned), config_kwargs=dict(pinned)
            )
            model = SentenceTransformer(modules=[encoder, Pooling(source.config.hidden_size)], device=str(device))
        else:
            # With the weights in one file, all that is needed is now on disk, and the library asks the hub nothing.
            is_fetched = source.file("model.safetensors") is not None
            model = SentenceTransformer(
                source.name,
                revision=source.hub_revision,
                device=str(device),
                local_files_only=is_fetched,
                model_kwargs=options,
            )
    for layer in model if applies == "layers" else ():
        if isinstance(layer, Dense):
            layer.use_residual = False
    return model.eval().requires_grad_(False)


def _json(source: Pretrained, name: str) -> Any:
    path = source.file(name)
    return json.loads(path.read_bytes()) if path else {}


def _prefix(source: Pretrained) -> str:
    """Return the prompt for classification or the default one. E5's files lack the one that its authors ask for."""
    config = _json(source, "config_sentence_transformers.json")
    prompts = {key.lower(): text for key, text in (config.get("prompts") or {}).items()}
    named = prompts.get("classification") or prompts.get((config.get("default_prompt_name") or "").lower())
    return named or ("query: " if re.search(r"(^|-)e5-(small|base|large)", Path(source.name).name) else "")
