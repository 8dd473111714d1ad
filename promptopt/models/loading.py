"""From settings to a task LM, in two stages, so that mistakes surface before the weights load."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
)

from promptopt.errors import UserError
from promptopt.models.encoding import Encoder
from promptopt.models.interface import Kind
from promptopt.models.local import LocalLM
from promptopt.pretrained import Pretrained, find

# On a CPU, a batch's activations should stay near the cache. A GPU needs large batches to be busy.
BATCH_TOKENS = {"cpu": 1536, "mps": 4096, "cuda": 32768}


@dataclass(frozen=True)
class ModelPlan:
    source: Pretrained
    encoder: Encoder

    def input_limit(self, max_length: int, words: Iterable[str]) -> int:
        """At most `max_length` tokens, and few enough to leave the model room for the longest label word."""
        config = self.source.config
        positions = getattr(config, "max_position_embeddings", None) or self.source.tokenizer.model_max_length
        if "roberta" in config.model_type or config.model_type in {"camembert", "mpnet"}:
            positions -= 2  # their positions start at 2
        return min(max_length, positions + 1 - max((len(self.encoder.word(word)) for word in words), default=1))

    def load(self, device: torch.device, max_length: int, batch_tokens: int | None, prefix_cache_mb: int) -> LocalLM:
        auto_class = AutoModelForMaskedLM if self.encoder.kind == "masked" else AutoModelForCausalLM
        model = self.source.load(auto_class, device)
        batch_tokens = batch_tokens or BATCH_TOKENS[device.type]
        return LocalLM(model, self.encoder, max_length, batch_tokens, prefix_cache_mb * 2**20)


def plan_model(name: str, revision: str | None) -> ModelPlan:
    source = find(name, revision, "task_lm.name")
    return ModelPlan(source, Encoder(source.tokenizer, _kind(source)))


def _kind(source: Pretrained) -> Kind:
    config = source.config
    if not config.is_encoder_decoder:
        masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if masked and source.tokenizer.mask_token is not None:
            return "masked"
        if not masked and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return "causal"
    raise UserError(
        f"{source.name} is a {config.model_type} model. The task LM must be a masked model with a mask token "
        "(such as RoBERTa or BERT) or a causal one (such as GPT-2 or Llama). Check task_lm.name."
    )
