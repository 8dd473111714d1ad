"""Readers. Each is a frozen model with its prompt, and gives a row's features and a prior score for each label."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from promptopt.data.examples import Example
from promptopt.heads.names import OPEN_QUESTION, Names
from promptopt.models.embedder import Embedder
from promptopt.models.model import Model, TaskLM
from promptopt.models.ngrams import common_ngrams, ngram_vectors
from promptopt.prompts.prompt import LabelWords, Prompt

# With more labels than the first number, an entailment model judges only the second number of them for each row.
JUDGED_LABELS = 6
SHORTLIST = 4
# The log-odds of a label that was not judged.
UNJUDGED = -8.0


class Reader(ABC):
    """The prior is linear in the features, so a head needs only one matrix of weights for each reader."""

    kind: ClassVar[str]
    model: Model | None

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

    def time(self, characters: float) -> float:
        """This is in proportion to its time for a text of this length. A lower precision halves that."""
        return self.cost * characters * (1 if self.model and self.model.precision == "fp32" else 0.5)

    def parts(self) -> Sequence["Reader"]:
        """Return readers that give its features in turn, between which a row may take an exit."""
        return [self]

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
    """It gives the text's sentence embedding. The prior is the similarity to each label's name and description."""

    kind = "embedding"
    model: Embedder
    slots: tuple[str, ...]

    def features(self, rows: Sequence[Example]) -> np.ndarray:
        return self.model.embed([row.text(self.slots) for row in rows])

    def prior(self, names: Names) -> np.ndarray:
        return _by_label(self.model.embed([word.strip() for word in _flat(names.meanings)]), names.meanings)

    def cuts(self, row: Example) -> bool:
        return self.model.is_cut(row.text(self.slots))

    def exported(self) -> dict[str, Any]:
        return {"max_length": self.model.max_length, "prompt": self.model.prefix, "applies": self.model.applies}


@dataclass(frozen=True)
class StateReader(Reader):
    """It gives a language model's state at the answer. The prior is the mean logit of each label's tokens."""

    kind = "state"
    model: TaskLM
    prompt: Prompt

    def features(self, rows: Sequence[Example]) -> np.ndarray:
        return self.model.states([self.prompt.render(row) for row in rows])

    def prior(self, names: Names) -> np.ndarray:
        return _by_label(self.model.output_rows(_flat(names.words))[:, :-1], names.words)

    def time(self, characters: float) -> float:
        return super().time(characters + len(self.prompt.text))

    def trust(self, names: Names) -> float:
        was_asked = self.model.can.follow_instructions and self.prompt.text not in ("", OPEN_QUESTION)
        return 1.5 if was_asked else 0.3

    def cuts(self, row: Example) -> bool:
        return self.model.is_cut(self.prompt.render(row))

    def exported(self) -> dict[str, Any]:
        template = self.prompt.template.text()
        return {"max_length": self.model.max_length, "prompt": self.prompt.text, "source_template": template}


@dataclass(frozen=True)
class EncoderDecoderReader(StateReader):
    """It gives the decoder's first state, and beside it the encoder's mean state. Each half has length 1."""

    kind = "encoder_decoder"

    def features(self, rows: Sequence[Example]) -> np.ndarray:
        states = self.model.wide_states([self.prompt.render(row) for row in rows])
        return np.hstack([unit_rows(half) for half in np.split(states, [self.model.width], 1)])

    def prior(self, names: Names) -> np.ndarray:
        at_answer = super().prior(names)
        return np.hstack([at_answer, np.zeros_like(at_answer)])


@dataclass(frozen=True)
class EntailmentReader(StateReader):
    """It gives the log-odds that each label's hypothesis follows from the text. They are also the prior."""

    kind = "entailment"
    claims: tuple[str, ...]
    # With a shortlist, the embedder picks that many labels to be judged, by their claims' similarity to the text.
    shortlist: int | None = None
    embedder: EmbeddingReader | None = None

    @property
    def cost(self) -> int:
        return self.model.size * (self.shortlist or len(self.claims))

    def parts(self) -> Sequence[Reader]:
        return [self] if self.shortlist else [replace(self, claims=(claim,)) for claim in self.claims]

    def features(self, rows: Sequence[Example]) -> np.ndarray:
        found = np.full((len(rows), len(self.claims)), UNJUDGED, np.float32)
        is_judged = np.ones(found.shape, bool)
        if self.shortlist and self.embedder:
            likeness = self.embedder.features(rows) @ self.embedder.model.embed(self.claims).T
            is_judged = likeness >= np.sort(likeness, 1)[:, [-self.shortlist]]
        places, labels = np.nonzero(is_judged)
        inputs = [self.prompt.render(rows[place]) for place in places.tolist()]
        found[is_judged] = self.model.entailment(inputs, [self.claims[label] for label in labels])
        return found

    def prior(self, names: Names) -> np.ndarray:
        return np.eye(len(self.claims))

    def trust(self, names: Names) -> float:
        return 1.5 if self.shortlist else 3.0

    def exported(self) -> dict[str, Any]:
        return super().exported() | {"claims": list(self.claims), "shortlist": self.shortlist}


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


def reader_of(model: TaskLM, prompt: Prompt, names: Names, embedder: EmbeddingReader | None) -> Reader:
    """The reader that suits this kind of language model."""
    if model.can.entails:
        shortlist = SHORTLIST if embedder and len(names.labels) > JUDGED_LABELS else None
        return EntailmentReader(model, prompt, tuple(names.claims()), shortlist, embedder)
    return (EncoderDecoderReader if model.can.encodes else StateReader)(model, prompt)


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))


def _flat(words: LabelWords) -> list[str]:
    return [word for own in words.values() for word in own]


def _by_label(vectors: np.ndarray, words: LabelWords) -> np.ndarray:
    """[labels, width]: the mean vector of each label's words, from a vector for each word in turn."""
    ends = np.cumsum([len(own) for own in words.values()])
    return np.stack([each.mean(0) for each in np.split(vectors, ends[:-1])])
