"""Which style a text has: by a Hugging Face classifier, or by one fitted on the user's examples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.models.local.text_model import TextModel
from promptopt.pretrained import Pretrained
from promptopt.tasks.classification.rewards import class_weights, softmax
from promptopt.tasks.style.content import Content, Embedded

FIT_STEPS, PENALTY = 500, 0.1


def label_index(source: Pretrained, label: str, key: str) -> int:
    """Where a classifier has this label, by its name in any case or by its number."""
    if not any("SequenceClassification" in name for name in source.config.architectures or ["SequenceClassification"]):
        raise UserError(f"{source.name} is not a text classifier. Check {key.removesuffix('_label')}.")
    labels = {int(index): str(name) for index, name in source.config.id2label.items()}
    if len(labels) < 2:
        raise UserError(f"{source.name} has a single output, and a judge needs two classes or more.")
    by_name = {str(index): index for index in labels} | {name.casefold(): index for index, name in labels.items()}
    if label.casefold() not in by_name:
        raise UserError(f"{source.name} has no label {label!r}. Set {key} to one of: {', '.join(labels.values())}.")
    return by_name[label.casefold()]


class PretrainedJudge:
    """A style classifier from the hub."""

    def __init__(self, source: Pretrained, device: torch.device) -> None:
        self._model = TextModel(source, AutoModelForSequenceClassification, device)
        self._name = source.name

    def about(self) -> dict[str, str | float]:
        return {"style": self._name}

    def probabilities(self, texts: Sequence[str]) -> np.ndarray:
        """[texts, classes]."""
        logits = self._model.read(self._model.tokenize(texts), lambda output, index, _: output.logits[index])
        return softmax(torch.stack(logits).cpu().numpy())


@dataclass(frozen=True)
class FittedJudge:
    """Logistic regression on the content model's mean token vector, which every output has anyway."""

    weights: np.ndarray  # [classes, width + 1], with the bias last
    held_out_accuracy: float

    def about(self) -> dict[str, str | float]:
        return {"style": "a judge fitted on the training examples", "held_out_accuracy": self.held_out_accuracy}

    def probabilities(self, embedded: Sequence[Embedded]) -> np.ndarray:
        return softmax(_features(embedded) @ self.weights[:, :-1].T + self.weights[:, -1])


def fit_judge(
    content: Content, train: Sequence[Example], held_out: Sequence[Example], styles: Sequence[str]
) -> FittedJudge:
    texts = [example.fields["text"] for example in [*train, *held_out]]
    truth = np.array([styles.index(example.label) for example in [*train, *held_out]])
    windows = (texts[start : start + 256] for start in range(0, len(texts), 256))
    features = np.concatenate([_features(list(map(content.embed(each).__getitem__, each))) for each in windows])
    known, targets = features[: len(train)], np.eye(len(styles))[truth[: len(train)]]
    mean, deviation = known.mean(0), known.std(0) + 1e-6
    inputs = np.hstack([(known - mean) / deviation, np.ones((len(known), 1))])
    shares = class_weights(truth[: len(train)])[:, None]
    # Gradient descent with momentum, at the step that the loss's greatest curvature allows.
    rate = 1 / (np.linalg.norm(inputs * np.sqrt(shares), 2) ** 2 / 2 + PENALTY)
    weights = velocity = np.zeros((len(styles), inputs.shape[1]))
    for _ in range(FIT_STEPS):
        gradient = ((softmax(inputs @ weights.T) - targets) * shares).T @ inputs + PENALTY * weights
        velocity = 0.9 * velocity - rate * gradient
        weights = weights + velocity
    slopes = weights[:, :-1] / deviation
    biases = weights[:, -1] - slopes @ mean
    right = (features[len(train) :] @ slopes.T + biases).argmax(1) == truth[len(train) :]
    return FittedJudge(np.hstack([slopes, biases[:, None]]), float(right.mean()))


def _features(embedded: Sequence[Embedded]) -> np.ndarray:
    return np.stack([(each.weights @ each.vectors).numpy() for each in embedded]).astype(np.float64)
