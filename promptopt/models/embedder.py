"""A frozen sentence embedder. It gives what sentence-transformers gives, but no user's text is a control token."""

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
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel

from promptopt import onednn
from promptopt.errors import UserError
from promptopt.models.backends import run_padded
from promptopt.models.encoding import Encoder
from promptopt.models.lowering import lower
from promptopt.models.model import PROBE, Model, Segment
from promptopt.models.store import Store
from promptopt.models.text_model import MAX_TOKENS, read_rows
from promptopt.pretrained import SAFE_LOADING, Pretrained, find, pick_device

log = logging.getLogger(__name__)

# How much of the embedder's own files applies: all, only its pooling and plain layers, or none but a mean.
Applies = Literal["all", "layers", "mean"]
# It stands in for a text, to show what a chat template puts around one.
_MARK = "promptopt"
# An embedder with only these layers and options runs without the library.
PLAIN_LAYERS = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
PLAIN_OPTIONS = {"__version__", "max_seq_length", "word_embedding_dimension", "pooling_mode_mean_tokens"}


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
        self.encoder = embedder.encoder
        self._is_plain = embedder.applies == "mean" or _takes_the_mean(self.source)
        self._more: dict[str, Any] = {}
        self._width = None
        if self._is_plain:
            self.model = self.source.load(AutoModel, device)
            own_limit = _json(self.source, "sentence_bert_config.json").get("max_seq_length")
        else:
            self.model = _library_model(self.source, embedder.applies, device)
            own_limit = self.model.max_seq_length
        own_limit = own_limit or self.source.tokenizer.model_max_length
        self.limit = embedder.asked_length or min(own_limit, self.source.positions, MAX_TOKENS)
        if embedder.applies == "all" and not self._is_plain:
            self._follow_the_files()

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        rows = [ids or [0] for ids in self.tokens(texts, self.limit)]
        found = read_rows(self.model, rows, lambda ids, mask, _: self(ids, mask))
        return torch.stack(found).cpu().numpy()

    def lower(self) -> None:
        lower(self.model, self.embed)

    def tokens(self, texts: Sequence[str], max_length: int) -> list[list[int]]:
        if self.encoder.chat:
            return [list(row.ids) for row in self.encoder.encode([(Segment("text", x),) for x in texts], max_length)]
        return self.encoder.texts([self.prefix + text for text in texts], max_length)

    def fingerprint(self) -> np.ndarray:
        (vector,) = self.embed([PROBE])
        return vector[:16] * len(vector) ** 0.5

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        if self._is_plain:
            states = run_padded(self.model, ids, mask).last_hidden_state
            return nn.functional.normalize((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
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


def _takes_the_mean(source: Pretrained) -> bool:
    """Return whether its files ask for nothing but the mean of the last states, as most embedders' do."""
    modules = _json(source, "modules.json")
    if not modules:
        return True
    layers = [(each["type"].rpartition(".")[2], each["path"]) for each in modules]
    if layers not in (PLAIN_LAYERS, PLAIN_LAYERS[:2]) or source.tokenizer.chat_template:
        return False
    pooling = _json(source, "1_Pooling/config.json")
    files = _json(source, "sentence_bert_config.json") | _json(source, "config_sentence_transformers.json") | pooling
    return "include_prompt" not in pooling and {key for key, value in files.items() if value} == PLAIN_OPTIONS


def _library_model(source: Pretrained, applies: Applies, device: torch.device) -> Any:
    # This import takes seconds.
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    with source.loading():
        model = SentenceTransformer(
            source.name,
            revision=source.hub_revision,
            device=str(device),
            # With the weights in one file, all that is needed is now on disk, and the library asks the hub nothing.
            local_files_only=source.file("model.safetensors") is not None,
            model_kwargs=dict(SAFE_LOADING),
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
