"""A frozen sentence embedder, run as its sentence-transformers files say."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel

from promptopt import onednn
from promptopt.errors import UserError
from promptopt.models.encoding import Encoder
from promptopt.models.fingerprints import PROBE, rounded
from promptopt.models.local.text_model import in_batches, run_padded
from promptopt.pretrained import Pretrained, find

# The tokens that are read where a model's files name no limit, and the most that are ever read.
USUAL_TOKENS, MOST_TOKENS = 256, 512
# In the order in which sentence-transformers joins them.
POOLINGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "lasttoken": "lasttoken"}
ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}


@dataclass(frozen=True)
class EmbedderPlan:
    """An embedder before its weights load. The defaults give the mean of a text's last states."""

    source: Pretrained
    max_length: int
    prefix: str = ""
    pooling: tuple[str, ...] = ("mean",)
    # The folders of the layers that follow the pooling: for each, its path and its activation, or `Normalize`.
    layers: tuple[tuple[str, str], ...] = ()

    @property
    def is_mean(self) -> bool:
        return self == EmbedderPlan(self.source, self.max_length)

    @property
    def recipe(self) -> str:
        return json.dumps([self.prefix, self.pooling, self.layers])

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.source.tokenizer, "masked")


def plan_embedder(name: str, revision: str | None, key: str | None = "task.embedder") -> EmbedderPlan:
    source = find(name, revision, key)
    modules = [(each["type"].rpartition(".")[2], each["path"]) for each in _json(source, "modules.json")]
    if source.config.is_encoder_decoder or not (modules or type(source.config) in MODEL_FOR_MASKED_LM_MAPPING):
        raise UserError(f"task.embedder must be a text encoder, but {name} is a {source.config.model_type} model.")
    pooling: tuple[str, ...] = ("mean",)
    layers = []
    for kind, path in modules:
        config = _json(source, f"{path}/config.json") if kind in ("Pooling", "Dense") else {}
        activation = config.get("activation_function", "").rpartition(".")[2]
        if kind == "Pooling":
            pooling = _pooling(name, config)
        elif activation in ACTIVATIONS or kind == "Normalize":
            layers.append((path, activation or kind))
        elif kind != "Transformer":
            raise UserError(f"The embedder {name} has a {kind} layer that promptopt cannot run. Change task.embedder.")
    # Every embedding is scaled to length 1 in the end.
    if layers and layers[-1][1] == "Normalize":
        layers.pop()
    limit = _json(source, "sentence_bert_config.json").get("max_seq_length") or USUAL_TOKENS
    return EmbedderPlan(source, min(limit, source.positions, MOST_TOKENS), _prefix(source), pooling, tuple(layers))


class Embedder(nn.Module):
    """From a text, or from its token ids, to a vector of length 1."""

    def __init__(self, plan: EmbedderPlan, device: torch.device) -> None:
        super().__init__()
        self.plan, self.model = plan, plan.source.load(AutoModel, device)
        self.layers = nn.Sequential(*(_layer(plan.source, *each) for each in plan.layers)).to(device)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        onednn.speed_up(self)
        rows = self.plan.encoder.texts([self.plan.prefix + text for text in texts], self.plan.max_length)
        return in_batches(self, self.model.device, [ids or [0] for ids in rows])

    def fingerprint(self) -> list[float]:
        (vector,) = self.embed([PROBE])
        return rounded(vector[:16] * len(vector) ** 0.5)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states, seen = run_padded(self.model, ids, mask).last_hidden_state, mask[..., None]
        poolings = {
            "cls": lambda: states[:, 0],
            "max": lambda: states.masked_fill(seen == 0, -1e9).amax(1),
            "mean": lambda: (states * seen).sum(1) / seen.sum(1),
            "lasttoken": lambda: (states * seen * (seen.cumsum(1) == seen.sum(1, keepdim=True))).sum(1),
        }
        return nn.functional.normalize(self.layers(torch.cat([poolings[name]() for name in self.plan.pooling], 1)))


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


def _json(source: Pretrained, name: str) -> Any:
    path = source.file(name)
    return json.loads(path.read_bytes()) if path else {}


def _pooling(name: str, config: dict[str, Any]) -> tuple[str, ...]:
    """Newer files name the modes, and older ones have a flag for each."""
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if "pooling_mode_" in key and on]
    flagged = [POOLINGS[key] for key in POOLINGS if key in flags] + [key for key in flags if key not in POOLINGS]
    named = config.get("pooling_mode") or flagged
    modes = (named,) if isinstance(named, str) else tuple(named)
    if not modes or not set(modes) <= set(POOLINGS.values()):
        raise UserError(f"The embedder {name} pools in a way that promptopt cannot, {modes}. Change task.embedder.")
    return modes


def _prefix(source: Pretrained) -> str:
    """E5's files do not hold the prefix that its authors ask for."""
    config = _json(source, "config_sentence_transformers.json")
    prompts = {key.lower(): text for key, text in (config.get("prompts") or {}).items()}
    named = prompts.get("classification") or prompts.get((config.get("default_prompt_name") or "").lower())
    return named or ("query: " if re.search(r"(^|-)e5-(small|base|large)", Path(source.name).name) else "")


def _layer(source: Pretrained, folder: str, activation: str) -> nn.Module:
    if activation == "Normalize":
        return _Normalize()
    if (file := source.file(f"{folder}/model.safetensors")) is None:
        raise UserError(f"Could not load {folder} of {source.name}, whose weights must be safetensors.")
    weights = {key.removeprefix("linear."): each for key, each in load_file(file).items()}
    linear = nn.utils.skip_init(nn.Linear, *weights["weight"].shape[::-1], bias="bias" in weights)
    linear.load_state_dict(weights)
    return nn.Sequential(linear, ACTIVATIONS[activation]()).requires_grad_(False)
