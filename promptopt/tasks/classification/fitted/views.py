"""The features of a run's rows and of its labels, each computed once."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.embedder import Embedder
from promptopt.models.interface import TaskLM
from promptopt.progress import RowProgress
from promptopt.prompts.prompt import PromptSource, paired
from promptopt.prompts.verbalizer import LabelWords
from promptopt.runs.export import EmbedderExport, HeadExport
from promptopt.tasks.classification.fitted import ridge
from promptopt.tasks.classification.fitted.features import (
    EMBEDDING,
    NGRAMS,
    STATE,
    States,
    label_vectors,
    spoken,
    texts_of,
)

CHUNK_ROWS = 64
# A name such as `0`, `B` or `CAT_7` says nothing, so the start of its description takes its place.
_CODE = re.compile(r"\W*(\w|[^\W\d]*[\s_.-]?\d+)\W*", re.ASCII)
DESCRIPTION_WORDS, DESCRIPTION_CHARACTERS = 8, 48


class Views:
    """It reads rows with the task LM and the embedder, and remembers what they gave."""

    def __init__(
        self, lm: TaskLM, embedder: Embedder | None, words: LabelWords, descriptions: Mapping[str, str], shown: bool
    ) -> None:
        self.lm, self.embedder, self.show_progress = lm, embedder, shown
        self.labels, self.words, self._meanings = list(words), dict(spoken(words)), dict(spoken(words))
        for label, text in descriptions.items():
            names = [word for word in self.words[label] if not _CODE.fullmatch(word)]
            self.words[label] = names or [" " + " ".join(text.split()[:DESCRIPTION_WORDS])[:DESCRIPTION_CHARACTERS]]
            self._meanings[label] = [*names, text]
        self._known: dict[tuple[PromptSource | None, tuple[str, ...]], np.ndarray] = {}

    @cached_property
    def label_states(self) -> np.ndarray:
        """[labels, width]: a state's product with these is the mean logit of each label's tokens, less its bias."""
        return label_vectors(self.lm.output_rows(_flat(self.words))[:, :-1], self.words)

    def views(self, prompt: PromptSource, rows: Sequence[Example], embeds: bool = True) -> dict[str, ridge.View]:
        states = self._remembered(prompt, rows, lambda some: States(self.lm)(paired(prompt, some)))
        return {STATE: ridge.View(states, self.label_states)} | (self.embedded(prompt, rows) if embeds else {})

    def work(self, rows: int) -> int:
        """About how many queries would take as long as reading these rows. The default embedder is twice as large."""
        return rows * (3 if self.embedder else 1)

    def embedded(self, prompt: PromptSource, rows: Sequence[Example]) -> dict[str, ridge.View]:
        """The embedder's view, if there is an embedder."""
        if (embedder := self.embedder) is None:
            return {}
        found = self._remembered(None, rows, lambda some: embedder.embed(texts_of(prompt, some)))
        return {EMBEDDING: ridge.View(found, self._label_embeddings)}

    def features(self, prompt: PromptSource, embeds: bool, rows: Sequence[Example]) -> Mapping[str, np.ndarray]:
        return {name: view.features for name, view in self.views(prompt, rows, embeds).items()}

    def _remembered(
        self, prompt: PromptSource | None, rows: Sequence[Example], compute: Callable[[list[Example]], np.ndarray]
    ) -> np.ndarray:
        keys = [(prompt, tuple(row.fields.values())) for row in rows]
        missing = {key: row for key, row in zip(keys, rows, strict=True) if key not in self._known}
        # Rows of like length need less padding.
        order = sorted(missing, key=lambda key: sum(map(len, key[1])))
        with closing(
            RowProgress("Reading rows", self.show_progress and len(order) > CHUNK_ROWS, len(order))
        ) as progress:
            for chunk in (order[start : start + CHUNK_ROWS] for start in range(0, len(order), CHUNK_ROWS)):
                self._known |= zip(chunk, compute([missing[key] for key in chunk]), strict=True)
                progress.advance(len(chunk))
        return np.stack([self._known[key] for key in keys])

    @cached_property
    def _label_embeddings(self) -> np.ndarray:
        assert self.embedder is not None
        return label_vectors(self.embedder.embed([word.strip() for word in _flat(self._meanings)]), self._meanings)

    def exported(self, prompt: PromptSource, head: ridge.Head) -> HeadExport:
        """Without the counts of its rows."""
        embedder = None
        if self.embedder and EMBEDDING in head.weights:
            source, weights = self.embedder.source, _listed(head.weights[EMBEDDING])
            embedder = EmbedderExport(
                name=source.name, revision=source.hub_revision, max_length=self.embedder.max_length, weights=weights
            )
        return HeadExport(
            labels=self.labels,
            template=prompt.template.text(prompt.text),
            weights=_listed(head.weights[STATE]),
            bias=_listed(head.bias),
            embedder=embedder,
            ngram_weights=_listed(head.weights[NGRAMS]) if NGRAMS in head.weights else None,
            labelled_rows=0,
        )


def _flat(words: LabelWords) -> list[str]:
    return [word for own in words.values() for word in own]


def _listed(values: np.ndarray) -> list:
    """With seven digits, which is all that the features have."""
    return list(np.char.mod("%.7g", values).astype(float).tolist())
