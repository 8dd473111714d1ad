"""What a head reads of a row: the task LM's state at the answer, and the embedding of the text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.data.examples import Example
from promptopt.errors import RunError
from promptopt.models.embedder import Embedder
from promptopt.models.interface import Precision, TaskLM
from promptopt.prompts.prompt import Pair, PromptSource, paired
from promptopt.prompts.verbalizer import LabelWords

# The names of the views.
STATE, EMBEDDING, NGRAMS = "state", "embedding", "ngrams"


@dataclass(frozen=True, eq=False)
class States:
    """The `Question` whose replies are the task LM's states at the answer, [pairs, width]."""

    lm: TaskLM
    precision: Precision = "fp32"
    # The search keeps half precision, which halves its checkpoints.
    dtype: type = np.float32

    def __call__(self, pairs: Sequence[Pair]) -> np.ndarray:
        states = self.lm.states([prompt.render(row) for prompt, row in pairs], self.precision)
        if not (finite := np.isfinite(states).all(1)).all():
            raise RunError(
                f"The task LM gave a NaN or infinite state for the prompt {pairs[finite.argmin()][0].text!r}. "
                "Check the model's weights, or set task_lm.precision=fp32."
            )
        limit = float(np.finfo(self.dtype).max)
        return np.asarray(states.clip(-limit, limit), self.dtype)


class Features:
    """The features of rows under a saved prompt. It keeps those of its last call, which may be asked for again."""

    def __init__(self, lm: TaskLM, embedder: Embedder | None, prompt: PromptSource) -> None:
        self.lm, self.embedder, self.prompt = lm, embedder, prompt
        # Each row's place, and the features. They are replaced together, since a service may call from many threads.
        self._last: tuple[dict[tuple[str, ...], int], dict[str, np.ndarray]] = ({}, {})

    def __call__(self, rows: Sequence[Example]) -> dict[str, np.ndarray]:
        keys, (places, found) = [tuple(row.fields.values()) for row in rows], self._last
        if not places.keys() >= set(keys):
            found = {STATE: States(self.lm)(paired(self.prompt, rows))}
            found |= {EMBEDDING: self.embedder.embed(texts_of(self.prompt, rows))} if self.embedder else {}
            self._last = places, found = {key: place for place, key in enumerate(keys)}, found
        return {name: each[[places[key] for key in keys]] for name, each in found.items()}


def texts_of(prompt: PromptSource, rows: Sequence[Example]) -> list[str]:
    return [row.text(prompt.template.slots) for row in rows]


def spoken(words: LabelWords) -> LabelWords:
    """Names such as `card_arrival`, as they would stand in a sentence."""
    return {label: [word.replace("_", " ") for word in own] for label, own in words.items()}


def label_vectors(vectors: np.ndarray, words: LabelWords) -> np.ndarray:
    """[labels, width]: the mean vector of each label's words, from a vector for each word in turn."""
    ends = np.cumsum([len(own) for own in words.values()])
    return np.stack([each.mean(0) for each in np.split(vectors, ends[:-1])])
