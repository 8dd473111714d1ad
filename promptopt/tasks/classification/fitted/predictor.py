"""The predictor of a fitted verbalizer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from promptopt.data.examples import Example
from promptopt.data.splitting import text_key
from promptopt.errors import UserError
from promptopt.models.embedder import Embedder, find_embedder
from promptopt.models.interface import TaskLM
from promptopt.models.ngrams import ngram_vectors
from promptopt.predictor import Advance, Evaluation, ignore
from promptopt.prompts.prompt import PromptSource
from promptopt.runs.export import Export, HeadExport
from promptopt.tasks.classification.fitted.features import EMBEDDING, NGRAMS, STATE, Features, texts_of
from promptopt.tasks.classification.fitted.ridge import Head
from promptopt.tasks.classification.predictor import LabelPredictor, WordClassifier
from promptopt.tasks.classification.rewards import softmax


@dataclass(frozen=True, eq=False)
class HeadClassifier(LabelPredictor):
    """It fills in the prompt, and reads the task LM's state at the answer with a linear head."""

    features: Callable[[Sequence[Example]], Mapping[str, np.ndarray]]
    spec: HeadExport
    # The same prompt with label words, which works without the head.
    plain: WordClassifier | None = None
    # For each row of the fit, by its text, the scores of a head that was fitted without that row.
    held_out: Mapping[tuple[str, ...], np.ndarray] = field(default_factory=dict)

    @property
    def reading(self) -> str:
        return "fitted head" + " and embedder" * bool(self.spec.embedder)

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        head, found = self._head, dict(self.features(rows))
        if NGRAMS in head.weights:
            found[NGRAMS] = ngram_vectors(texts_of(self.prompt, rows))
        if any(found[name].shape[1] != each.shape[1] for name, each in head.weights.items()):
            raise UserError("The export's `head` was fitted for another model. Remove it to use the label words alone.")
        return head.scores(found)

    @cached_property
    def _head(self) -> Head:
        spec = self.spec
        weights = {STATE: spec.weights, EMBEDDING: spec.embedder and spec.embedder.weights, NGRAMS: spec.ngram_weights}
        return Head({name: np.array(each) for name, each in weights.items() if each}, np.array(spec.bias))

    def vectors(self, rows: Sequence[Example]) -> list[np.ndarray]:
        return list(self.features(rows).values())

    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation:
        """A head all but memorises the rows of its fit, so in train and dev those get their leave-one-out scores."""
        known = [None if split == "test" else self.held_out.get(text_key(row)) for row in rows]
        unseen = [row for row, scores in zip(rows, known, strict=True) if scores is None]
        advance(len(rows) - len(unseen))
        fresh = iter(self.probabilities(unseen, advance))
        found = [next(fresh) if scores is None else softmax(scores) for scores in known]
        return self.evaluation(rows, split, np.array(found))

    def load(self) -> None:
        self.scores([Example(dict.fromkeys(self.prompt.template.slots, "."), "")])

    def exported(self) -> dict[str, Any]:
        assert self.plain is not None
        return self.plain.exported() | {"head": self.spec}


def exported_head(export: Export, prompt: PromptSource, lm: TaskLM, device: torch.device) -> HeadClassifier:
    assert export.head is not None
    named = export.head.embedder
    embedder = Embedder(find_embedder(named.name, named.revision), device) if named else None
    return HeadClassifier(prompt, export.labels, Features(lm, embedder, prompt), export.head)
