"""The reward and the metrics of style transfer (Deng et al. 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sacrebleu import sentence_bleu

from promptopt.tasks.interface import Pair
from promptopt.tasks.style.content import Content
from promptopt.tasks.style.fluency import Fluency
from promptopt.tasks.style.judges import FittedJudge, PretrainedJudge

# Outputs are embedded this many at a time, which keeps memory flat.
WINDOW = 1024


@dataclass(frozen=True)
class StyleReward:
    content: Content
    judge: PretrainedJudge | FittedJudge
    target: int
    # Only `measure` needs it.
    fluency: Fluency | None = None
    chooses: bool = True

    def __call__(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> np.ndarray:
        content, styles = self._judge([example.fields["text"] for _, example in pairs], outputs)
        return self._reward(content, styles)

    def measure(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> dict[str, np.ndarray]:
        assert self.fluency is not None
        inputs, references = [e.fields["text"] for _, e in pairs], [e.reference for _, e in pairs]
        content, styles = self._judge(inputs, outputs)
        fluent, perplexity = self.fluency.measure(inputs, outputs)
        right, fluent = (styles.argmax(1) == self.target) & _written(outputs), fluent & _written(outputs)
        found = {
            "joint": content * right * fluent,
            "content": content,
            "style": 100.0 * right,
            "fluency": 100.0 * fluent,
        }
        if all(references):
            found["bleu"] = np.array([sentence_bleu(a, [b]).score for a, b in zip(outputs, references, strict=True)])
            found["bertscore"] = self._judge(references, outputs)[0]
        return found | {"perplexity": np.full(len(outputs), perplexity), "reward": self._reward(content, styles)}

    def about(self) -> dict[str, str | float]:
        return {
            "content": self.content.name,
            **self.judge.about(),
            **({"fluency": self.fluency.name} if self.fluency else {}),
        }

    def _reward(self, content: np.ndarray, styles: np.ndarray) -> np.ndarray:
        return (content + 100 * styles[:, self.target]) / 2

    def _judge(self, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Content scores, and each style's probability. An empty output has neither."""
        order = sorted(range(len(outputs)), key=lambda i: (len(outputs[i]), outputs[i]))
        contents, styles = [], []
        for start in range(0, len(order), WINDOW):
            texts = [outputs[i] for i in order[start : start + WINDOW]]
            embedded = self.content.embed(texts)
            contents.append(self.content.scores([inputs[i] for i in order[start : start + WINDOW]], texts, embedded))
            styles.append(self.judge.probabilities(texts, embedded))
        back, written = np.argsort(order), _written(outputs)
        return np.concatenate(contents)[back] * written, np.concatenate(styles)[back] * written[:, None]


def _written(outputs: Sequence[str]) -> np.ndarray:
    return np.array([bool(text.strip()) for text in outputs])
