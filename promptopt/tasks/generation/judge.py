"""What scores generated text."""

from collections.abc import Sequence

import numpy as np
import torch

from promptopt.prompts.prompt import Pair
from promptopt.runs.export import StyleExport


class JudgePlan:
    """A judge before any weights of its own load."""

    # If not, the run uses no task LM.
    needs_outputs = True

    @property
    def revisions(self) -> dict[str, str]:
        return {}

    def load(self, device: torch.device) -> "Judge":
        raise NotImplementedError


class Judge(JudgePlan):
    """It gives each output a reward. A judge without weights serves as its own plan."""

    # Whether it needs nothing but the input, so that it can pick the best of several outputs in use.
    picks_best = False

    def load(self, device: torch.device) -> "Judge":
        return self

    def __call__(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> np.ndarray:
        """One reward for each pair and its output."""
        raise NotImplementedError

    def measure(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> dict[str, np.ndarray]:
        """Each metric of each output, the headline first."""
        return {"reward": self(pairs, outputs)}

    def best(self, pairs: Sequence[Pair], groups: Sequence[Sequence[str]]) -> list[tuple[str, float]]:
        """For a judge that `picks_best`: each pair's best output in its group, and that output's reward."""
        raise NotImplementedError

    def about(self) -> dict[str, str | float]:
        """What a reader of the metrics should know of how they were judged."""
        return {}

    def exported(self) -> StyleExport | None:
        """What an export needs to pick the best output."""
        return None
