"""A masked, causal or seq2seq model whose weights promptopt loads itself, in this process or on Ray's workers."""

import copy
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
import transformers

from promptopt import onednn
from promptopt.errors import RunError, UserError
from promptopt.models import backends
from promptopt.models.backends import Backend, PlainBackend
from promptopt.models.chat import ChatLM, Messages
from promptopt.models.encoding import WHOLE_CHAT, Encoder, Row, Tokens
from promptopt.models.fast import FastBackend, SharedText, by_tokens
from promptopt.models.generation import MAX_NEW_TOKENS, SamplingJob, choose_stepper, sample, token_limit
from promptopt.models.lowering import lower
from promptopt.models.model import PROBE, Abilities, Decoding, Input, Precision, Request, Segment, source_text
from promptopt.models.store import Store
from promptopt.models.workers import on_workers
from promptopt.pretrained import NO_THOUGHT, Pretrained, around_messages, empty_thought
from promptopt.settings import TaskLMSettings, WorkerSettings

log = logging.getLogger(__name__)

AUTO_CLASSES = {"masked": "AutoModelForMaskedLM", "causal": "AutoModelForCausalLM", "seq2seq": "AutoModelForSeq2SeqLM"}
# A tag such as `<think>` or `[THINK]` takes at most this many tokens.
THOUGHT_TOKENS = 6
# Inputs are tokenized and read this many at a time, which keeps memory flat.
WINDOW = 1024
# A step of generation runs one token a row, so a batch may hold this many times `batch_tokens` when it ends.
GENERATION_ROOM = 8
# A vocabulary lists its commonest words first, and `next_words` takes this many.
NEXT_WORDS = 15_000
Value = TypeVar("Value")


class LocalLM(ChatLM):
    """It answers from the tokenizer and the store where it can, and otherwise asks a `Runner`."""

    def __init__(
        self,
        settings: TaskLMSettings,
        source: Pretrained,
        device: torch.device,
        store: Store,
        workers: WorkerSettings,
        skips_thought: bool,
    ) -> None:
        super().__init__(source.name, store, source)
        self.settings = settings
        self.device = device
        self.workers = workers
        self.kind = source.kind()
        can_chat = self.kind == "causal" and bool(source.tokenizer.chat_template)
        if settings.chat is True and not can_chat:
            raise UserError(f"task_lm.chat is true, but {self.name} has no chat template. Set task_lm.chat=auto.")
        chat = source.chat(guesses_thought=not skips_thought) if settings.chat and can_chat else None
        self.encoder = Encoder(
            source.tokenizer, self.kind, chat, source.decoder_start() if self.kind == "seq2seq" else ()
        )
        # No template says whether a chat model opens a thought by itself, so the model is tried as it loads.
        self.probes_thought = skips_thought and chat is not None
        hidden = getattr(source.config.get_text_config(), "hidden_size", 0)
        self.can = Abilities(
            fill_masks=self.kind == "masked",
            generate=self.kind != "masked",
            score_any_word=True,
            follow_instructions=chat is not None or self.kind == "seq2seq",
            encodes=self.kind == "seq2seq",
            chat=chat is not None,
            lower_precisions=backends.lower_precisions(device, hidden),
            rough_precisions=backends.lower_precisions(device, hidden, rough=True),
        )
        decoder = source.config.get_text_config(decoder=True)
        self.width = int(getattr(decoder, "embedding_size", 0) or getattr(decoder, "hidden_size", 1))
        self.leave_room(1)

    @property
    def identity(self) -> str:
        usual_start = getattr(self.source.config, "decoder_start_token_id", None) or 0
        start = "" if self.encoder.decoder_start in ((), (usual_start,)) else self.encoder.decoder_start
        framing = "".join(self.encoder.chat or ()) + (" probed for thoughts" if self.probes_thought else "")
        return f"{self.name}@{self.revision} {self.max_length} {self.device.type}{framing}{start}"

    def leave_room(self, answer_tokens: int) -> None:
        self.close()  # Loaded weights keep to the earlier limit.
        positions = self.source.positions
        kept = 0 if self.kind == "seq2seq" else min(answer_tokens, positions // 2) - 1
        self.max_length = min(self.settings.max_length, positions - kept)

    def around_messages(self, messages: Messages) -> tuple[list[str], bool]:
        self.encoder.chat = WHOLE_CHAT
        self.probes_thought = False
        return around_messages(self.source.tokenizer, messages)

    def control_texts(self) -> list[str]:
        return [text for token in self.source.tokenizer.added_tokens_decoder.values() if (text := str(token).strip())]

    def first_token(self, word: str) -> str | None:
        start = self.encoder.decode([self.encoder.words([word])[0][:1]])[0].strip()
        start = " " * word.startswith(" ") + start
        return start if start.strip() and "\ufffd" not in start and self.token_count(start) == 1 else None

    def token_id(self, token: str) -> int:
        return self.word_key(token)[0]

    def next_words(self, inputs: Sequence[Input], is_allowed: Callable[[str], bool]) -> tuple[list[str], np.ndarray]:
        words = list(islice(filter(is_allowed, self.whole_words()), NEXT_WORDS))
        return words, self.fill(inputs, words)[:, 0] if words else np.empty((len(inputs), 0))

    def request_fields(self, max_tokens: int | None) -> dict[str, Any]:
        template = self.source.tokenizer.get_chat_template()
        switches = {name: value for name, value in NO_THOUGHT.items() if re.search(rf"\b{name}\b", template)}
        return {"chat_template_kwargs": switches} if switches else {}

    def word_key(self, word: str) -> Tokens:
        return self.encoder.word(word)

    def token_count(self, text: str) -> int:
        return len(self.encoder.words([text])[0])

    def check_room(self, segments: Input) -> None:
        self.encoder.encode([segments], self.max_length)

    def whole_words(self) -> list[str]:
        return self.encoder.whole_words

    def has_states(self) -> bool:
        return bool(self._stored("has states", [0], lambda _: np.array([[self.loaded.has_states()]])).item())

    def estimate(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        """An estimate depends on its batch, so it is never stored."""
        return np.array(self.loaded.estimate(inputs, words, precision), np.float32).reshape(len(inputs), len(words))

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        self._count_cuts(inputs)
        return np.asarray(self.loaded.fill(inputs, words))

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        self._count_cuts([request.input for request in requests])
        # Greedy decoding draws no random numbers, so runs with other seeds share its outputs.
        keyed = [each._replace(seed=0) if decoding.top_k == 1 else each for each in requests]
        context = [self._score_identity(), "generate", decoding]
        return self.store.texts(context, keyed, lambda some: self.loaded.generate(some, decoding))

    def load_weights(self, device: torch.device) -> tuple[Any, Encoder]:
        """Return the model and its encoder, which writes an empty thought if the model would think first."""
        source = self.source
        model = source.load(getattr(transformers, AUTO_CLASSES[self.kind]), device)
        if not (self.probes_thought and self.encoder.chat):
            return model, self.encoder
        (row,) = self.encoder.encode([(Segment("text", PROBE), Segment("answer"))], self.max_length)
        reply: list[int] = []
        for _ in range(min(THOUGHT_TOKENS, source.positions - len(row.ids))):
            logits = model(input_ids=torch.tensor([[*row.ids, *reply]], device=device)).logits
            reply.append(int(logits[0, -1].argmax()))
            if source.tokenizer.decode(reply).lstrip()[:1] not in ("", "<", "["):
                break
        before, after = self.encoder.chat
        encoder = copy.copy(self.encoder)
        encoder.chat = (before, after + empty_thought(source.tokenizer.decode(reply)))
        return model, encoder

    def __getstate__(self) -> dict[str, Any]:
        """A worker's copy only loads weights, so it needs nothing that is open."""
        return vars(self) | dict.fromkeys(["store", "takes_turns_with", "_resources", "_loaded"])

    def _cut_texts(self, segments: Input) -> list[str]:
        return self.encoder.cut_texts(segments, self.max_length)

    def _open(self) -> Any:
        log.info("Loading %s (%s) on %s", self.name, "chat" if self.can.chat else self.kind, self.device)
        build = partial(Runner, self)
        if self.workers.name == "ray":
            return self._resources.enter_context(on_workers(build, self.kind, self.workers, self.device))
        return build(self.device)


class Runner:
    """The loaded weights of a `LocalLM`. It computes what that class's methods of the same names return."""

    def __init__(self, lm: LocalLM, device: torch.device) -> None:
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
