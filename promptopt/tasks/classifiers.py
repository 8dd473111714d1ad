"""The predictors of classification read a label from label words, from a head or from the task LM's reply."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from scipy import special

from promptopt.data.examples import JOINER, Example
from promptopt.heads.fitting import targets_of
from promptopt.heads.head import Head
from promptopt.models.mentions import named_label
from promptopt.models.model import Decoding, Input, Request, TaskLM
from promptopt.predictor import Advance, Answer, Evaluation, Predictor, ignore, is_empty
from promptopt.prompts.messages import ChatPrompt
from promptopt.prompts.prompt import LabelWords, Pair, PromptSource, Verbalizer, listed_words, paired
from promptopt.runs.export import ReplyExport
from promptopt.runs.records import Metrics, Prediction
from promptopt.tasks.rewards import softmax, truth_of
from promptopt.tasks.verbalizers import LabelScores

# This is the index of the label of a row that got none.
NO_LABEL = -1


def best_labels(scores: np.ndarray) -> np.ndarray:
    """Each row gets the index of its best label, or `NO_LABEL` if all labels tie."""
    return np.where((scores == scores[:, :1]).all(1), NO_LABEL, scores.argmax(1))


def measure(predicted: np.ndarray, truth: np.ndarray) -> Metrics:
    from sklearn.metrics import f1_score

    present = np.setdiff1d(np.union1d(truth, predicted), [NO_LABEL])
    f1 = f1_score(truth, predicted, labels=present, average="macro")
    return Metrics.of({"accuracy": np.mean(truth == predicted), "macro_f1": f1}, len(truth))


@dataclass(frozen=True, eq=False)
class LabelPredictor(Predictor):
    """It gives each label a probability."""

    labels: Sequence[str]

    @property
    def reading(self) -> str | None:
        """This says in a few words how the task LM's answer is read."""
        return None

    @abstractmethod
    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        """Return log-probabilities [rows, labels], up to a constant for each row."""

    def probabilities(self, rows: Sequence[Example], split: str = "test", advance: Advance = ignore) -> np.ndarray:
        found = np.empty((len(rows), len(self.labels)))
        # Rows of like length pack into fewer, larger batches.
        order = sorted(range(len(rows)), key=lambda i: sum(map(len, rows[i].fields.values())))
        for start in range(0, len(order), 2 * self.batch_rows):
            window = order[start : start + 2 * self.batch_rows]
            found[window] = softmax(self.scores([rows[i] for i in window]))
            advance(len(window))
        return found

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the index of each row's label."""
        return best_labels(probabilities)

    def predict(self, rows: Sequence[Example]) -> list[Answer]:
        found = self.probabilities(rows)
        answers = []
        for index, own in zip(self.decide(found), found.tolist(), strict=True):
            probabilities = dict(zip(self.labels, own, strict=True))
            if index == NO_LABEL:
                answers.append(Answer(None, probabilities, unanswered="no_label"))
            else:
                answers.append(Answer(self.labels[index], probabilities))
        return answers

    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation:
        found = self.probabilities(rows, split, advance)
        truth = truth_of(rows, self.labels)
        predicted = np.where([is_empty(row) for row in rows], NO_LABEL, self.decide(found))
        records = [
            Prediction(
                split=split,
                fields=dict(row.fields),
                label=row.label,
                prediction="" if index == NO_LABEL else self.labels[index],
                probabilities=dict(zip(self.labels, own.tolist(), strict=True)),
            )
            for row, index, own in zip(rows, predicted, found, strict=True)
        ]
        metrics = measure(predicted, truth)
        right = (predicted == truth).astype(float)
        return Evaluation(self.prompt.text, split, metrics, records, right, reading=self.reading)


@dataclass(frozen=True, eq=False)
class Majority(LabelPredictor):
    """This baseline always predicts the commonest label of the training rows."""

    train: Sequence[Example]

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        commonest = np.bincount(truth_of(self.train, self.labels), minlength=len(self.labels)).argmax()
        return np.tile(np.where(np.arange(len(self.labels)) == commonest, 0.0, -np.inf), (len(rows), 1))


@dataclass(frozen=True, eq=False)
class WordClassifier(LabelPredictor):
    """It compares the label words at the answer."""

    verbalizer: Verbalizer
    lm: TaskLM
    # Beside a head, the store has the task LM's states, from which the scores of one-token words follow.
    from_states: bool = False

    @staticmethod
    def of(prompt: PromptSource, lm: TaskLM, verbalizer: Verbalizer, from_states: bool = False) -> "WordClassifier":
        return WordClassifier(prompt, list(verbalizer.words), verbalizer, lm, from_states)

    @property
    def reading(self) -> str:
        return "label words" if self.verbalizer.offsets is None else "calibrated label words"

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        words = self.verbalizer.words
        pairs = paired(self.prompt, rows)
        if self.from_states and all(self.lm.token_count(word) == 1 for own in words.values() for word in own):
            states = self.lm.states([prompt.render(row) for prompt, row in pairs])
            outputs = (self.lm.output_rows(own) for own in words.values())
            scores = np.stack([np.logaddexp.reduce(states @ own[:, :-1].T + own[:, -1], 1) for own in outputs], 1)
        else:
            scores = LabelScores(self.lm, words)(pairs)
        # The offsets alone must not pick a label for a row that got no answer.
        return self.verbalizer.adjust(scores) * scores.any(1, keepdims=True)

    def load(self) -> None:
        self.lm.load()

    def exported(self) -> dict[str, Any]:
        verbalizer = self.verbalizer
        return {"labels": list(self.labels), "words": listed_words(verbalizer.words), "offsets": verbalizer.offsets}


@dataclass(frozen=True, eq=False)
class SaidLabel:
    """The `Question` whose replies are the index of the label that a greedy reply names, or `NO_LABEL`."""

    lm: TaskLM
    words: LabelWords
    max_new_tokens: int
    # Whether replies without a label count towards the warning about them.
    warns: bool = True

    def __call__(self, pairs: Sequence[Pair]) -> np.ndarray:
        owners = {word: index for index, own in enumerate(self.words.values()) for word in own}
        requests = [Request(prompt.render(row), 1, 0) for prompt, row in pairs]
        stop = _next_example(requests[0].input) if pairs and not isinstance(pairs[0][0], ChatPrompt) else ""
        replies = self.lm.generate(requests, Decoding(1, stop, self.max_new_tokens, False))
        found = np.full((len(pairs), 1), NO_LABEL, np.float32)
        self.lm.usage.searched += len(pairs)
        for row, (request, (reply,)) in enumerate(zip(requests, replies, strict=True)):
            if (label := named_label(reply, owners)) is not None:
                found[row] = label
            elif self.warns:
                self.lm.usage.note_unanswered(request.input, reply)
        return found


def _next_example(segments: Input) -> str:
    """A model may go on to make up another example, which starts as the template does, such as with "Text:"."""
    lead = "".join(text for role, text in takewhile(lambda each: each.role != "text", segments) if role == "template")
    heading = lead.rstrip().rpartition("\n")[2]
    return f"\n{heading}" if heading else ""


@dataclass(frozen=True, eq=False)
class ReplyClassifier(LabelPredictor):
    """A reply that names no label predicts none, and counts as wrong. A named label gets all of the probability."""

    question: SaidLabel
    batch_rows = 64

    @property
    def reading(self) -> str:
        return "generated reply"

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        said = self.question(paired(self.prompt, rows))
        return np.where((said == np.arange(len(self.labels))) | (said == NO_LABEL), 0.0, -np.inf)

    def load(self) -> None:
        self.question.lm.load()

    def exported(self) -> dict[str, Any]:
        reply = ReplyExport(max_new_tokens=self.question.max_new_tokens)
        return {"labels": list(self.labels), "words": listed_words(self.question.words), "reply": reply}


@dataclass(frozen=True, eq=False)
class HeadClassifier(LabelPredictor):
    """It gives a row one label from a head. Its `prompt` is the text that the run exports."""

    head: Head

    @property
    def reading(self) -> str:
        return self.head.reading

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        return self.head.scores(rows)

    def probabilities(self, rows: Sequence[Example], split: str = "test", advance: Advance = ignore) -> np.ndarray:
        return softmax(self.head.honest_scores(rows, split, advance))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities.argmax(1))

    def cuts(self, rows: Sequence[Example]) -> list[bool]:
        return self.head.cuts(rows)

    def vectors(self, rows: Sequence[Example]) -> np.ndarray:
        return self.head.vectors(rows)

    def load(self) -> None:
        self.head.load()


@dataclass(frozen=True, eq=False)
class Tagger(HeadClassifier):
    """It gives a row every label whose probability reaches its threshold."""

    # They are in the order of the labels.
    thresholds: Mapping[str, float]

    def probabilities(self, rows: Sequence[Example], split: str = "test", advance: Advance = ignore) -> np.ndarray:
        return np.asarray(special.expit(self.head.honest_scores(rows, split, advance)))

    def predict(self, rows: Sequence[Example]) -> list[Answer]:
        found = self.probabilities(rows)
        return [Answer(self._given(each), dict(zip(self.labels, each.tolist(), strict=True))) for each in found]

    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation:
        from sklearn.metrics import f1_score

        found = self.probabilities(rows, split, advance)
        truth = targets_of(rows, self.labels)
        given = found >= list(self.thresholds.values())
        # Macro-F1 is over the labels that these rows have or are given.
        options = {"labels": np.flatnonzero((truth + given).any(0)) if truth.any() else None, "zero_division": 0}
        scores = {f"{each}_f1": f1_score(truth, given, average=each, **options) for each in ("micro", "macro")}
        records = [
            Prediction(
                split=split,
                fields=dict(row.fields),
                reference=row.reference,
                prompt=self.prompt.text,
                prediction=JOINER.join(self._given(each)),
                scores={"errors": float((own != said).sum())},
            )
            for row, each, own, said in zip(rows, found, truth, given, strict=True)
        ]
        return Evaluation(self.prompt.text, split, Metrics.of(scores, len(rows)), records, reading=self.head.reading)

    def margin(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(probabilities - list(self.thresholds.values())).min(1))

    def exported(self) -> dict[str, Any]:
        return {"thresholds": dict(self.thresholds)}

    def _given(self, probabilities: np.ndarray) -> list[str]:
        return [label for label, own in zip(self.labels, probabilities, strict=True) if own >= self.thresholds[label]]
