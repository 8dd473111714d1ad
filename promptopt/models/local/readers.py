"""The ways to get a model's predictions at chosen positions: its own forward, and the fast path."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutput

from promptopt import onednn
from promptopt.models.encoding import Row
from promptopt.models.fast.forward import by_length
from promptopt.models.fast.packed import PackedRows
from promptopt.models.fast.prefixes import PrefixTries
from promptopt.models.fast.shared_text import SharedText
from promptopt.models.fast.t5 import first_state
from promptopt.models.local.steppers import PlainStepper, SharedStepper, Stepper, encode_sources, padded

# Whole-vocabulary logits are large, so they are made for this many positions at a time.
LOGIT_ROWS = 256
LIKELY_WORDS = 4000


class Backend(Protocol):
    """A way to run a model on rows of tokens."""

    # The most tokens that a row may have.
    longest: float

    def read(self, rows: Sequence[Row], tokens: Tensor | slice, normalize: bool, batch_tokens: int) -> Tensor:
        """[every read of every row, tokens]: logits, or log-probabilities over the whole vocabulary."""

    def states(self, rows: Sequence[Row], batch_tokens: int) -> Tensor:
        """[every read of every row, width]: what the output layer is given."""

    def stepper(self) -> Stepper:
        """For one batch of generations."""

    def release(self) -> None:
        """Drop whatever is kept between calls."""


class _Reached(Exception):
    """It ends a forward pass at the output layer, and carries that layer's input."""


class PlainReader:
    """The model's own forward pass, on length-sorted, padded batches or else on one row at a time."""

    longest = math.inf

    def __init__(self, model: Any, batched: bool = True, narrow: bool = False) -> None:
        """With `narrow`, the output layer is given only the positions that are read, which suits any architecture."""
        self.model, self.batched, self.narrow = model, batched, narrow

    def read(self, rows: Sequence[Row], tokens: Tensor | slice, normalize: bool, batch_tokens: int) -> Tensor:
        def take(logits: Tensor) -> Tensor:
            return (logits.float().log_softmax(-1) if normalize else logits.float())[:, tokens]

        def forward(batch: dict[str, Any], reads: list[list[int]]) -> Sequence[Tensor]:
            if not self.narrow:
                return _at(self.model(**batch).logits, reads)
            layer = self.model.get_output_embeddings()
            with layer.register_forward_pre_hook(lambda _, given: torch.cat(_at(given[0], reads))[None]):
                return self.model(**batch).logits[0].split(list(map(len, reads)))

        return self._gather(rows, batch_tokens, forward, take)

    def states(self, rows: Sequence[Row], batch_tokens: int) -> Tensor:
        def stop(layer: Any, given: tuple[Tensor]) -> None:
            raise _Reached(*given)

        def forward(batch: dict[str, Any], reads: list[list[int]]) -> Sequence[Tensor]:
            try:
                self.model(**batch)
            except _Reached as reached:
                return _at(reached.args[0], reads)
            raise LookupError("The model does not call its output layer.")

        with self.model.get_output_embeddings().register_forward_pre_hook(stop):
            return self._gather(rows, batch_tokens, forward, Tensor.float)

    def stepper(self) -> Stepper:
        return PlainStepper(self.model)

    def release(self) -> None:
        pass

    def _gather(
        self, rows: Sequence[Row], batch_tokens: int, forward: Callable[..., Any], take: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`take` of the output of `forward`, at the reads of each row in turn."""
        order, found = sorted(range(len(rows)), key=lambda i: len(rows[i].ids)), dict[int, Tensor]()
        for batch in by_length(
            order, lambda i: len(rows[i].ids), min(batch_tokens, 8 * LOGIT_ROWS) if self.batched else 0
        ):
            own, skips_source = [rows[i] for i in batch], self.model.config.is_encoder_decoder
            reads = [[read - row.shared * skips_source for read in row.reads] for row in own]
            found |= zip(batch, map(take, forward(self._arguments(own), reads)), strict=True)
        return torch.cat([found[i] for i in range(len(rows))])

    def _arguments(self, rows: Sequence[Row]) -> dict[str, Any]:
        if self.model.config.is_encoder_decoder:
            states, mask = encode_sources(self.model, rows)
            ids, _ = padded([row.ids[row.shared :] for row in rows], self.model.device)
            given = {"encoder_outputs": BaseModelOutput(states), "decoder_input_ids": ids, "use_cache": False}
            return given | {"attention_mask": mask}
        ids, mask = padded([row.ids for row in rows], self.model.device)
        ids = ids.masked_fill(mask == 0, getattr(self.model.config, "pad_token_id", None) or 0)
        return {"input_ids": ids, "attention_mask": mask}


class T5Reader(PlainReader):
    """The model's own encoder, and a shorter way through the decoder where only its first token is read."""

    def read(self, rows: Sequence[Row], tokens: Tensor | slice, normalize: bool, batch_tokens: int) -> Tensor:
        if any(len(row.ids) > row.shared + 1 for row in rows):
            return super().read(rows, tokens, normalize, batch_tokens)
        return _output(self.model.get_output_embeddings(), self.states(rows, batch_tokens), tokens, normalize)

    def states(self, rows: Sequence[Row], batch_tokens: int) -> Tensor:
        def forward(batch: dict[str, Any], reads: list[list[int]]) -> Sequence[Tensor]:
            encoded, mask = batch["encoder_outputs"].last_hidden_state, batch["attention_mask"]
            return first_state(self.model, batch["decoder_input_ids"][:, 0], encoded, mask).split(1)

        if any(len(row.ids) > row.shared + 1 for row in rows):
            return super().states(rows, batch_tokens)
        return self._gather(rows, batch_tokens, forward, Tensor.float)


def _at(outputs: Tensor, reads: list[list[int]]) -> list[Tensor]:
    return [output[own] for output, own in zip(outputs, reads, strict=True)]


class FastReader:
    """promptopt's own forward pass, which skips the work that no answer depends on."""

    def __init__(self, engine: PackedRows | PrefixTries | SharedText, output_embedding: Any) -> None:
        self.engine, self.longest = engine, engine.network.longest
        self.output_embedding = output_embedding

    def read(self, rows: Sequence[Row], tokens: Tensor | slice, normalize: bool, batch_tokens: int) -> Tensor:
        features, places = self._features(rows, batch_tokens)
        return _output(self.output_embedding, features, tokens, normalize)[places]

    def states(self, rows: Sequence[Row], batch_tokens: int) -> Tensor:
        features, places = self._features(rows, batch_tokens)
        return features[places]

    def _features(self, rows: Sequence[Row], batch_tokens: int) -> tuple[Tensor, list[int]]:
        states, places = self.engine.states(rows, batch_tokens)
        with torch.autocast(states.device.type, enabled=False):
            return self.engine.network.head(states.float()), places

    def stepper(self) -> Stepper:
        assert isinstance(self.engine, PrefixTries)
        return SharedStepper(self.engine, self.output_embedding)

    def release(self) -> None:
        self.engine.release()


class EstimatingReader(FastReader):
    """The fast path for a masked model's cheap steps, whose prompts share each text."""

    def __init__(self, exact: FastReader) -> None:
        super().__init__(SharedText(exact.engine.network), exact.output_embedding)

    def read(self, rows: Sequence[Row], tokens: Tensor | slice, normalize: bool, batch_tokens: int) -> Tensor:
        """Log-probabilities are over only the words that are likeliest in the whole batch."""
        layer, (features, places) = self.output_embedding, self._features(rows, batch_tokens)
        logits = _output(layer, features, tokens)
        if normalize:
            typical = _output(layer, features.mean(0), slice(None))
            typical[tokens] = torch.inf
            likely = typical.topk(min(LIKELY_WORDS, len(typical))).indices
            logits = logits - _output(layer, features, likely).logsumexp(1, keepdim=True)
        return logits[places]


def _output(layer: Any, features: Tensor, tokens: Tensor | slice, normalize: bool = False) -> Tensor:
    """The output layer, always in fp32: GPT-2's logits lie near -100, where bf16 cannot tell label words apart."""
    with torch.autocast(features.device.type, enabled=False):
        if not normalize:
            return functional.linear(features, layer.weight[tokens], None if layer.bias is None else layer.bias[tokens])
        chunks = (onednn.linear(chunk, layer.weight, layer.bias) for chunk in features.split(LOGIT_ROWS))
        return torch.cat([logits.log_softmax(-1)[:, tokens] for logits in chunks])


class UncachedStepper:
    """A stepper that reads each whole row again for every new token. It is slow, but needs no cache of the model's."""

    def __init__(self, reader: Backend, batch_tokens: int) -> None:
        self.reader, self.batch_tokens = reader, batch_tokens

    def start(self, rows: Sequence[Row]) -> Tensor:
        self._rows = rows
        return self.reader.read(rows, slice(None), False, self.batch_tokens)

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        grown = zip((self._rows[parent] for parent in parents), tokens, strict=True)
        return self.start([Row((*row.ids, token), (len(row.ids),), row.shared) for row, token in grown])
