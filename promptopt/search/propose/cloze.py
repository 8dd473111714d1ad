"""Proposing a vocabulary by asking a masked model which words would stand between a text and its label word.

A word is promising if it is likely there, and likelier before the true label word than before a wrong one. By Bayes'
rule, that contrast is how far the word would move the answer towards the truth. So two queries an example estimate
the effect of every word at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from promptopt.data.examples import Example
from promptopt.errors import UserError
from promptopt.models.model import Input, Segment, TaskLM
from promptopt.prompts.prompt import LabelWords, Template, segments
from promptopt.prompts.words import Vocabulary
from promptopt.search.evaluator import Evaluator
from promptopt.search.sampling import by_class

EXAMPLES = 64
WORDS = 200
# What a deviation of contrast is worth in log-probability. It is measured among the likeliest words, and capped.
CONTRAST_WEIGHT = 2.0
LIKELY_WORDS = 1000
LARGEST_CONTRAST = 4.0
# The prior is flattened, since a promising word is not always a useful one.
PRIOR_WEIGHT = 0.5


def groups(examples: Sequence[Example], seed: int, queries: int) -> list[list[Example]]:
    """Groups of one example a class, as many as `queries` pay for. Where that is none, one group of fewer classes."""
    classes = by_class(examples, seed)[: max(queries // 2, 1)]
    count = min(-(-EXAMPLES // len(classes)), max(map(len, classes)), max(queries // (2 * len(classes)), 1))
    return [[members[turn % len(members)] for members in classes] for turn in range(count)]


@dataclass(frozen=True)
class Cloze:
    """It asks the model to fill blanks in the prompt's place, and keeps the `width` best words for each."""

    evaluator: Evaluator
    lm: TaskLM
    template: Template
    answers: LabelWords
    # The words that a prompt may use, and how many it has.
    words: Sequence[str]
    length: int

    def likely(self, examples: Sequence[Example], width: int) -> Vocabulary:
        return self._best(self._mean_log_probs(_labelled(examples)), width)

    def telling(self, groups: Sequence[Sequence[Example]], width: int) -> Vocabulary:
        examples = [example for group in groups for example in group]
        if len(groups[0]) == 1:  # The budget pays for no second class.
            return self.likely(examples, width)
        likelihood = self._mean_log_probs(_labelled(examples))
        contrast = likelihood - self._mean_log_probs(_mislabelled(groups))
        usual = contrast.gather(1, likelihood.topk(min(LIKELY_WORDS, len(self.words))).indices)
        contrast = (contrast - usual.mean(1, keepdim=True)) / (usual.std(1, keepdim=True) + 1e-6)
        return self._best(likelihood + CONTRAST_WEIGHT * contrast.clamp(-LARGEST_CONTRAST, LARGEST_CONTRAST), width)

    def _mean_log_probs(self, answered: Sequence[tuple[Example, str]]) -> Tensor:
        """[positions, words]. A rare class's examples recur, and are asked once."""
        if len(self.words) < 2:
            raise UserError("The task LM and the policy share no whole words. Set search.propose=false.")
        inputs = [self._input(example, label) for example, label in answered]
        distinct = list(dict.fromkeys(inputs))
        weights = torch.tensor([inputs.count(each) / len(inputs) for each in distinct])
        log_probs = self.evaluator.ask_once(partial(self.lm.fill, words=self.words), distinct)
        return torch.tensordot(weights, torch.from_numpy(log_probs), 1)

    def _input(self, example: Example, label: str) -> Input:
        """The example with a label's word as the answer, and blanks where the prompt goes."""
        word = Segment("prompt", self.answers[label][0].strip())
        return segments(self.template.parts, example, {"prompt": [Segment("answer")] * self.length, "mask": [word]})

    def _best(self, scores: Tensor, width: int) -> Vocabulary:
        kept = scores.topk(min(width, len(self.words))).indices.unique()
        return Vocabulary([self.words[i] for i in kept], PRIOR_WEIGHT * scores[:, kept])


def _labelled(examples: Sequence[Example]) -> list[tuple[Example, str]]:
    return [(example, example.label) for example in examples]


def _mislabelled(groups: Sequence[Sequence[Example]]) -> list[tuple[Example, str]]:
    """The wrong labels are a group's own in another order, so that a word's liking for one label word cancels."""
    return [
        (example, group[index - 1 - turn % (len(group) - 1)].label)
        for turn, group in enumerate(groups)
        for index, example in enumerate(group)
    ]
