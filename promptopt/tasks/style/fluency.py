"""Perplexity, and whether an output is fluent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from promptopt.models.local.text_model import TextModel
from promptopt.pretrained import Pretrained
from promptopt.tasks.style.judges import PretrainedJudge

# Without a fluency model, an output is fluent if it surprises the LM no more than this share of the inputs do.
FLUENT_INPUTS = 0.95


@dataclass(frozen=True)
class Fluency:
    """Its models load on first use, since only evaluations need them."""

    lm: Pretrained
    classifier: Pretrained | None
    acceptable: int
    device: torch.device

    @property
    def name(self) -> str:
        if self.classifier is not None:
            return self.classifier.name
        return (
            f"a stand-in for a CoLA classifier: an output is fluent if its perplexity under {self.lm.name} is "
            f"within the inputs' {100 * FLUENT_INPUTS:.0f}th percentile"
        )

    def measure(self, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[np.ndarray, float]:
        """Whether each output is fluent, and the perplexity of them all."""
        losses, lengths = self._losses(outputs)
        if self.classifier is None:
            fluent = losses <= np.quantile(self._losses(inputs)[0], FLUENT_INPUTS, method="higher") + 1e-3
        else:
            fluent = self._judge.probabilities(outputs).argmax(1) == self.acceptable
        return fluent, float(np.exp(np.average(losses, weights=lengths)))

    def _losses(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        """Each text's mean loss a token, and its tokens. An empty text is read as ending at once."""
        start, limit = self.lm.tokenizer.eos_token_id, self._lm.limit
        rows = [[start, *(ids or [start])][:limit] for ids in self._lm.encoder.words(texts)]
        losses = self._lm.read(
            rows,
            lambda output, index, row: torch.nn.functional.cross_entropy(
                output.logits[index, : len(row) - 1], torch.tensor(row[1:], device=self.device)
            ),
        )
        return torch.stack(losses).cpu().double().numpy(), [len(row) - 1 for row in rows]

    @cached_property
    def _lm(self) -> TextModel:
        return TextModel(self.lm, AutoModelForCausalLM, self.device)

    @cached_property
    def _judge(self) -> PretrainedJudge:
        assert self.classifier is not None
        return PretrainedJudge(self.classifier, self.device)
