"""What generation asks the task LM: to write outputs, or how likely it finds a wanted one."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.errors import RunError
from promptopt.models.interface import Decoding, Input, Request, TaskLM
from promptopt.prompts.prompt import Pair, Prompt
from promptopt.runs.export import GenerationExport
from promptopt.tasks.generation.judge import Judge

# Evaluations and predictions share this draw of random numbers, so they agree.
IN_USE = "use"


@dataclass(frozen=True, eq=False)
class Generation:
    """The task LM writing outputs, and the judge scoring them. A custom reward may do without the task LM.

    As a `Question`, it replies with the judge's scores, since a step's many sampled texts are too large to keep.
    """

    lm: TaskLM | None
    spec: GenerationExport
    judge: Judge
    first_sentence: bool = False
    # A pair gets this many groups of `spec.samples` outputs.
    groups: int = 1
    # Each draw has random numbers of its own.
    draw: str = "search"

    @property
    def random(self) -> bool:
        return self.lm is not None and self.spec.top_k > 1

    def __call__(self, pairs: Sequence[Pair]) -> np.ndarray:
        """[pairs, groups]: the reward that a user can expect from each group of samples."""
        groups, size = (self.groups, self.spec.samples) if self.random else (1, 1)
        found = self._write(pairs, groups * size, self.draw)
        if not self.judge.picks_best:
            return self._judge_each(pairs, found).reshape(len(pairs), groups, size).mean(-1)
        grouped = [samples[start : start + size] for samples in found for start in range(0, len(samples), size)]
        best = self.judge.best([pair for pair in pairs for _ in range(groups)], grouped)
        return np.array([reward for _, reward in best]).reshape(len(pairs), groups)

    def outputs(self, pairs: Sequence[Pair]) -> list[str]:
        """What the user gets: for each pair one output, which is the best of several where the judge can pick."""
        if not (self.random and self.spec.samples > 1 and self.judge.picks_best):
            return [text for (text,) in self._write(pairs, 1, IN_USE)]
        return [text for text, _ in self.judge.best(pairs, self._write(pairs, self.spec.samples, IN_USE))]

    def _write(self, pairs: Sequence[Pair], count: int, draw: str) -> list[list[str]]:
        if self.lm is None:
            return [[""] for _ in pairs]
        spec, requests = self.spec, [Request(_input(pair), count, self._seed(pair, draw)) for pair in pairs]
        found = self.lm.generate(requests, Decoding(spec.top_k, spec.stop, spec.max_new_tokens, self.first_sentence))
        return [[text.lower() for text in samples] for samples in found] if spec.lowercase else found

    def _seed(self, pair: Pair, draw: str) -> int:
        """All prompts get the same random numbers for a row, so that luck affects their comparison less."""
        prompt, row = pair
        key = json.dumps([self.spec.seed, draw, [row.fields[slot] for slot in prompt.template.slots]])
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest())

    def _judge_each(self, pairs: Sequence[Pair], found: Sequence[Sequence[str]]) -> np.ndarray:
        """[pairs, samples]. A pair's duplicate outputs are judged once."""
        distinct = list(dict.fromkeys((index, text) for index, samples in enumerate(found) for text in samples))
        rewards = self.judge([pairs[index] for index, _ in distinct], [text for _, text in distinct])
        known = dict(zip(distinct, rewards.tolist(), strict=True))
        return np.array([[known[index, text] for text in samples] for index, samples in enumerate(found)])


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The `Question` of how likely the task LM finds each row's `reference`. It needs no sampling."""

    lm: TaskLM

    def __call__(self, pairs: Sequence[Pair]) -> np.ndarray:
        places, scores = defaultdict(list), np.empty((len(pairs), 1))
        for index, (_, row) in enumerate(pairs):
            places[row.reference].append(index)
        for target, indices in places.items():
            scores[indices] = self.lm.score([_input(pairs[index]) for index in indices], [target], "fp32")
        if not np.isfinite(scores).all():
            raise RunError("The task LM gave a NaN or infinite score. Check the model's weights.")
        return scores


def _input(pair: Pair) -> Input:
    """Text after the answer only tells where an output stops, so the model is not given it."""
    prompt, row = pair
    return Prompt(prompt.text, prompt.template.for_causal()).render(row)
