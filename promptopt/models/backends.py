"""Running a model through its own forward pass, and choosing the fastest backend that agrees with that."""

import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from promptopt import onednn
from promptopt.deadline import check_time
from promptopt.errors import UserError
from promptopt.models import lowering
from promptopt.models.encoding import Row
from promptopt.models.fast import LOGIT_ROWS, FastBackend, PrefixTries, output_logits
from promptopt.models.model import Input, Kind, Precision, Segment
from promptopt.models.network import describe

log = logging.getLogger(__name__)

# A batch's token ids or states, and their mask.
Masked = tuple[Tensor, Tensor]
# On a CPU, a batch's activations should stay near the cache. A GPU needs large batches to be busy.
BATCH_TOKENS = {"cpu": 1536, "mps": 4096, "cuda": 32768}
# The largest differences in a logit that count as rounding. Quantised layers compute in half precision.
FAST_TOLERANCE = 1e-3
PLAIN_TOLERANCE = 1e-2
QUANTISED_TOLERANCE = 0.5
PROBE_BATCH_TOKENS = 512
# Mixed lengths, a shared text and prompts that share a start, so that every mechanism is exercised.
PROBES: list[Input] = [
    (Segment("text", text), Segment("prompt", prompt), Segment("answer"))
    for text in ("Rain.", "The last train left before we had found the right platform.")
    for prompt in (" It is", " It was")
]
CALIBRATION: list[Input] = [
    (Segment("text", text), Segment("prompt", prompt), Segment("answer"))
    for text in lowering.CALIBRATION
    for prompt in (" It is", " This was about")
]


def lower_precisions(device: torch.device, width: int, rough: bool = False) -> tuple[Precision, ...]:
    """Return the precisions to try in turn, for a model with hidden states of this width.

    With only AVX2, int8 is still about 1.5 times as fast as fp32, but it is `rough`: its weights have 7 bits.
    """
    if device.type == "cuda":
        return ("bf16", "tf32") if torch.cuda.is_bf16_supported(False) else ()
    if device.type != "cpu" or width < lowering.NARROWEST:
        return ()
    bf16: tuple[Precision, ...] = ("bf16",) if onednn.cpu_has("avx512_bf16", "amx_bf16") else ()
    tries_int8 = onednn.has_vnni() or (rough and not bf16 and onednn.cpu_has("avx2"))
    return (*bf16, "int8") if tries_int8 and onednn.has_int8() else bf16


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """Compute without gradients and in this precision, whatever the host program has set."""
    with ExitStack() as stack:
        if device.type == "cuda":
            cuda = torch.backends.cuda
            stack.callback(setattr, cuda.matmul, "fp32_precision", cuda.matmul.fp32_precision)
            stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
            cuda.enable_cudnn_sdp(False)  # It builds a plan for every new shape.
        stack.callback(onednn.MODE.reset, onednn.MODE.set(precision))
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            yield


def read_padded(
    model: Any, rows: Sequence[Sequence[int]], limit: int, run: Callable[[Tensor, Tensor, list[int]], Any]
) -> list[Tensor]:
    """Return what `run` gives for each row of tokens, from a batch's ids, its mask and the places of its rows.

    Rows of like length share a batch of at most `limit` tokens. Padding changes a row's last bits, which each rounding
    to int8 enlarges. So in int8 a row's own length decides its padding, and the rest of its batch has no effect on it.
    """
    is_int8 = lowering.is_int8(model)
    lengths = [_rounded_up(len(row)) if is_int8 else len(row) for row in rows]
    # A batch also ends where its padding would cost more than another pass does.
    most_padding = 0 if is_int8 else limit // 12
    batches: list[list[int]] = []
    tokens = 0
    for place in sorted(range(len(rows)), key=lengths.__getitem__):
        tokens += lengths[place]
        if batches and (len(batches[-1]) + 1) * lengths[place] <= min(limit, tokens + most_padding):
            batches[-1].append(place)
        else:
            batches.append([place])
            tokens = lengths[place]
    found: dict[int, Tensor] = {}
    for batch in batches:
        check_time()
        ids, mask = padded([rows[place] for place in batch], model.device, length=lengths[batch[-1]])
        found.update(zip(batch, run(ids, mask, batch), strict=True))
    return [found[place] for place in range(len(rows))]


def _rounded_up(length: int) -> int:
    """Add about 3%, so that more rows have the same length. A long row may be near the model's limit."""
    step = 2 ** max(1, length.bit_length() - 4) if length < 256 else 1
    return step * math.ceil(length / step)


def padded(rows: Sequence[Sequence[int]], device: torch.device, side: str = "right", length: int = 0) -> Masked:
    """Return token ids of at least this length, and their attention mask."""
    ids = np.full((len(rows), max(length, *map(len, rows))), -1)
    for own, row in zip(ids, rows, strict=True):
        own[slice(len(row)) if side == "right" else slice(-len(row), None)] = row
    found = torch.as_tensor(ids, device=device)
    return found.clamp(min=0), (found >= 0).long()


def run_padded(model: Any, ids: Tensor, mask: Tensor, **more: Any) -> Any:
    """Some models count positions from the tokens that are not padding."""
    ids = ids.masked_fill(mask == 0, getattr(model.config, "pad_token_id", None) or 0)
    return model(input_ids=ids, attention_mask=mask, **more)


def encode_sources(model: Any, rows: Sequence[Row], batch_tokens: int = sys.maxsize) -> Masked:
    """Return a seq2seq model's encoder states, padded with zeros, and their mask. Each distinct input runs once."""
    encoder = model.get_encoder()
    sources = [row.ids[: row.shared] for row in rows]
    distinct = list(dict.fromkeys(sources))
    states = read_padded(encoder, distinct, batch_tokens, lambda ids, mask, _: run_padded(encoder, ids, mask)[0])
    found = {ids: own[: len(ids)] for ids, own in zip(distinct, states, strict=True)}
    return pad_sequence([found[each] for each in sources], True), padded(sources, model.device)[1]


class _Reached(Exception):
    """It ends a forward pass at the output layer, and carries that layer's input."""


class PlainBackend:
    """The model's own forward pass, on padded batches or else on one row at a time."""

    # The most tokens that a row may have.
    longest = math.inf
    # For states, a decoder takes this many of its encoder's batches at once.
    decoded_batches = 1

    def __init__(self, model: Any, batched: bool = True, narrow: bool = False) -> None:
        """With `narrow`, the output layer is given only the positions that are read, which suits any architecture."""
        self.model = model
        self.batched = batched
        self.narrow = narrow

    def read(self, rows: Sequence[Row], tokens: Tensor | slice, normalize: bool, batch_tokens: int) -> Tensor:
        """Return [every read of every row, tokens]: logits, or log-probabilities over the whole vocabulary."""

        def forward(batch: list[Row], given: Masked) -> list[Tensor]:
            found = (each.float() for each in self._logits(batch, given))
            return [(each.log_softmax(-1) if normalize else each)[:, tokens] for each in found]

        return self._gather(rows, batch_tokens, min(batch_tokens, 8 * LOGIT_ROWS), forward)

    def states(self, rows: Sequence[Row], batch_tokens: int, wide: bool = False) -> Tensor:
        """Return [every read of every row, width]: the output layer's input and, with `wide`, the encoder's mean."""

        def with_means(batch: list[Row], given: Masked) -> Sequence[Tensor]:
            encoded, mask = given
            means = encoded.sum(1) / mask.sum(1, keepdim=True)
            return torch.hstack([torch.cat([*self._states(batch, given)]), means]).split(1)

        return self._gather(
            rows, batch_tokens, self.decoded_batches * batch_tokens, with_means if wide else self._states
        )

    def release(self) -> None:
        """Nothing is kept between calls."""

    def _gather(self, rows: Sequence[Row], batch_tokens: int, limit: int, forward: Callable[..., Any]) -> Tensor:
        """`forward` is given each batch of up to `limit` tokens, with its ids or else its encoder's states."""
        is_seq2seq = self.model.config.is_encoder_decoder

        def run(ids: Tensor, mask: Tensor, places: list[int]) -> Any:
            batch = [rows[place] for place in places]
            return forward(batch, encode_sources(self.model, batch, batch_tokens) if is_seq2seq else (ids, mask))

        last = self.model.get_decoder() if is_seq2seq else self.model
        return torch.cat(read_padded(last, [row.ids for row in rows], limit if self.batched else 0, run)).float()

    def _states(self, rows: list[Row], given: Masked) -> Sequence[Tensor]:
        def stop(layer: Any, inputs: tuple[Tensor]) -> None:
            raise _Reached(*inputs)

        try:
            with self.model.get_output_embeddings().register_forward_pre_hook(stop):
                self._forward(rows, given)
        except _Reached as reached:
            return self._at_reads(reached.args[0], rows)
        raise LookupError("The model does not call its output layer.")

    def _logits(self, rows: list[Row], given: Masked) -> Sequence[Tensor]:
        if not self.narrow:
            return self._at_reads(self._forward(rows, given).logits, rows)
        layer = self.model.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, inputs: torch.cat(self._at_reads(inputs[0], rows))[None]):
            return self._forward(rows, given).logits[0].split([len(row.reads) for row in rows])

    def _forward(self, rows: list[Row], given: Masked) -> Any:
        if not self.model.config.is_encoder_decoder:
            return run_padded(self.model, *given)
        states, mask = given
        ids, _ = padded([row.ids[row.shared :] for row in rows], self.model.device)
        encoded = BaseModelOutput(states)
        return self.model(encoder_outputs=encoded, attention_mask=mask, decoder_input_ids=ids, use_cache=False)

    def _at_reads(self, outputs: Tensor, rows: list[Row]) -> list[Tensor]:
        skips_source = self.model.config.is_encoder_decoder
        reads = ([read - row.shared * skips_source for read in row.reads] for row in rows)
        return [output[own] for output, own in zip(outputs, reads, strict=True)]


class T5Backend(PlainBackend):
    """T5's own encoder, and a shorter way through the decoder where only its first token is read.

    With one query, the keys and values of cross-attention need not be computed for each of the encoder's tokens. The
    key weights are folded into the query, and the value weights are applied once, to the weighted sum of the states.
    """

    decoded_batches = 8

    def read(self, rows: Sequence[Row], tokens: Tensor | slice, normalize: bool, batch_tokens: int) -> Tensor:
        if any(len(row.ids) > row.shared + 1 for row in rows):
            return super().read(rows, tokens, normalize, batch_tokens)
        return output_logits(self.model.get_output_embeddings(), self.states(rows, batch_tokens), tokens, normalize)

    def _states(self, rows: list[Row], given: Masked) -> Sequence[Tensor]:
        if any(len(row.ids) > row.shared + 1 for row in rows):
            return super()._states(rows, given)
        decoder = self.model.get_decoder()
        state = decoder.embed_tokens(torch.tensor([row.ids[-1] for row in rows], device=self.model.device))
        for own, cross, feed_forward in (block.layer for block in decoder.block):
            # A lone token attends only to itself.
            state = state + own.SelfAttention.o(own.SelfAttention.v(own.layer_norm(state)))
            state = feed_forward(state + _attended(cross.EncDecAttention, cross.layer_norm(state), *given))
        state = decoder.final_layer_norm(state)
        return (state * self.model.model_dim**-0.5 if self.model.config.scale_decoder_outputs else state).split(1)


def _attended(attention: Any, state: Tensor, encoded: Tensor, mask: Tensor) -> Tensor:
    heads = attention.n_heads
    keys, values = (layer.weight.unflatten(0, (heads, -1)) for layer in (attention.k, attention.v))
    queries = torch.einsum("rhk,hkw->rhw", attention.q(state).unflatten(1, (heads, -1)), keys)
    shares = (queries @ encoded.mT).float().masked_fill(mask[:, None] == 0, -torch.inf).softmax(-1)
    return attention.o(torch.einsum("rhw,hkw->rhk", shares @ encoded, values).flatten(1))


Backend = PlainBackend | FastBackend


def choose_backend(model: Any, kind: Kind, max_length: int, cache_bytes: int, probes: Sequence[Row]) -> Backend:
    """Return the fastest backend that gives the logits that the model gives for each of `probes` alone."""
    name = model.config.model_type
    alone = PlainBackend(model, batched=False)
    try:
        wanted = all_logits(alone, probes)
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"This {name} model cannot run on text alone ({error}). Choose another task_lm.") from error

    def differs(backend: Backend, allowed: float = tolerance(model)) -> str | None:
        return mismatch(lambda: all_logits(backend, probes) - wanted, allowed)

    problem = None
    try:
        network = describe(model, max_length)
    except (AttributeError, RuntimeError, TypeError) as error:  # transformers or torch has moved a part.
        network = None
        problem = str(error)
    if network and network.longest >= max(len(row.ids) for row in probes):
        fast = FastBackend(model, network) if kind == "masked" else PrefixTries(model, network, cache_bytes)
        if not (problem := differs(fast, FAST_TOLERANCE)):
            fast.release()
            return fast
    if problem:
        log.warning("The fast path does not match this model (%s). Using the slower plain path.", problem)
    elif kind != "seq2seq":
        log.info("There is no fast path for this %s model, so scoring is slower.", name)
    if name in ("t5", "mt5") and not differs(short := T5Backend(model, narrow=True), FAST_TOLERANCE):
        return short
    # A label word of several tokens is read in one pass, which is right only if later tokens change no logit.
    longer = [replace(probes[0], ids=probes[0].ids + probes[0].ids[-2:])]
    if kind == "causal" and (all_logits(alone, longer) - wanted[0]).abs().max() > tolerance(model):
        raise UserError(f"This {name} model reads ahead, so it cannot predict a next token. Choose another task_lm.")
    if problem := differs(PlainBackend(model)):
        log.warning("Padding changes this model's scores (%s). It reads one input at a time, which is slow.", problem)
        return alone
    return PlainBackend(model, narrow=not differs(PlainBackend(model, narrow=True)))


def all_logits(backend: Backend, rows: Sequence[Row], batch_tokens: int = PROBE_BATCH_TOKENS) -> Tensor:
    return backend.read(rows, slice(None), False, batch_tokens)


def tolerance(model: Any) -> float:
    return QUANTISED_TOLERANCE if getattr(model.config, "quantization_config", None) else PLAIN_TOLERANCE


def mismatch(difference: Callable[[], Tensor], allowed: float) -> str | None:
    try:
        error = difference().abs().max()
    except Exception as failure:  # Each model family fails in its own way.
        return f"{type(failure).__name__}: {failure}"
    return None if error <= allowed else f"its logits are off by {error:.2g}"
