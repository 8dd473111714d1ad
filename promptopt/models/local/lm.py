"""A task LM that runs in this process."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch

from promptopt.errors import RunError
from promptopt.models.encoding import Encoder, Row, Tokens
from promptopt.models.fast import int8
from promptopt.models.fast.forward import by_tokens
from promptopt.models.fingerprints import rounded
from promptopt.models.interface import Decoding, Input, Precision, Request, source_text
from promptopt.models.local.agreement import PROBES, can_step, choose_reader
from promptopt.models.local.precisions import computing_in
from promptopt.models.local.readers import Backend, EstimatingReader, FastReader, PlainReader, UncachedStepper
from promptopt.models.local.sampling import SamplingJob, sample
from promptopt.models.local.steppers import Stepper
from promptopt.models.outputs import MAX_NEW_TOKENS, token_limit

log = logging.getLogger(__name__)

# Inputs are tokenized and read this many at a time, which keeps memory flat.
WINDOW = 1024
# A step of generation runs one token a row, so a batch may hold this many times `batch_tokens` when it ends.
GENERATION_ROOM = 8
Value = TypeVar("Value")


class LocalLM:
    """A masked, causal or seq2seq model whose weights are in this process."""

    def __init__(
        self, model: Any, encoder: Encoder, max_length: int, positions: int, batch_tokens: int, prefix_cache_bytes: int
    ) -> None:
        """`max_length` bounds an input with a one-token answer. Longer answers add to it, up to `positions`."""
        self.model = model
        self.encoder = encoder
        self.kind = encoder.kind
        self.max_length = max_length
        self.positions = min(positions, max_length + MAX_NEW_TOKENS)
        self.batch_tokens = batch_tokens
        self._probes = encoder.encode(PROBES, max_length)
        with computing_in("fp32", model.device):
            self.reader = choose_reader(model, self.kind, self.positions, prefix_cache_bytes, self._probes)
        self._plain, self._can_step = PlainReader(model, narrow=True), dict[Backend, bool]()
        self._tokenize = lru_cache(maxsize=4096)(encoder.word)
        self._precision: Precision = "fp32"
        self._calibrated = False

    def whole_words(self) -> list[str]:
        return self.encoder.whole_words

    def allows_padding(self) -> bool:
        """False for a model whose scores padding would change, so that the cache serves it no padded scores."""
        return not isinstance(self.reader, PlainReader) or self.reader.batched

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        windows = (self._encode(inputs[start : start + WINDOW]) for start in range(0, len(inputs), WINDOW))
        scores = [self._score(rows, words, precision) for rows in windows]
        return np.concatenate(scores) if scores else np.empty((0, len(words)), np.float32)

    def estimate(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        if self.kind != "masked" or not isinstance(self.reader, FastReader):
            return self.score(inputs, words, precision)
        groups = [hash(tuple(each for each in segments if each.role != "prompt")) for segments in inputs]
        rows = [replace(row, group=group) for row, group in zip(self._encode(inputs), groups, strict=True)]
        return self._score(rows, words, precision, EstimatingReader(self.reader))

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        rows = self._encode(inputs)
        tokens = [token for (token,) in self.encoder.words(words)]
        return self._read(rows, tokens, True, "fp32").reshape(len(inputs), -1, len(words))

    def states(self, inputs: Sequence[Input], precision: Precision = "fp32") -> np.ndarray:
        windows = (self._encode(inputs[start : start + WINDOW]) for start in range(0, len(inputs), WINDOW))
        return np.concatenate([self._states(rows, precision) for rows in windows])

    def wide_states(self, inputs: Sequence[Input]) -> np.ndarray:
        rows, means = self._encode(inputs), {}

        def note(encoder: Any, arguments: Any, given: dict[str, Any], output: Any) -> None:
            for ids, mask, states in zip(given["input_ids"], given["attention_mask"], output[0], strict=True):
                means[tuple(ids[mask == 1].tolist())] = states[mask == 1].mean(0).cpu().numpy()

        with self.model.get_encoder().register_forward_hook(note, with_kwargs=True):
            at_answer = self._states(rows, "fp32")
        return np.hstack([at_answer, [means[row.ids[: row.shared]] for row in rows]])

    def fingerprint(self) -> list[float]:
        return rounded(self._read(self._probes[-1:], list(self._probes[-1].ids[:16]), True, "fp32")[0])

    def output_rows(self, words: Sequence[str]) -> np.ndarray:
        layer = self.model.get_output_embeddings()
        weight = layer.weight.detach().cpu().numpy()
        bias = np.zeros(len(weight)) if layer.bias is None else layer.bias.detach().cpu().numpy()
        found = np.zeros((len(words), weight.shape[1] + 1), np.float32)
        for row, tokens in zip(found, map(list, self.encoder.words(words)), strict=True):
            if tokens:
                row[:-1], row[-1] = weight[tokens].mean(0), bias[tokens].mean()
        return found

    def has_states(self) -> bool:
        layer = self.model.get_output_embeddings()
        if not isinstance(layer, torch.nn.Linear) or layer.out_features <= max(self._probes[0].ids):
            return False
        try:
            return bool(self._states(self._probes[:1], "fp32").shape == (1, layer.in_features))
        except LookupError:
            return False

    def _states(self, rows: Sequence[Row], precision: Precision) -> np.ndarray:
        return (
            self._compute(lambda: self._reader_of(rows).states(rows, self.batch_tokens), rows, precision).cpu().numpy()
        )

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        texts = [source_text(request.input) for request in requests]
        rows, jobs = self._encode([request.input for request in requests]), []
        for request, row, text in zip(requests, rows, texts, strict=True):
            room = self.positions - (len(self.encoder.decoder_start) or len(row.ids) - 1)
            limit = min(token_limit(decoding, self.encoder.count(text, MAX_NEW_TOKENS)), room)
            jobs.append(SamplingJob(row, request.samples, request.seed, limit, text))
        ends = self.model.generation_config.eos_token_id
        end_ids = frozenset(ends if isinstance(ends, list) else [ends]) | {self.encoder.end_id}

        def run() -> list[list[str]]:
            batches = by_tokens(
                jobs, lambda job: len(job.row.ids) + job.samples * job.max_tokens, GENERATION_ROOM * self.batch_tokens
            )
            found = (sample(self._stepper(each), each, decoding, self.encoder.decode, end_ids) for each in batches)
            return [samples for batch in found for samples in batch]

        return self._compute(run, rows, "fp32")

    def _reader_of(self, rows: Sequence[Row], more_tokens: int = 0) -> Backend:
        fits = all(len(row.ids) + more_tokens <= self.reader.longest for row in rows)
        return self.reader if fits else self._plain

    def _stepper(self, jobs: Sequence[SamplingJob]) -> Stepper:
        reader = self._reader_of([job.row for job in jobs], max(job.max_tokens for job in jobs))
        if reader not in self._can_step:
            self._can_step[reader] = can_step(self.model, reader, self._probes)
        return reader.stepper() if self._can_step[reader] else UncachedStepper(reader, self.batch_tokens)

    def _encode(self, inputs: Sequence[Input]) -> list[Row]:
        rows = self.encoder.encode(inputs, self.max_length)
        if self.kind != "causal":
            return rows
        # A start that only one input has is not worth a pass of its own.
        uses = Counter(row.ids[: row.shared] for row in rows)
        return [row if uses[row.ids[: row.shared]] > 1 else replace(row, shared=0) for row in rows]

    def _score(
        self, rows: Sequence[Row], words: Sequence[str], precision: Precision, reader: Backend | None = None
    ) -> np.ndarray:
        phrases = [self._tokenize(word) for word in words]
        longest = max(map(len, phrases))
        # A phrase of n tokens is read at n masks, or after each of its own first tokens.
        stems = [(self.encoder.mask_id,) * (len(p) - 1) if self.kind == "masked" else p[:-1] for p in phrases]
        starts, reads = {}, 0
        for stem in dict.fromkeys(stems):
            starts[stem] = reads
            reads += len(stem) + 1
        columns = {token: i for i, token in enumerate(dict.fromkeys(t for phrase in phrases for t in phrase))}
        # Among one-token words the normaliser cancels: the head needs their rows only.
        normalize = longest > 1 or len(phrases) == 1
        extended = [_extend(row, stem) for row in rows for stem in starts]
        found = self._read(extended, list(columns), normalize, precision, reader)
        found = found.reshape(len(rows), reads, len(columns))
        return np.stack(
            [
                found[:, starts[stem] + np.arange(len(phrase)), [columns[token] for token in phrase]].mean(1)
                for stem, phrase in zip(stems, phrases, strict=True)
            ],
            axis=1,
        )

    def _read(
        self, rows: list[Row], tokens: list[int], normalize: bool, precision: Precision, reader: Backend | None = None
    ) -> np.ndarray:
        columns, read = torch.tensor(tokens, device=self.model.device), (reader or self._reader_of(rows)).read
        found = self._compute(lambda: read(rows, columns, normalize, self.batch_tokens), rows, precision)
        return found.cpu().numpy()

    def _calibrate(self) -> None:
        """Each layer of the fast path notes the range of its inputs, always on the same texts."""
        with int8.mode("calibrate"):
            self.reader.states(self.encoder.encode(int8.CALIBRATION, self.max_length), sys.maxsize)
        self.reader.release()
        self._calibrated = True

    @torch.no_grad()
    def _compute(self, work: Callable[[], Value], rows: Sequence[Row], precision: Precision) -> Value:
        """Every use of the model comes through here: without gradients, and in smaller batches if need be."""
        if precision != self._precision:
            self.reader.release()
            self._precision = precision
            if precision == "int8" and not self._calibrated:
                self._calibrate()
        while True:
            try:
                with computing_in(precision, self.model.device):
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
            self.reader.release()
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
