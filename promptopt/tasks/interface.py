"""What the search needs of a task."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.interface import Input, Segment
from promptopt.prompts.template import Part, Template

Pair = tuple[str, Example]


class Task(Protocol):
    def score(self, pairs: Sequence[Pair]) -> np.ndarray:
        """[pairs, width]: one record a pair, for one query each."""

    def reward(self, scores: np.ndarray, examples: Sequence[Example]) -> float:
        """One prompt's raw reward, from its records on these examples."""


def fill_in(template: Template, prompt: str, example: Example) -> Input:
    fills = {"prompt": [Segment("prompt", prompt)], "mask": [Segment("answer")]}
    return segments(template.around(prompt), example, fills)


def segments(parts: Sequence[Part], example: Example, fills: Mapping[str, list[Segment]]) -> Input:
    found = []
    for is_slot, text in parts:
        if is_slot:
            found += fills.get(text) or [Segment("text", example.fields[text])]
        else:
            found.append(Segment("template", text))
    return tuple(found)
