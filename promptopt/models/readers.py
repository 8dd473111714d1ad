"""Two ways to get a model's predictions at chosen positions: its own forward, and the fast path."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutput

from promptopt.models.architectures import describe
from promptopt.models.encoding import Row
from promptopt.models.forward import by_tokens
from promptopt.models.interface import Kind
from promptopt.models.packed import PackedRows
from promptopt.models.prefixes import PrefixTries
from promptopt.models.steppers import PlainStepper, SharedStepper, Stepper, encode_sources, padded

log = logging.getLogger(__name__)

TOLERANCE = 1e-3
# Whole-vocabulary logits are large, so they are made for this many positions at a time.
LOGIT_ROWS = 256


class Reader(Protocol):
    def read(self, rows: Sequence[Row], tokens: Tensor, normalize: bool, batch_tokens: int) -> Tensor:
        """[every read of every row, tokens]: logits, or log-probabilities over the whole vocabulary."""

    def stepper(self) -> Stepper:
        """For one batch of generations."""

    def release(self) -> None:
        """Drop whatever is kept between calls."""


class PlainReader:
    """The model's own forward on length-sorted, padded batches. It serves any architecture."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def read(self, rows: Sequence[Row], tokens: Tensor, normalize: bool, batch_tokens: int) -> Tensor:
        order = sorted(range(len(rows)), key=lambda i: len(rows[i].ids))
        found = {}
        for batch in by_tokens(order, lambda i: len(rows[i].ids), min(batch_tokens, 8 * LOGIT_ROWS)):
            for i, logits in zip(batch, self._logits([rows[i] for i in batch]), strict=True):
                found[i] = (logits.float().log_softmax(-1) if normalize else logits.float())[:, tokens]
        return torch.cat([found[i] for i in range(len(rows))])

    def stepper(self) -> Stepper:
        return PlainStepper(self.model)

    def release(self) -> None:
        pass

    def _logits(self, rows: Sequence[Row]) -> list[Tensor]:
        if self.model.config.is_encoder_decoder:
            states, mask = encode_sources(self.model, rows)
            ids, _ = padded([row.ids[row.shared :] for row in rows], self.model.device)
            given = {"encoder_outputs": BaseModelOutput(states), "decoder_input_ids": ids, "use_cache": False}
            logits = self.model(**given, attention_mask=mask).logits
            return [each[[read - row.shared for read in row.reads]] for row, each in zip(rows, logits, strict=True)]
        ids, mask = padded([row.ids for row in rows], self.model.device)
        ids = ids.masked_fill(mask == 0, getattr(self.model.config, "pad_token_id", None) or 0)
        logits = self.model(input_ids=ids, attention_mask=mask).logits
        return [each[list(row.reads)] for row, each in zip(rows, logits, strict=True)]


class FastReader:
    def __init__(self, engine: PackedRows | PrefixTries, output_embedding: Any) -> None:
        self.engine = engine
        self.output_embedding = output_embedding
        self.weight, self.bias = output_embedding.weight, output_embedding.bias

    def read(self, rows: Sequence[Row], tokens: Tensor, normalize: bool, batch_tokens: int) -> Tensor:
        states, places = self.engine.states(rows, batch_tokens)
        # GPT-2's logits lie near -100, where bf16 cannot tell label words apart.
        with torch.autocast(tokens.device.type, enabled=False):
            features = self.engine.network.head(states.float())
            if not normalize:
                bias = None if self.bias is None else self.bias[tokens]
                return functional.linear(features, self.weight[tokens], bias)[places]
            chunks = (functional.linear(chunk, self.weight, self.bias) for chunk in features.split(LOGIT_ROWS))
            return torch.cat([logits.log_softmax(-1)[:, tokens] for logits in chunks])[places]

    def stepper(self) -> Stepper:
        assert isinstance(self.engine, PrefixTries)
        return SharedStepper(self.engine, self.output_embedding)

    def release(self) -> None:
        self.engine.release()


@torch.no_grad()
def choose_reader(model: Any, kind: Kind, max_length: int, cache_bytes: int, probes: Sequence[Row]) -> Reader:
    """The fast path, if there is one for this model and it agrees with the model's own forward on `probes`."""
    plain = PlainReader(model)
    if kind == "seq2seq":
        return plain
    output_embedding = model.get_output_embeddings()
    try:
        network = describe(model, max_length)
        if network is None:
            log.info("There is no fast path for this %s model, so scoring is slower.", model.config.model_type)
            return plain
        engine = PackedRows(network) if kind == "masked" else PrefixTries(network, cache_bytes)
        fast = FastReader(engine, output_embedding)
        tokens = torch.arange(0, len(output_embedding.weight), 7, device=model.device)
        error = (fast.read(probes, tokens, False, 512) - plain.read(probes, tokens, False, 512)).abs().max()
        if error <= TOLERANCE:
            fast.release()
            return fast
        problem = f"its logits are off by {error:.2g}"
    except (AttributeError, RuntimeError, TypeError) as failure:  # transformers or torch has moved a part
        problem = str(failure)
    log.warning("The fast path does not match this model (%s). Using the slower plain path.", problem)
    return plain
