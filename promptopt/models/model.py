"""What a frozen model is given and what it gives back: text in, plain numbers out. Nothing here needs torch."""

import ctypes
import gc
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from promptopt.deadline import check_time
from promptopt.errors import RunError, UserError
from promptopt.models.store import Store

Kind = Literal["masked", "causal", "seq2seq", "entailment", "endpoint"]
Precision = Literal["fp32", "tf32", "bf16", "int8"]
QUOTED_CHARACTERS = 120
# A model's fingerprint is a few numbers that it computes on this text.
PROBE = "The last train left before we had found the right platform."
# Devices and releases of torch differ by a hundredth of this, and two trained models by ten times as much.
TOLERANCE = 0.1
# A collection takes half a second, which only a model with this many weights repays.
WORTH_COLLECTING = 1e6


class Segment(NamedTuple):
    """A stretch of input. Only `template` may hold control tokens, and only `text` is ever cut."""

    role: Literal["template", "prompt", "text", "answer"]
    text: str = ""


Input = tuple[Segment, ...]


def before_answer(segments: Input) -> Input:
    """Return all that a model without masks sees. A last space is left out, since it belongs to the answer."""
    seen = list(takewhile(lambda segment: segment.role != "answer", segments))
    return (*seen[:-1], *(Segment(role, text.removesuffix(" ")) for role, text in seen[-1:]))


def source_text(segments: Input) -> str:
    return " ".join(text for role, text in segments if role == "text")


class Request(NamedTuple):
    """`samples` continuations of one input. They depend on `seed`, and not on what else is in the batch."""

    input: Input
    samples: int
    seed: int


class Decoding(NamedTuple):
    """How outputs are sampled, and where they end."""

    # 1 is greedy.
    top_k: int
    stop: str
    # None allows max(1.5 n, n + 10) tokens for a text of n.
    max_new_tokens: int | None
    first_sentence: bool


@dataclass
class Usage:
    """What a task LM was asked in this process, and what it could not answer in full."""

    # An endpoint's tokens, including those of replies that came from the journal.
    tokens: int = 0
    # The tokens that the whole run was charged for, in this process and in earlier ones.
    paid: int = 0
    inputs: int = 0
    # The inputs whose replies were searched for a label, those in which none was found, and one such reply.
    searched: int = 0
    unanswered: int = 0
    unanswered_reply: str = ""
    # Inputs that got no usable reply, by the cause, and the hashes of their texts.
    failed: Counter[str] = field(default_factory=Counter)
    failed_texts: set[int] = field(default_factory=set)
    # The hashes of the texts that were cut to fit the model.
    cut: set[int] = field(default_factory=set)

    def note_unanswered(self, segments: Input, reply: str) -> None:
        """Count a reply that names no label, unless it is the empty one of a request that failed."""
        if reply or not self.has_failed(segments):
            self.unanswered += 1
            self.unanswered_reply = self.unanswered_reply or reply

    def has_failed(self, segments: Input) -> bool:
        return hash(source_text(segments)) in self.failed_texts

    def report(self, warn: Callable[[str], object] = str, quote: bool = True) -> None:
        """Warn of unanswered inputs and cut texts, and start counting them again."""
        if self.unanswered:
            example = f" One reply was {self.unanswered_reply[:QUOTED_CHARACTERS]!r}." if quote else ""
            warn(
                f"For {self.unanswered:,} of {self.searched:,} inputs the reply named no label, so they have no "
                f"prediction.{example} Name the labels in the prompt or in task.template, or change task.words."
            )
        for cause, count in sorted(self.failed.items()):
            warn(f"{count:,} of {self.inputs:,} inputs went unanswered, so they have no prediction. {cause}")
        if self.cut:
            texts = "1 text was" if len(self.cut) == 1 else f"{len(self.cut):,} texts were"
            warn(
                f"{texts} cut to fit the task LM, which read only the start. The limit is task_lm.max_length, "
                "or the model's own if that is lower."
            )
        self.inputs = self.searched = self.unanswered = 0
        self.unanswered_reply = ""
        self.failed = Counter()
        self.failed_texts = set()
        self.cut = set()


@dataclass(frozen=True)
class Abilities:
    """What a task LM can do. Code outside models/ asks this, and never what kind of model it has."""

    # It reads the text on both sides of the answer, and can fill several blanks at once.
    fill_masks: bool = False
    generate: bool = False
    # It gives the exact log-probability of any word, and lists its vocabulary.
    score_any_word: bool = False
    follow_instructions: bool = False
    # It reads the input with an encoder, before a decoder answers.
    encodes: bool = False
    # It judges whether the prompt, with a word at the answer, follows from the text. Each word takes a pass.
    entails: bool = False
    # Its answer opens a reply, where other models' answers continue the input.
    chat: bool = False
    # It reports the tokens that it charges for.
    count_tokens: bool = False
    # Faster precisions than fp32 that its device has, the fastest first.
    lower_precisions: tuple[Precision, ...] = ()
    # The same for estimates, which can do with coarser ones.
    rough_precisions: tuple[Precision, ...] = ()


def _trim_heap() -> None:
    """glibc keeps freed weights in its heap until it is asked to hand them back."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class Model(ABC):
    """A frozen model. Its weights load when the store first lacks an answer, and again after `close`."""

    # The fingerprint that an export holds. A model that gives another is refused.
    expected: Sequence[float] | None = None
    # The models that are closed to make room for this one.
    takes_turns_with: Sequence["Model"] = ()
    # A model that only reads for a head may compute all its answers in int8.
    precision: Precision = "fp32"
    _fingerprint: Any = None

    def __init__(self, name: str, store: Store, source: Any = None) -> None:
        """`source` is the `Pretrained` of a model whose weights promptopt loads itself."""
        self.name = name
        self.store = store
        self.source = source
        # run.json stores the first, and an export stores the second.
        self.revision: str = source.revision if source else "unknown"
        self.hub_revision: str | None = source.hub_revision if source else None
        # Each token passes through about this many weights, which its time follows. A server's are unknown.
        self.size: int = source.size if source else 0
        self.usage = Usage()
        self._resources = ExitStack()
        self._loaded: Any = None

    @property
    def identity(self) -> str | None:
        """This names all that decides an answer, beside the input. Without it, answers stay off the disk."""
        return None

    @property
    def loaded(self) -> Any:
        self.load()
        return self._loaded

    def load(self) -> None:
        if self._loaded is None:
            # Loading cannot be cut short, so it begins only if there is as much time as the last model took.
            check_time(self.store.last_loading_seconds)
            started = time.monotonic()
            for other in self.takes_turns_with:
                other.close()
            loaded = self._open()
            if self.identity and (self.expected or self.precision != "fp32"):
                self._fingerprint = loaded.fingerprint()
            if self.expected:
                self._check_fingerprint(self._fingerprint)
            if self.precision != "fp32":
                loaded.lower()
                if self.size > WORTH_COLLECTING:
                    _trim_heap()
            self._loaded = loaded
            self.store.last_loading_seconds = time.monotonic() - started
            self.store.loading_seconds += self.store.last_loading_seconds

    def close(self) -> None:
        was_loaded = self._loaded is not None
        self._loaded = None
        self._resources.close()
        if was_loaded and self.size > WORTH_COLLECTING:
            gc.collect()  # A model's hooks hold it in a cycle.
            _trim_heap()

    def fingerprint(self) -> list[float] | None:
        """Return a few numbers by which another model in its place is noticed. A server has none."""
        if self.identity is None:
            return None
        (found,) = self.store.features(self.identity, "fingerprint", [0], lambda _: [self._exact_fingerprint()])
        return [round(float(each), 4) for each in found]

    @abstractmethod
    def _open(self) -> Any:
        """Return what computes the answers. Whatever must be closed with the model goes on `_resources`."""

    def _stored(self, what: str, items: Sequence[Any], compute: Callable[[Any], Any]) -> np.ndarray:
        """Return [items, width]: `compute(items)`, from the store where it can be."""
        # Another run may have stored what a swapped model computes, and then that model never loads.
        if self.expected and self._loaded is None:
            self._check_fingerprint(self.fingerprint())
        what = what if self.precision == "fp32" else f"{what} in {self.precision}"
        return self.store.features(self.identity, what, items, compute)

    def _exact_fingerprint(self) -> Any:
        self.load()
        return self.loaded.fingerprint() if self._fingerprint is None else self._fingerprint

    def _check_fingerprint(self, found: Any) -> None:
        expected = np.array(self.expected)
        if np.shape(found) != expected.shape or not np.allclose(found, expected, rtol=0, atol=TOLERANCE):
            raise UserError(
                f"{self.name} no longer computes what it did when this run was trained, so its predictions would be "
                "wrong. Put that model back, or train again."
            )


class TaskLM(Model):
    """The model that a prompt is learned for. Its subclasses have the further methods that `can` promises."""

    kind: Kind
    can: Abilities
    # The width of its states, and the most tokens that an input may have.
    width: int
    max_length: int
    # The file in which an endpoint keeps the replies that were paid for.
    journal: Path | None = None

    def leave_room(self, answer_tokens: int) -> None:
        """Set `max_length` so that an answer of this length fits. It starts as for one token."""

    def exported(self) -> dict[str, Any]:
        """Return the fields of an export that name this model."""
        named = {"kind": self.kind, "task_lm": self.name, "revision": self.hub_revision}
        return named | {"chat": self.can.chat, "max_length": self.max_length}

    @abstractmethod
    def word_key(self, word: str) -> Hashable:
        """Label words with the same key cannot be told apart. A word that the model cannot score is refused."""

    @abstractmethod
    def token_count(self, text: str) -> int: ...

    @abstractmethod
    def check_room(self, segments: Input) -> None:
        """Refuse an input whose template and prompt leave no room for its text."""

    def is_cut(self, segments: Input) -> bool:
        return bool(self._cut_texts(segments))

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        """Return [inputs, words]: each word's mean log-probability at the answer, up to a constant for each input.

        For a single word, that constant is 0. Words are scored exactly as written, with any leading space.
        An input to which an endpoint gave no label word has 0 for every word.
        """
        self._count_cuts(inputs)
        context = [self._score_identity(), precision, list(words)]
        found = self.store.vectors(context, inputs, lambda some: self.loaded.score(some, words, precision))
        return np.array(found, np.float32).reshape(len(inputs), len(words))

    def estimate(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        """This is `score`, but it may give up exactness for speed where many prompts meet one text."""
        return self.score(inputs, words, precision)

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        """Return [inputs, answer slots, words]: the log-probability of one-token words at every answer slot."""
        raise UserError(f"{self.name} does not show its whole vocabulary. Give the label words in task.words.")

    def whole_words(self) -> list[str]:
        """Return the words that are one token long, each with its leading space if its script has spaces."""
        return []

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        """Return each request's samples: what the model writes at the answer, stripped, and without the stop."""
        raise NotImplementedError

    def has_states(self) -> bool:
        """Return whether a head can read it. That takes a last linear layer, or a list of log-probabilities."""
        return True

    def states(self, inputs: Sequence[Input]) -> np.ndarray:
        """Return [inputs, width]: the vector that the model's output layer is given at the answer."""
        return self._states("state", inputs, lambda some: self.loaded.states(some))

    def wide_states(self, inputs: Sequence[Input]) -> np.ndarray:
        """For a model that `encodes`, return `states`, and beside them the mean of its encoder's last states."""
        return self._states("encoder_decoder", inputs, lambda some: self.loaded.wide_states(some))

    def output_rows(self, words: Sequence[str]) -> np.ndarray:
        """Return [words, width + 1]: the output layer's weights and bias for each word, averaged over its tokens."""
        return self._stored("output rows", words, lambda some: self.loaded.output_rows(some))

    def entailment(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        """For a model that `entails`, return the log-odds of each input with its own word."""
        raise NotImplementedError

    @abstractmethod
    def _cut_texts(self, segments: Input) -> list[str]:
        """Return the input's texts that the model reads only in part. No weights load."""

    def _count_cuts(self, inputs: Sequence[Input]) -> None:
        for segments in inputs:
            if not self.usage.cut.issuperset(hash(text) for role, text in segments if role == "text"):
                self.usage.cut.update(map(hash, self._cut_texts(segments)))

    def _score_identity(self) -> str:
        """A model that padding changes is served no padded scores. Only its weights tell, so they load."""
        return f"{self.identity}{'' if self.loaded.allows_padding() else ' unpadded'}"

    def _states(self, what: str, inputs: Sequence[Input], compute: Callable[[Any], Any]) -> np.ndarray:
        self._count_cuts(inputs)
        states = self._stored(what, inputs, compute)
        if not (finite := np.isfinite(states).all(1)).all():
            prompt = "".join(text for role, text in inputs[int(finite.argmin())] if role == "prompt")
            raise RunError(f"{self.name} gave a NaN or infinite state for the prompt {prompt!r}. Check its weights.")
        return states
