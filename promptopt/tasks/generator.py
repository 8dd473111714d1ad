"""The task LM writes outputs, a judge scores them, and a predictor returns them."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.model import Decoding, Request, TaskLM
from promptopt.predictor import Advance, Answer, Evaluation, Predictor, ignore
from promptopt.prompts.prompt import Pair, paired
from promptopt.runs.export import GenerationExport, StyleExport
from promptopt.runs.records import Metrics, Prediction

# Evaluations and predictions share this draw of random numbers, so they agree.
IN_USE = "use"


class Judge(ABC):
    """A judge gives each output a reward. Any weights of its own load when it is first asked."""

    # A run whose judge reads no outputs uses no task LM.
    needs_outputs = True
    # These are the revisions of its models, by their keys in run.json.
    revisions: Mapping[str, str] = {}

    @abstractmethod
    def __call__(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> np.ndarray:
        """Return one reward for each pair and its output."""

    def measure(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> dict[str, np.ndarray]:
        """Return each metric of each output, the headline first."""
        return {"reward": self(pairs, outputs)}

    def about(self) -> dict[str, str | float]:
        """Return what a reader of the metrics should know of how they were judged."""
        return {}


class PickingJudge(Judge):
    """This judge needs nothing but the input, so a saved run can use it to pick the best of several outputs."""

    @abstractmethod
    def best(self, pairs: Sequence[Pair], groups: Sequence[Sequence[str]]) -> list[tuple[str, float]]:
        """Return each pair's best output in its group, and that output's reward."""

    @abstractmethod
    def load(self) -> StyleExport:
        """Load or fit all that picking needs, and return it as an export holds it."""


@dataclass(frozen=True, eq=False)
class Generation:
    """As a `Question`, this replies with the judge's scores, since a step's sampled texts are too many to keep."""

    # A custom reward may do without the task LM, and a saved run without a judge.
    lm: TaskLM | None
    spec: GenerationExport
    judge: Judge | None
    # A pair gets this many groups of `spec.samples` outputs.
    groups: int = 1
    # Each draw has random numbers of its own.
    draw: str = "search"

    @property
    def is_random(self) -> bool:
        return self.lm is not None and self.spec.top_k > 1

    def __call__(self, pairs: Sequence[Pair]) -> np.ndarray:
        """Return [pairs, groups]: the reward that a user can expect from each group of samples."""
        groups = self.groups if self.is_random else 1
        size = self.spec.samples if self.is_random else 1
        found = self._write(pairs, groups * size, self.draw)
        if not isinstance(self.judge, PickingJudge):
            return self._judge_each(pairs, found).reshape(len(pairs), groups, size).mean(-1)
        grouped = [samples[start : start + size] for samples in found for start in range(0, len(samples), size)]
        best = self.judge.best([pair for pair in pairs for _ in range(groups)], grouped)
        return np.array([reward for _, reward in best]).reshape(len(pairs), groups)

    def outputs(self, pairs: Sequence[Pair]) -> list[str]:
        """Return one output for each pair, which is the best of several where the judge can pick."""
        if self.is_random and self.spec.samples > 1 and isinstance(self.judge, PickingJudge):
            return [text for text, _ in self.judge.best(pairs, self._write(pairs, self.spec.samples, IN_USE))]
        return [text for (text,) in self._write(pairs, 1, IN_USE)]

    def _write(self, pairs: Sequence[Pair], count: int, draw: str) -> list[list[str]]:
        if self.lm is None:
            return [[""] for _ in pairs]
        spec = self.spec
        requests = [Request(prompt.render(row), count, self._seed((prompt, row), draw)) for prompt, row in pairs]
        decoding = Decoding(spec.top_k, spec.stop, spec.max_new_tokens, first_sentence=spec.task == "style")
        found = self.lm.generate(requests, decoding)
        return [[text.lower() for text in samples] for samples in found] if spec.lowercase else found

    def _seed(self, pair: Pair, draw: str) -> int:
        """All prompts get the same random numbers for a row, so that luck affects their comparison less."""
        prompt, row = pair
        key = json.dumps([self.spec.seed, draw, [row.fields[slot] for slot in prompt.template.slots]])
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest())

    def _judge_each(self, pairs: Sequence[Pair], found: Sequence[Sequence[str]]) -> np.ndarray:
        """Return [pairs, samples]. A pair's duplicate outputs are judged once."""
        assert self.judge is not None
        distinct = list(dict.fromkeys((index, text) for index, samples in enumerate(found) for text in samples))
        rewards = self.judge([pairs[index] for index, _ in distinct], [text for _, text in distinct])
        known = dict(zip(distinct, rewards.tolist(), strict=True))
        return np.array([[known[index, text] for text in samples] for index, samples in enumerate(found)])


@dataclass(frozen=True, eq=False)
class TextGenerator(Predictor):
    """It fills in the prompt, and lets the task LM write."""

    generation: Generation
    # These outputs were written elsewhere, one for each row, and are only to be judged.
    ready_made: list[str] | None = None
    batch_rows = 32

    def predict(self, rows: Sequence[Example]) -> list[Answer]:
        pairs = paired(self.prompt, rows)
        outputs = self._outputs(pairs, ignore)
        return [Answer(text, prompt=prompt.text) for (prompt, _), text in zip(pairs, outputs, strict=True)]

    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation:
        judge = self.generation.judge
        assert judge is not None
        pairs = paired(self.prompt, rows)
        outputs = self.ready_made or self._outputs(pairs, advance)
        scores = judge.measure(pairs, outputs)
        records = [
            Prediction(
                split=split,
                fields=dict(row.fields),
                reference=row.reference or None,
                prompt=prompt.text,
                prediction=output,
                # Perplexity belongs to all the outputs together.
                scores={name: float(each[index]) for name, each in scores.items() if name != "perplexity"},
            )
            for index, ((prompt, row), output) in enumerate(zip(pairs, outputs, strict=True))
        ]
        metrics = Metrics.of({name: float(each.mean()) for name, each in scores.items()}, len(rows))
        common = self.prompt.text if pairs[0][0] == self.prompt and not self.ready_made else None
        return Evaluation(common, split, metrics, records, scores[metrics.headline], judge.about())

    def load(self) -> None:
        if self.generation.lm:
            self.generation.lm.load()
        if isinstance(self.generation.judge, PickingJudge):
            self.generation.judge.load()

    def exported(self) -> dict[str, Any]:
        judge = self.generation.judge
        style = judge.load() if isinstance(judge, PickingJudge) else None
        return {"generation": self.generation.spec.model_copy(update={"style": style})}

    def _outputs(self, pairs: Sequence[Pair], advance: Advance) -> list[str]:
        outputs: list[str] = []
        for start in range(0, len(pairs), self.batch_rows):
            outputs += self.generation.outputs(pairs[start : start + self.batch_rows])
            advance(len(outputs) - start)
        return outputs
