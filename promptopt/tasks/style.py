"""The reward and the metrics of style transfer come from Deng et al. (2022)."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from sacrebleu import sentence_bleu
from scipy.special import softmax
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from promptopt.data.examples import Example
from promptopt.data.labels import label_key
from promptopt.deadline import Deadline
from promptopt.errors import RunError, UserError
from promptopt.models.text_model import TextModel
from promptopt.pretrained import Pretrained, find, hub_revision
from promptopt.prompts.prompt import Pair
from promptopt.runs.export import StyleExport
from promptopt.search.sampling import balanced
from promptopt.settings import TaskSettings
from promptopt.tasks.bertscore import BertScore, Embedded
from promptopt.tasks.generator import PickingJudge

log = logging.getLogger(__name__)

# This is CoLA's class for acceptable sentences.
ACCEPTABLE = "1"
# Without a fluency model, an output is fluent if it surprises the LM no more than this share of the inputs do.
FLUENT_INPUTS = 0.95
# A fitted judge has this L2 penalty on its mean loss, and is weak below this accuracy.
PENALTY = 0.1
WEAK_JUDGE = 0.7
# Outputs, and the examples that a judge is fitted on, are embedded this many at a time, which keeps memory flat.
WINDOW = 1024
FIT_WINDOW = 256
# Under `budget.minutes`, the fit may take this share of the time left, and has this many examples a style at least.
FIT_SHARE = 0.4
FEWEST_A_STYLE = 16


@dataclass(eq=False)
class StyleJudge(PickingJudge):
    """The reward is the mean of how much content a rewrite keeps and how sure a classifier is of its style.

    Without `task.judge`, the classifier is a logistic regression on the content model's mean token vector.
    """

    # These go by their keys, such as task.judge. A saved run has none of those for fluency.
    models: Mapping[str, Pretrained]
    spec: StyleExport
    device: torch.device
    # A classifier is fitted on the train examples, and tested on the dev ones.
    examples: Mapping[str, Sequence[Example]] = field(default_factory=dict)
    acceptable: int = 0
    _loaded: dict[str, TextModel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.revisions = {key: source.revision for key, source in self.models.items()}

    @classmethod
    def from_settings(
        cls,
        task: TaskSettings,
        examples: Mapping[str, Sequence[Example]],
        pins: Mapping[str, str],
        device: torch.device,
    ) -> Self:
        models = {}
        for key in ("task.judge", "task.content_model", "task.fluency_model", "task.perplexity_model"):
            if name := getattr(task, key.removeprefix("task.")):
                models[key] = find(name, hub_revision(pins[key]) if key in pins else None, key)
        _check_kinds(models)
        content = models["task.content_model"]
        judge = models.get("task.judge")
        styles = sorted({example.label for example in examples.get("train", ())})
        if judge:
            target = _label_index(judge, task.judge_label or str(task.target), "task.judge_label")
        elif (style := label_key(str(task.target))) in styles:
            target = styles.index(style)
        else:
            raise UserError(
                f"There are no examples of {task.target!r} to fit a judge on. Set data.train or task.judge."
            )
        fluency = models.get("task.fluency_model")
        acceptable = _label_index(fluency, task.fluency_label or ACCEPTABLE, "task.fluency_label") if fluency else 0
        spec = StyleExport(
            content_model=content.name,
            content_revision=content.hub_revision,
            judge=judge.name if judge else None,
            judge_revision=judge.hub_revision if judge else None,
            target=target,
        )
        return cls(models, spec, device, examples, acceptable)

    @classmethod
    def from_export(cls, spec: StyleExport, device: torch.device) -> Self:
        models = {"task.content_model": find(spec.content_model, spec.content_revision, "content_model")}
        if spec.judge is not None:
            models["task.judge"] = find(spec.judge, spec.judge_revision, "judge")
        return cls(models, spec, device)

    @cached_property
    def content(self) -> BertScore:
        return BertScore(self.models["task.content_model"], self.device)

    def load(self, deadline: Deadline | None = None) -> StyleExport:
        content = self.content
        if self.spec.judge is not None:
            self._model("task.judge")
        elif self.spec.weights is None:
            train, dev = (balanced(self.examples[split], 0) for split in ("train", "dev"))
            self.spec = self.spec.model_copy(update=_fit(content, train, dev, deadline or Deadline(None)))
        return self.spec

    def __call__(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> np.ndarray:
        return np.array([reward for _, reward in self.best(pairs, [[text] for text in outputs])])

    def best(self, pairs: Sequence[Pair], groups: Sequence[Sequence[str]]) -> list[tuple[str, float]]:
        """The classifier reads a group in order of content, and only while a perfect style could still win."""
        groups = [list(dict.fromkeys(group)) for group in groups]
        inputs = [row.fields["text"] for (_, row), group in zip(pairs, groups, strict=True) for _ in group]
        contents, known = self._contents(inputs, [text for group in groups for text in group])
        rest = iter(contents.tolist())
        waiting = [sorted(((next(rest), text) for text in group), reverse=True) for group in groups]
        best = [("", -1.0)] * len(groups)
        size = 1
        while turn := [(index, *each) for index, own in enumerate(waiting) for each in own[:size]]:
            probs = self._styles([text for _, _, text in turn], known)[:, self.spec.target]
            for (index, content, text), prob in zip(turn, probs, strict=True):
                best[index] = max(best[index], (text, float(_rewards(content, prob))), key=lambda each: each[1])
            waiting = [
                [each for each in own[size:] if _rewards(each[0], 1.0) > reward]
                for own, (_, reward) in zip(waiting, best, strict=True)
            ]
            size += 1
        return best

    def measure(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> dict[str, np.ndarray]:
        inputs = [row.fields["text"] for _, row in pairs]
        references = [row.reference for _, row in pairs]
        content, known = self._contents(inputs, outputs)
        styles = self._styles(outputs, known)
        right = (styles.argmax(1) == self.spec.target) & _written(outputs)
        losses, lengths = self._losses(outputs)
        if "task.fluency_model" in self.models:
            fluent = self._classify("task.fluency_model", outputs).argmax(1) == self.acceptable
        else:
            fluent = losses <= np.quantile(self._losses(inputs)[0], FLUENT_INPUTS, method="higher") + 1e-3
        fluent &= _written(outputs)
        found = {
            "joint": content * right * fluent,
            "content": content,
            "style": 100.0 * right,
            "fluency": 100.0 * fluent,
        }
        if all(references):
            found["bleu"] = np.array([sentence_bleu(a, [b]).score for a, b in zip(outputs, references, strict=True)])
            found["bertscore"] = self._contents(references, outputs)[0]
        found["perplexity"] = np.full(len(outputs), np.exp(np.average(losses, weights=lengths)))
        found["reward"] = _rewards(content, styles[:, self.spec.target])
        return found

    def about(self) -> dict[str, str | float]:
        spec = self.load()
        about: dict[str, str | float] = {"content": spec.content_model}
        about["style"] = spec.judge or "a judge fitted on the training examples"
        if spec.held_out_accuracy is not None:
            about["held_out_accuracy"] = spec.held_out_accuracy
        stand_in = (
            "perplexity. An output is fluent if its perplexity under "
            f"{self.models['task.perplexity_model'].name} is within the inputs' {100 * FLUENT_INPUTS:.0f}th percentile"
        )
        about["fluency"] = self.models["task.fluency_model"].name if "task.fluency_model" in self.models else stand_in
        return about

    def _contents(self, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the content scores, 0 for an empty output, and the styles that a fitted classifier gives for free."""
        spec = self.load()
        order = sorted(range(len(outputs)), key=lambda i: (len(outputs[i]), outputs[i]))
        contents = np.empty(len(outputs))
        styles: dict[str, np.ndarray] = {}
        for rows in (order[start : start + WINDOW] for start in range(0, len(order), WINDOW)):
            texts = [outputs[i] for i in rows]
            embedded = self.content.embed(texts)
            contents[rows] = self.content.scores([inputs[i] for i in rows], texts, embedded)
            if spec.judge is None:
                weights = np.array(spec.weights)  # [classes, width + 1], with the bias last
                logits = _features(list(embedded.values())) @ weights[:, :-1].T + weights[:, -1]
                styles |= zip(embedded, softmax(logits, -1), strict=True)
        return _finite(contents) * _written(outputs), styles

    def _styles(self, outputs: Sequence[str], known: dict[str, np.ndarray]) -> np.ndarray:
        """Return [outputs, classes], all 0 for an empty output. What is judged is added to `known`."""
        if new := list(dict.fromkeys(text for text in outputs if text not in known)):
            known |= zip(new, self._classify("task.judge", new), strict=True)
        return _finite(np.array([known[text] for text in outputs])) * _written(outputs)[:, None]

    def _model(self, key: str, kind: Any = AutoModelForSequenceClassification) -> TextModel:
        if key not in self._loaded:
            self._loaded[key] = TextModel(self.models[key], kind, self.device)
        return self._loaded[key]

    def _classify(self, key: str, texts: Sequence[str]) -> np.ndarray:
        """Return the probabilities [texts, classes]."""
        model = self._model(key)
        logits = model.read(model.tokenize(texts), lambda output, index, _: output.logits[index])
        return torch.stack(logits).cpu().double().softmax(-1).numpy()

    def _losses(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        """Return each text's mean loss a token, and its tokens. An empty text is read as ending at once."""
        model = self._model("task.perplexity_model", AutoModelForCausalLM)
        start = self.models["task.perplexity_model"].tokenizer.eos_token_id
        rows = [[start, *(ids or [start])][: model.limit] for ids in model.encoder.words(texts)]

        def loss(output: Any, index: int, row: Sequence[int]) -> torch.Tensor:
            following = torch.tensor(row[1:], device=self.device)
            return torch.nn.functional.cross_entropy(output.logits[index, : len(row) - 1], following)

        return torch.stack(model.read(rows, loss)).cpu().double().numpy(), [len(row) - 1 for row in rows]


def _check_kinds(models: Mapping[str, Pretrained]) -> None:
    for key, kinds, example in (
        ("task.content_model", MODEL_FOR_MASKED_LM_MAPPING, "an encoder, such as RoBERTa"),
        ("task.perplexity_model", MODEL_FOR_CAUSAL_LM_MAPPING, "a causal model, such as GPT-2"),
    ):
        config = models[key].config
        masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING
        if type(config) not in kinds or config.is_encoder_decoder or masked != (key == "task.content_model"):
            raise UserError(f"{key} must be {example}, but {models[key].name} is a {config.model_type} model.")


def _label_index(source: Pretrained, label: str, key: str) -> int:
    """Return where a classifier has this label, by its name in any case or by its number."""
    if not any("SequenceClassification" in name for name in source.config.architectures or ["SequenceClassification"]):
        raise UserError(f"{source.name} is not a text classifier. Check {key.removesuffix('_label')}.")
    labels = {int(index): str(name) for index, name in source.config.id2label.items()}
    if len(labels) < 2:
        raise UserError(f"{source.name} has a single output, and a judge needs two classes or more.")
    by_name = {str(index): index for index in labels} | {name.casefold(): index for index, name in labels.items()}
    if label.casefold() not in by_name:
        raise UserError(f"{source.name} has no label {label!r}. Set {key} to one of: {', '.join(labels.values())}.")
    return by_name[label.casefold()]


def _fit(content: BertScore, train: Sequence[Example], dev: Sequence[Example], deadline: Deadline) -> dict[str, Any]:
    """Fit a classifier of styles on as many of the examples as there is time for. Return its fields in an export."""
    vectors: dict[str, np.ndarray] = {}

    def read(count: int) -> int:
        texts = [text for row in [*train[:count], *dev[:count]] if (text := row.fields["text"]) not in vectors]
        for start in range(0, len(texts), FIT_WINDOW):
            embedded = content.embed(texts[start : start + FIT_WINDOW])
            vectors.update(zip(embedded, _features(list(embedded.values())), strict=True))
        return count

    fewest = FEWEST_A_STYLE * len({row.label for row in train})
    count = deadline.as_many_as_fit("examples of the style judge", max(len(train), len(dev)), read, FIT_SHARE, fewest)
    train = train[:count]
    dev = dev[:count]
    features = np.stack([vectors[row.fields["text"]] for row in [*train, *dev]])
    from sklearn.linear_model import LogisticRegression

    mean = _finite(features)[: len(train)].mean(0)
    deviation = features[: len(train)].std(0) + 1e-6
    known, unseen = np.split((features - mean) / deviation, [len(train)])
    styles = [example.label for example in train]
    # For two styles scikit-learn fits only the difference of their rows, whose penalty is twice theirs.
    is_binary = len(set(styles)) == 2
    model = LogisticRegression(C=(1 + is_binary) / (PENALTY * len(train)), class_weight="balanced", max_iter=1000)
    accuracy = float(model.fit(known, styles).score(unseen, [example.label for example in dev]))
    said = (
        f"The style judge, fitted on {len(train):,} examples, has a held-out accuracy of "
        f"{accuracy:.1%} on {len(dev):,} dev rows."
    )
    if accuracy < WEAK_JUDGE:
        log.warning("%s Its scores mean little. Add examples, or set task.judge.", said)
    else:
        log.info(said)
    slopes = model.coef_ / deviation
    weights = np.column_stack([slopes, model.intercept_ - slopes @ mean])
    if is_binary:
        weights = np.vstack([-weights, weights]) / 2
    return {"weights": weights.tolist(), "held_out_accuracy": accuracy}


def _features(embedded: Sequence[Embedded]) -> np.ndarray:
    return np.stack([(each.weights @ each.vectors).numpy() for each in embedded]).astype(np.float64)


def _rewards(content: Any, style: Any) -> Any:
    return (content + 100 * style) / 2


def _finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise RunError("A judge gave a NaN or infinite score, so there is no reward. Check its weights.")
    return scores


def _written(outputs: Sequence[str]) -> np.ndarray:
    return np.array([bool(text.strip()) for text in outputs])
