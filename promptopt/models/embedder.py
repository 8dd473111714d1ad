"""A frozen sentence embedder. sentence-transformers runs it, on tokens in which no user's text is a control token."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from promptopt import onednn
from promptopt.errors import UserError
from promptopt.models.encoding import Encoder
from promptopt.models.fingerprints import PROBE, rounded
from promptopt.models.interface import Segment
from promptopt.models.local.text_model import in_batches
from promptopt.pretrained import SAFE_LOADING, Pretrained, find

MOST_TOKENS = 512
# How much of the embedder's own files applies: all, only its pooling and plain layers, or none but a mean.
Applies = Literal["all", "layers", "mean"]
# It stands in for a text, to show what a chat template puts around one.
_MARK = "promptopt"


@dataclass(frozen=True)
class EmbedderPlan:
    """An embedder before its weights load. Without a `max_length`, it reads as many tokens as its files say."""

    source: Pretrained
    prefix: str = ""
    applies: Applies = "all"
    max_length: int | None = None


def plan_embedder(
    name: str, revision: str | None, key: str | None = "task.embedder", applies: Applies = "all"
) -> EmbedderPlan:
    """Fetch the embedder's small files now. sentence-transformers would take one that it cannot fetch for absent."""
    source = find(name, revision, key)
    if applies == "mean":
        return EmbedderPlan(source, applies=applies)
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
    return EmbedderPlan(source, _prefix(source), applies)


class Embedder(nn.Module):
    """It turns a text, or its token ids, into a vector of length 1."""

    def __init__(self, plan: EmbedderPlan, device: torch.device) -> None:
        super().__init__()
        self.plan = plan
        self.model = _load(plan, device)
        self.max_length = plan.max_length or min(self.model.max_seq_length, plan.source.positions, MOST_TOKENS)
        self.encoder = Encoder(plan.source.tokenizer, "masked")
        self._more: dict[str, Any] = {}
        self._width = None
        if plan.applies == "all":
            self._follow_the_files()

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        onednn.speed_up(self)
        return in_batches(self, self.model.device, [ids or [0] for ids in self.tokens(texts, self.max_length)])

    def tokens(self, texts: Sequence[str], max_length: int) -> list[list[int]]:
        if self.encoder.chat:
            return [list(row.ids) for row in self.encoder.encode([(Segment("text", x),) for x in texts], max_length)]
        return self.encoder.texts([self.plan.prefix + text for text in texts], max_length)

    def fingerprint(self) -> list[float]:
        (vector,) = self.embed([PROBE])
        return rounded(vector[:16] * len(vector) ** 0.5)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        ids = ids.masked_fill(mask == 0, getattr(self.plan.source.config, "pad_token_id", None) or 0)
        found = self.model({"input_ids": ids, "attention_mask": mask, **self._more})
        return nn.functional.normalize(found["sentence_embedding"][:, : self._width])

    def _follow_the_files(self) -> None:
        """Take over the library's lower-casing, chat template, pooling of the prompt and width."""
        tokenizer = self.model.tokenizer
        given = self.model.preprocess([_MARK], prompt=self.plan.prefix)
        wanted = given.pop("input_ids")[0].tolist()
        self.encoder = Encoder(tokenizer, "masked")
        if given.get("modality") == "message":
            before, _, after = tokenizer.decode(wanted).partition(_MARK)
            self.encoder = Encoder(tokenizer, "causal", (before, after))
        if self.tokens([_MARK], MOST_TOKENS) != [wanted] and len(wanted) < self.max_length:
            raise UserError(f"promptopt cannot prepare texts as {self.plan.source.name} asks. Change task.embedder.")
        self._more = {key: given[key] for key in ("modality", "prompt_length") if key in given}
        self._width = self.model.truncate_dim


def _load(plan: EmbedderPlan, device: torch.device) -> Any:
    # This import takes seconds, which a run that finds its embeddings in the cache is spared.
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    source = plan.source
    options = SAFE_LOADING | {"dtype": torch.float32}
    with source.loading():
        if plan.applies == "mean":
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
    for layer in model if plan.applies == "layers" else ():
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
