"""The loaded weights of a local model, which compute its scores, states and outputs."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from promptopt import onednn
from promptopt.errors import RunError
from promptopt.models import backends
from promptopt.models.backends import Backend, PlainBackend
from promptopt.models.encoding import Row, Tokens
from promptopt.models.fast import FastBackend, SharedText, by_tokens
from promptopt.models.generation import MAX_NEW_TOKENS, SamplingJob, choose_stepper, sample, token_limit
from promptopt.models.lowering import lower
from promptopt.models.model import Decoding, Input, Precision, Request, Segment, source_text

if TYPE_CHECKING:
    from promptopt.models.local import LocalLM

log = logging.getLogger(__name__)

# Inputs are tokenized and read this many at a time, which keeps memory flat.
WINDOW = 1024
# A step of generation runs one token a row, so a batch may hold this many times `batch_tokens` when it ends.
GENERATION_ROOM = 8
Value = TypeVar("Value")


class Runner:
    """The loaded weights of a `LocalLM`. It computes what that class's methods of the same names return."""

    def __init__(self, lm: "LocalLM", device: torch.device) -> None:
        self.model, self.encoder = lm.load_weights(device)
        onednn.speed_up(self.model)
        self.max_length = lm.max_length
        # An input with a longer answer than one token may have this many.
        self.positions = min(lm.source.positions, lm.max_length + MAX_NEW_TOKENS)
        self.batch_tokens = lm.settings.batch_tokens or backends.BATCH_TOKENS[device.type]
        self._probes = self.encoder.encode(backends.PROBES, lm.max_length)
        cache_bytes = lm.settings.prefix_cache_mb * 2**20
        with backends.computing_in("fp32", device):
            self.backend = backends.choose_backend(self.model, lm.kind, self.positions, cache_bytes, self._probes)
        self._plain = PlainBackend(self.model, narrow=True)
        self._stepper_of = lru_cache(partial(choose_stepper, probes=self._probes))
        self._tokenize = lru_cache(maxsize=4096)(self.encoder.word)
        self._precision: Precision = "fp32"
        self._calibrated = False

    def allows_padding(self) -> bool:
        return self.backend.batched

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision) -> list[np.ndarray]:
        windows = (self._encode(inputs[start : start + WINDOW]) for start in range(0, len(inputs), WINDOW))
        return [scores for rows in windows for scores in self._score(rows, words, precision)]

    def estimate(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision) -> Any:
        if self.encoder.kind != "masked" or not isinstance(self.backend, FastBackend):
            return self.score(inputs, words, precision)
        groups = [hash(tuple(each for each in segments if each.role != "prompt")) for segments in inputs]
        rows = [replace(row, group=group) for row, group in zip(self._encode(inputs), groups, strict=True)]
        return self._score(rows, words, precision, SharedText(self.model, self.backend.network))

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        rows = self._encode(inputs)
        tokens = [token for (token,) in self.encoder.words(words)]
        return self._read(rows, tokens, True, "fp32").reshape(len(inputs), -1, len(words))

    def states(self, inputs: Sequence[Input]) -> np.ndarray:
        rows = self._encode(inputs)
        return self._compute(lambda: self._backend_of(rows).states(rows, self.batch_tokens), rows).cpu().numpy()

    def wide_states(self, inputs: Sequence[Input]) -> np.ndarray:
        rows = self._encode(inputs)
        backend = self.backend
        assert isinstance(backend, PlainBackend)
        return self._compute(lambda: backend.states(rows, self.batch_tokens, wide=True), rows).cpu().numpy()

    def lower(self) -> None:
        """A seq2seq reader spends its time in its encoder."""
        lower(self.model.get_encoder(), lambda texts: self.states([(Segment("text", x),) for x in texts]))

    def fingerprint(self) -> np.ndarray:
        return self._read(self._probes[-1:], list(self._probes[-1].ids[:16]), True, "fp32")[0]

    def output_rows(self, words: Sequence[str]) -> np.ndarray:
        layer = self.model.get_output_embeddings()
        weight = layer.weight.detach().cpu().numpy()
        bias = np.zeros(len(weight)) if layer.bias is None else layer.bias.detach().cpu().numpy()
        found = np.zeros((len(words), weight.shape[1] + 1), np.float32)
        for row, tokens in zip(found, map(list, self.encoder.words(words)), strict=True):
            if tokens:
                row[:-1] = weight[tokens].mean(0)
                row[-1] = bias[tokens].mean()
        return found

    def has_states(self) -> bool:
        layer = self.model.get_output_embeddings()
        if not isinstance(layer, torch.nn.Linear) or layer.out_features <= max(self._probes[0].ids):
            return False
        try:
            return bool(self.states(backends.PROBES[:1]).shape == (1, layer.in_features))
        except LookupError:
            return False

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        rows = self._encode([request.input for request in requests])
        jobs = []
        for request, row in zip(requests, rows, strict=True):
            text = source_text(request.input)
            room = self.positions - (len(self.encoder.decoder_start) or len(row.ids) - 1)
            limit = min(token_limit(decoding, self.encoder.count(text, MAX_NEW_TOKENS)), room)
            jobs.append(SamplingJob(row, request.samples, request.seed, limit, text))
        ends = self.model.generation_config.eos_token_id
        end_ids = frozenset(ends if isinstance(ends, list) else [ends]) | {self.encoder.end_id}

        def size(job: SamplingJob) -> int:
            """The fast path keeps one copy of a shared start for several rows."""
            spared = 7 * job.row.shared // 8 if isinstance(self.backend, FastBackend) else 0
            return len(job.row.ids) - spared + job.samples * job.max_tokens

        def run() -> list[list[str]]:
            found = []
            for batch in by_tokens(jobs, size, GENERATION_ROOM * self.batch_tokens):
                backend = self._backend_of([job.row for job in batch], max(job.max_tokens for job in batch))
                stepper = self._stepper_of(backend)(backend, self.batch_tokens)
                found += sample(stepper, batch, decoding, self.encoder.decode, end_ids)
            return found

        return self._compute(run, rows)

    def _backend_of(self, rows: Sequence[Row], more_tokens: int = 0) -> Backend:
        fits = all(len(row.ids) + more_tokens <= self.backend.longest for row in rows)
        return self.backend if fits else self._plain

    def _encode(self, inputs: Sequence[Input]) -> list[Row]:
        rows = self.encoder.encode(inputs, self.max_length)
        if self.encoder.kind != "causal":
            return rows
        # A start that only one input has is not worth a pass of its own.
        uses = Counter(row.ids[: row.shared] for row in rows)
        return [row if row.kept or uses[row.ids[: row.shared]] > 1 else replace(row, shared=0) for row in rows]

    def _score(
        self, rows: Sequence[Row], words: Sequence[str], precision: Precision, backend: Backend | None = None
    ) -> np.ndarray:
        phrases = [self._tokenize(word) for word in words]
        # A phrase of n tokens is read at n masks, or after each of its own first tokens.
        stems = [(self.encoder.mask_id,) * (len(p) - 1) if self.encoder.kind == "masked" else p[:-1] for p in phrases]
        starts = {}
        reads = 0
        for stem in dict.fromkeys(stems):
            starts[stem] = reads
            reads += len(stem) + 1
        columns = {token: i for i, token in enumerate(dict.fromkeys(t for phrase in phrases for t in phrase))}
        # Among one-token words the normaliser cancels: the head needs their rows only.
        normalize = reads > 1 or len(phrases) == 1
        extended = [_extend(row, stem) for row in rows for stem in starts]
        found = self._read(extended, list(columns), normalize, precision, backend)
        found = found.reshape(len(rows), reads, len(columns))
        scores = [
            found[:, starts[stem] + np.arange(len(phrase)), [columns[token] for token in phrase]].mean(1)
            for stem, phrase in zip(stems, phrases, strict=True)
        ]
        return np.stack(scores, axis=1)

    def _read(
        self, rows: list[Row], tokens: list[int], normalize: bool, precision: Precision, backend: Backend | None = None
    ) -> np.ndarray:
        columns = torch.tensor(tokens, device=self.model.device)
        read = (backend or self._backend_of(rows)).read
        found = self._compute(lambda: read(rows, columns, normalize, self.batch_tokens), rows, precision)
        return found.cpu().numpy()

    def _compute(self, work: Callable[[], Value], rows: Sequence[Row], precision: Precision = "fp32") -> Value:
        """Every use of the model comes through here: without gradients, and in smaller batches if need be."""
        if precision == "int8" and not self._calibrated:
            # Each layer of the fast path notes the range of its inputs, always on the same texts.
            self.backend.release()
            with backends.computing_in("calibrate", self.model.device):
                self.backend.states(self.encoder.encode(backends.CALIBRATION, self.max_length), sys.maxsize)
            self._calibrated = True
        if precision != self._precision:
            self.backend.release()
            self._precision = precision
        while True:
            try:
                with backends.computing_in(precision, self.model.device):
                    return work()
            except (MemoryError, RuntimeError) as error:
                if not _is_out_of_memory(error):
                    raise
                if self.batch_tokens <= min(len(row.ids) for row in rows):
                    raise RunError(
                        "The task LM ran out of memory on a single input. "
                        "Lower task_lm.max_length or task_lm.prefix_cache_mb, or use a smaller model."
                    ) from error
            self.batch_tokens //= 2
            self.backend.release()
            log.warning("Out of memory. Trying again with batches of %d tokens.", self.batch_tokens)


def _extend(row: Row, stem: Tokens) -> Row:
    if not stem:
        return row
    (answer,) = row.reads
    ids = row.ids[: answer + 1] + stem + row.ids[answer + 1 :]
    return replace(row, ids=ids, reads=tuple(range(answer, answer + len(stem) + 1)))


def _is_out_of_memory(error: Exception) -> bool:
    message = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in message or "allocate memory" in message
