"""Readers. Each is a frozen model with its prompt, and gives a row's features and a prior score for each label."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from promptopt.data.examples import Example
from promptopt.errors import RunError
from promptopt.heads.frozen import Frozen, FrozenEmbedder, FrozenLM
from promptopt.heads.names import OPEN_QUESTION, Names
from promptopt.models.entailment import statement
from promptopt.models.ngrams import common_ngrams, ngram_vectors
from promptopt.models.plans import is_cut
from promptopt.prompts.prompt import LabelWords, Prompt

# With more labels than the first number, an entailment model judges only the second number of them for each row.
JUDGED_LABELS, SHORTLIST = 6, 4
# The log-odds of a label that was not judged.
UNJUDGED = -8.0


class Reader(ABC):
    """The prior is linear in the features, so a head needs only one matrix of weights for each reader."""

    kind: ClassVar[str]
    model: Frozen | None

    @abstractmethod
    def features(self, rows: Sequence[Example]) -> np.ndarray:
        """[rows, width]."""

    @abstractmethod
    def prior(self, names: Names) -> np.ndarray:
        """[labels, width]: the weights that score each label before any row has been seen."""

    @property
    def cost(self) -> int:
        """The weights that a row's tokens pass through, which the time of a prediction follows."""
        return self.model.size if self.model else 0

    def cuts(self, row: Example) -> bool:
        """Return whether the row is too long for its model."""
        return False

    def for_fitting(self, rows: Sequence[Example]) -> "Reader":
        """Return the reader whose features a head is fitted on, for these distinct rows."""
        return self

    def trust(self, names: Names) -> float:
        """Its weight in a head, where labelled rows say nothing else."""
        return 1.0

    def exported(self) -> dict[str, Any]:
        """What a `ReaderExport` needs, beside the model and the weights."""
        return {}


@dataclass(frozen=True)
class EmbeddingReader(Reader):
    """The text's sentence embedding. The prior is its similarity to each label's name and description."""

    kind = "embedding"
    model: FrozenEmbedder
    slots: tuple[str, ...]

    def features(self, rows: Sequence[Example]) -> np.ndarray:
        return self.embed([row.text(self.slots) for row in rows])

    def prior(self, names: Names) -> np.ndarray:
        return _by_label(self.embed([word.strip() for word in _flat(names.meanings)]), names.meanings)

    def cuts(self, row: Example) -> bool:
        limit = self.model.max_length
        return len(self.model.encoder.texts([self.model.plan.prefix + row.text(self.slots)], limit + 1)[0]) > limit

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        return self.model.computed(f"embedding {self.model.max_length}", texts, lambda model, some: model.embed(some))

    def exported(self) -> dict[str, Any]:
        return {
            "max_length": self.model.max_length,
            "prompt": self.model.plan.prefix,
            "applies": self.model.plan.applies,
        }


@dataclass(frozen=True)
class StateReader(Reader):
    """A language model's state at the answer. The prior is the mean logit of each label's tokens."""

    kind = "state"
    model: FrozenLM
    prompt: Prompt

    def features(self, rows: Sequence[Example]) -> np.ndarray:
        inputs = [self.prompt.render(row) for row in rows]
        self.model.plan.note_cuts(inputs, self.model.max_length)
        states = self.model.computed(self.kind, inputs, self._read)
        if not np.isfinite(states).all():
            raise RunError(
                f"{self.model.name} gave a NaN or infinite state for the prompt {self.prompt.text!r}. "
                "Check the model's weights."
            )
        return states

    def prior(self, names: Names) -> np.ndarray:
        return _by_label(self.output_rows(_flat(names.words))[:, :-1], names.words)

    def trust(self, names: Names) -> float:
        was_asked = self.model.plan.can.follow_instructions and self.prompt.text not in ("", OPEN_QUESTION)
        return 1.5 if was_asked else 0.3

    def cuts(self, row: Example) -> bool:
        return is_cut(self.model.plan, self.model.max_length, self.prompt.render(row))

    def output_rows(self, words: Sequence[str]) -> np.ndarray:
        return self.model.computed("output rows", words, lambda model, some: model.output_rows(some))

    def exported(self) -> dict[str, Any]:
        return _prompted(self.model, self.prompt)

    def _read(self, lm: Any, inputs: Sequence[Any]) -> np.ndarray:
        return np.asarray(lm.states(inputs, "fp32"))


@dataclass(frozen=True)
class EncoderDecoderReader(StateReader):
    """The decoder's first state, and beside it the encoder's mean state. Each half has length 1."""

    kind = "encoder_decoder"

    def features(self, rows: Sequence[Example]) -> np.ndarray:
        halves = np.split(super().features(rows), [self.model.plan.width], 1)
        return np.hstack([unit_rows(each) for each in halves])

    def prior(self, names: Names) -> np.ndarray:
        at_answer = super().prior(names)
        return np.hstack([at_answer, np.zeros_like(at_answer)])

    def _read(self, lm: Any, inputs: Sequence[Any]) -> np.ndarray:
        return np.asarray(lm.wide_states(inputs))


@dataclass(frozen=True)
class EntailmentReader(Reader):
    """For each label, the log-odds that its hypothesis follows from the text. They are also the prior."""

    kind = "entailment"
    model: FrozenLM
    prompt: Prompt
    claims: tuple[str, ...]
    # It picks the labels that are judged, by their claims' similarity to the text.
    shortlister: EmbeddingReader | None = None
    shortlist: int = SHORTLIST

    @staticmethod
    def of(model: FrozenLM, prompt: Prompt, names: Names, embedder: EmbeddingReader | None) -> "EntailmentReader":
        shortlister = embedder if len(names.labels) > JUDGED_LABELS else None
        return EntailmentReader(model, prompt, tuple(names.claims()), shortlister)

    @property
    def cost(self) -> int:
        return self.model.size * (self.shortlist if self.shortlister else len(self.claims))

    def features(self, rows: Sequence[Example]) -> np.ndarray:
        found = np.full((len(rows), len(self.claims)), UNJUDGED, np.float32)
        places = np.nonzero(self._judged(rows))
        inputs = [self.prompt.render(row) for row in rows]
        self.model.plan.note_cuts(inputs, self.model.max_length)
        statements = [statement(inputs[row], self.claims[label]) for row, label in zip(*places, strict=True)]
        found[places] = self.model.computed(self.kind, statements, lambda model, some: model.judge(some))[:, 0]
        return found

    def prior(self, names: Names) -> np.ndarray:
        return np.eye(len(self.claims))

    def trust(self, names: Names) -> float:
        return 1.5 if self.shortlister else 3.0

    def exported(self) -> dict[str, Any]:
        shortlist = self.shortlist if self.shortlister else None
        return _prompted(self.model, self.prompt) | {"claims": list(self.claims), "shortlist": shortlist}

    def cuts(self, row: Example) -> bool:
        return is_cut(self.model.plan, self.model.max_length, self.prompt.render(row))

    def _judged(self, rows: Sequence[Example]) -> np.ndarray:
        if self.shortlister is None:
            return np.ones((len(rows), len(self.claims)), bool)
        likeness = self.shortlister.features(rows) @ self.shortlister.embed(self.claims).T
        return np.asarray(likeness >= np.sort(likeness, 1)[:, [-self.shortlist]])


@dataclass(frozen=True)
class NgramReader(Reader):
    """The text's character n-grams. An embedding blurs single words, on which a label often turns."""

    kind = "ngrams"
    slots: tuple[str, ...]
    model: None = None
    # If it is set, the other n-grams are left out.
    kept: frozenset[str] | None = None

    def features(self, rows: Sequence[Example]) -> np.ndarray:
        return ngram_vectors([row.text(self.slots) for row in rows], self.kept)

    def for_fitting(self, rows: Sequence[Example]) -> Reader:
        """A weight for a rare n-gram would give away a number or a name in the row that holds it."""
        return NgramReader(self.slots, kept=common_ngrams([row.text(self.slots) for row in rows]))

    def prior(self, names: Names) -> np.ndarray:
        return ngram_vectors([" ".join(own) for own in names.words.values()])


def reader_of(model: FrozenLM, prompt: Prompt, names: Names, embedder: EmbeddingReader | None) -> Reader:
    """The reader that suits this kind of language model."""
    if model.plan.can.entails:
        return EntailmentReader.of(model, prompt, names, embedder)
    return (EncoderDecoderReader if model.plan.can.encodes else StateReader)(model, prompt)


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))


def _prompted(model: FrozenLM, prompt: Prompt) -> dict[str, Any]:
    return {"max_length": model.max_length, "prompt": prompt.text, "source_template": prompt.template.text()}


def _flat(words: LabelWords) -> list[str]:
    return [word for own in words.values() for word in own]


def _by_label(vectors: np.ndarray, words: LabelWords) -> np.ndarray:
    """[labels, width]: the mean vector of each label's words, from a vector for each word in turn."""
    ends = np.cumsum([len(own) for own in words.values()])
    return np.stack([each.mean(0) for each in np.split(vectors, ends[:-1])])
