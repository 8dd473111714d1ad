"""Each shortcut is compared with the model's own forward pass on one row at a time, and is used only if they agree."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from promptopt.errors import UserError
from promptopt.models.encoding import Row
from promptopt.models.fast.architectures import describe
from promptopt.models.fast.packed import PackedRows
from promptopt.models.fast.prefixes import PrefixTries
from promptopt.models.interface import Input, Kind, Segment
from promptopt.models.local.readers import Backend, FastReader, PlainReader, T5Reader, UncachedStepper
from promptopt.models.local.steppers import Stepper

log = logging.getLogger(__name__)

# The largest differences in a logit that count as rounding. Quantised layers compute in half precision.
FAST_TOLERANCE, PLAIN_TOLERANCE, QUANTISED_TOLERANCE = 1e-3, 1e-2, 0.5
BATCH_TOKENS = 512
# Mixed lengths, a shared text and prompts that share a start, so that every mechanism is exercised.
PROBES: list[Input] = [
    (Segment("text", text), Segment("prompt", prompt), Segment("answer"))
    for text in ("Rain.", "The last train left before we had found the right platform.")
    for prompt in (" It is", " It was")
]


@torch.no_grad()
def choose_reader(model: Any, kind: Kind, max_length: int, cache_bytes: int, probes: Sequence[Row]) -> Backend:
    """The fastest reader that gives the model's own logits on `probes`."""
    name, alone, batched = model.config.model_type, PlainReader(model, batched=False), PlainReader(model)
    try:
        wanted = _logits(alone, probes)
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"This {name} model cannot run on text alone ({error}). Choose another task_lm.") from error
    if kind != "seq2seq" and (fast := _fast_reader(model, kind, max_length, cache_bytes, probes, wanted)):
        return fast
    if name in ("t5", "mt5"):
        short = T5Reader(model, narrow=True)
        if not _mismatch(lambda: _logits(short, probes) - wanted, FAST_TOLERANCE):
            return short
    # A label word of several tokens is read in one pass, which is right only if later tokens change no logit.
    longer = [replace(probes[0], ids=probes[0].ids + probes[0].ids[-2:])]
    if kind == "causal" and (_logits(alone, longer) - wanted[0]).abs().max() > _tolerance(model):
        raise UserError(f"This {name} model reads ahead, so it cannot predict a next token. Choose another task_lm.")
    if problem := _mismatch(lambda: _logits(batched, probes) - wanted, _tolerance(model)):
        log.warning("Padding changes this model's scores (%s). It reads one input at a time, which is slow.", problem)
        return alone
    narrow = PlainReader(model, narrow=True)
    return batched if _mismatch(lambda: _logits(narrow, probes) - wanted, _tolerance(model)) else narrow


@torch.no_grad()
def can_step(model: Any, reader: Backend, probes: Sequence[Row]) -> bool:
    """Whether the reader's stepper, with its cache, gives the logits that reading each whole row again does."""

    def logits(stepper: Stepper) -> Tensor:
        tokens = probes[-1].ids
        # Rows branch and end, as they do in sampling.
        steps = [stepper.start(probes), stepper.advance([0, 0, 3], tokens[1:4]), stepper.advance([1, 2], tokens[4:6])]
        return torch.cat(steps)

    uncached = UncachedStepper(reader, BATCH_TOKENS)
    if problem := _mismatch(lambda: logits(reader.stepper()) - logits(uncached), _tolerance(model)):
        log.warning("This model's cache cannot be used (%s). It generates without one, which is slow.", problem)
    return not problem


def _fast_reader(
    model: Any, kind: Kind, max_length: int, cache_bytes: int, probes: Sequence[Row], wanted: Tensor
) -> FastReader | None:
    try:
        network = describe(model, max_length)
        if network is None:
            log.info("There is no fast path for this %s model, so scoring is slower.", model.config.model_type)
            return None
        engine = PackedRows(network) if kind == "masked" else PrefixTries(network, cache_bytes)
        fast = FastReader(engine, model.get_output_embeddings())
        if network.longest < max(len(row.ids) for row in probes):
            return None
        if not (problem := _mismatch(lambda: _logits(fast, probes) - wanted, FAST_TOLERANCE)):
            fast.release()
            return fast
    except (AttributeError, RuntimeError, TypeError) as error:  # transformers or torch has moved a part
        problem = str(error)
    log.warning("The fast path does not match this model (%s). Using the slower plain path.", problem)
    return None


def _logits(reader: Backend, rows: Sequence[Row]) -> Tensor:
    return reader.read(rows, slice(None), False, BATCH_TOKENS)


def _tolerance(model: Any) -> float:
    return QUANTISED_TOLERANCE if getattr(model.config, "quantization_config", None) else PLAIN_TOLERANCE


def _mismatch(difference: Callable[[], Tensor], tolerance: float) -> str | None:
    try:
        error = difference().abs().max()
    except Exception as failure:  # each model family fails in its own way
        return f"{type(failure).__name__}: {failure}"
    return None if error <= tolerance else f"its logits are off by {error:.2g}"
