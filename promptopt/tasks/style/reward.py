"""The reward and the metrics of style transfer (Deng et al. 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sacrebleu import sentence_bleu

from promptopt.errors import RunError
from promptopt.prompts.prompt import Pair
from promptopt.runs.export import StyleExport
from promptopt.tasks.generation.judge import Judge
from promptopt.tasks.style.content import Content
from promptopt.tasks.style.fluency import Fluency
from promptopt.tasks.style.judges import FittedJudge, PretrainedJudge

# Outputs are embedded this many at a time, which keeps memory flat.
WINDOW = 1024


@dataclass(frozen=True)
class StyleReward(Judge):
    """The mean of how much content a rewrite keeps and how sure a classifier is of its style."""

    picks_best = True

    content: Content
    judge: PretrainedJudge | FittedJudge
    # The same two models as an export names them, and the index of the wanted class.
    spec: StyleExport
    # Only `measure` needs it.
    fluency: Fluency | None = None

    def __call__(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> np.ndarray:
        content, styles = self._contents([example.fields["text"] for _, example in pairs], outputs)
        return _rewards(content, self._styles(outputs, styles)[:, self.spec.target])

    def best(self, pairs: Sequence[Pair], groups: Sequence[Sequence[str]]) -> list[tuple[str, float]]:
        """The style judge reads a group in order of content, and only while a perfect style could still win."""
        groups = [list(dict.fromkeys(group)) for group in groups]
        inputs = [example.fields["text"] for (_, example), group in zip(pairs, groups, strict=True) for _ in group]
        contents, styles = self._contents(inputs, [text for group in groups for text in group])
        rest = iter(contents.tolist())
        waiting = [sorted(((next(rest), text) for text in group), reverse=True) for group in groups]
        best, size = [("", -1.0)] * len(groups), 1
        while turn := [(index, *each) for index, own in enumerate(waiting) for each in own[:size]]:
            shares = self._styles([text for _, _, text in turn], styles)[:, self.spec.target]
            for (index, content, text), share in zip(turn, shares, strict=True):
                best[index] = max(best[index], (text, float(_rewards(content, share))), key=lambda each: each[1])
            waiting = [
                [each for each in own[size:] if _rewards(each[0], 1.0) > reward]
                for own, (_, reward) in zip(waiting, best, strict=True)
            ]
            size += 1
        return best

    def measure(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> dict[str, np.ndarray]:
        assert self.fluency is not None
        inputs, references = [e.fields["text"] for _, e in pairs], [e.reference for _, e in pairs]
        content, known = self._contents(inputs, outputs)
        styles = self._styles(outputs, known)
        fluent, perplexity = self.fluency.measure(inputs, outputs)
        right, fluent = (styles.argmax(1) == self.spec.target) & _written(outputs), fluent & _written(outputs)
        found = {
            "joint": content * right * fluent,
            "content": content,
            "style": 100.0 * right,
            "fluency": 100.0 * fluent,
        }
        if all(references):
            found["bleu"] = np.array([sentence_bleu(a, [b]).score for a, b in zip(outputs, references, strict=True)])
            found["bertscore"] = self._contents(references, outputs)[0]
        return found | {
            "perplexity": np.full(len(outputs), perplexity),
            "reward": _rewards(content, styles[:, self.spec.target]),
        }

    def exported(self) -> StyleExport:
        return self.spec

    def about(self) -> dict[str, str | float]:
        return {
            "content": self.content.name,
            **self.judge.about(),
            **({"fluency": self.fluency.name} if self.fluency else {}),
        }

    def _contents(self, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Content scores, 0 for an empty output; and the outputs' styles, where the embeddings give them too."""
        order = sorted(range(len(outputs)), key=lambda i: (len(outputs[i]), outputs[i]))
        contents = np.empty(len(outputs))
        styles: dict[str, np.ndarray] = {}
        for rows in (order[start : start + WINDOW] for start in range(0, len(order), WINDOW)):
            texts = [outputs[i] for i in rows]
            embedded = self.content.embed(texts)
            contents[rows] = self.content.scores([inputs[i] for i in rows], texts, embedded)
            if isinstance(self.judge, FittedJudge):
                styles |= zip(embedded, self.judge.probabilities(list(embedded.values())), strict=True)
        return _finite(contents) * _written(outputs), styles

    def _styles(self, outputs: Sequence[str], known: dict[str, np.ndarray]) -> np.ndarray:
        """[outputs, classes], all 0 for an empty output. What is judged is added to `known`."""
        if isinstance(self.judge, PretrainedJudge) and (
            new := list(dict.fromkeys(t for t in outputs if t not in known))
        ):
            known |= zip(new, self.judge.probabilities(new), strict=True)
        return _finite(np.array([known[text] for text in outputs])) * _written(outputs)[:, None]


def _rewards(content: Any, style: Any) -> Any:
    return (content + 100 * style) / 2


def _finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise RunError("A judge gave a NaN or infinite score, so there is no reward. Check its weights.")
    return scores


def _written(outputs: Sequence[str]) -> np.ndarray:
    return np.array([bool(text.strip()) for text in outputs])
