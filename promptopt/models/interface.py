"""What a task LM is given, and what it gives back: text in, plain numbers out."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

Kind = Literal["masked", "causal", "seq2seq", "entailment", "endpoint"]
Precision = Literal["fp32", "tf32", "bf16", "int8"]
QUOTED_CHARACTERS = 120


class Segment(NamedTuple):
    """A stretch of input. Only `template` may hold control tokens, and only `text` is ever cut."""

    role: Literal["template", "prompt", "text", "answer"]
    text: str = ""


Input = tuple[Segment, ...]


def before_answer(segments: Input) -> Input:
    """All that a model without masks sees. A last space is left out, since it belongs to the answer."""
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


class TaskLM(Protocol):
    """A loaded, frozen model that answers in batches."""

    kind: Kind

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision) -> np.ndarray:
        """[inputs, words]: each word's mean log-probability at the answer, up to a constant for each input.

        For a single word, that constant is 0. Words are scored exactly as written, with any leading space.
        An input to which an endpoint gave no label word has 0 for every word.
        """

    def estimate(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision) -> np.ndarray:
        """Like `score`, but it may give up exactness for speed where many prompts meet one text. It is never cached."""

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        """[inputs, answer slots, words]: the log-probability of one-token words at every answer slot."""

    def states(self, inputs: Sequence[Input], precision: Precision) -> np.ndarray:
        """[inputs, width]: the vector that the model's output layer is given at the answer."""

    def wide_states(self, inputs: Sequence[Input]) -> np.ndarray:
        """Of a model that `encodes`: `states`, and beside them the mean of its encoder's last states."""

    def fingerprint(self) -> list[float] | None:
        """A few numbers that the model computes, by which another in its place is noticed. A server has none."""

    def output_rows(self, words: Sequence[str]) -> np.ndarray:
        """[words, width + 1]: the output layer's weights and bias for each word, as the mean over its tokens."""

    def has_states(self) -> bool:
        """Whether the two methods above work. That takes a last linear layer, or a list of log-probabilities."""

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        """For each request, its samples: what the model writes at the answer, stripped, and without the stop."""

    def whole_words(self) -> list[str]:
        """The words, each with its leading space if its script has spaces, that are one token long."""


class LMPlan(Protocol):
    """A task LM before its weights load."""

    @property
    def can(self) -> Abilities: ...

    @property
    def revision(self) -> str: ...

    @property
    def usage(self) -> Usage: ...

    @property
    def size(self) -> int:
        """The weights that each token passes through, which its time follows. 0 where that is unknown."""

    @property
    def width(self) -> int:
        """That of its states."""

    def note_cuts(self, inputs: Sequence[Input], max_length: int) -> None:
        """Count in `usage` the texts that are too long, for inputs that the model itself may never be asked."""

    def identity(self, max_length: int) -> str | None:
        """All that decides the model's answers, beside the input. None if they may not be kept between runs."""

    def word_key(self, word: str) -> Hashable:
        """Label words with the same key cannot be told apart. A word that the model cannot score is refused."""

    def token_count(self, text: str) -> int: ...

    def input_limit(self, answer_tokens: int) -> int:
        """The most tokens that an input may have, if room is left for an answer of this length."""

    def check_room(self, segments: Input, max_length: int) -> None:
        """Refuse an input whose template and prompt leave no room for its text."""

    def exported(self) -> dict[str, Any]:
        """The fields of an export that name this model."""

    def load(self, max_length: int, journal: Path | None) -> AbstractContextManager[TaskLM]:
        """`journal` is where an endpoint keeps the replies that were paid for."""
