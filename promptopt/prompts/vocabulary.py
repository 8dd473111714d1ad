"""The tokens that a prompt is made from."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

# The log-prior of a token at a position where it does not belong.
OUT_OF_PLACE = -30.0


@dataclass(frozen=True)
class Vocabulary:
    """The texts of the tokens that a prompt may use, and how promising each is at each position."""

    pieces: Sequence[str]
    prior: Tensor | None = None  # [positions, pieces], unnormalised log-probabilities

    def likeliest(self) -> str:
        """The prompt that takes the prior's best unused word at each position, from the last to the first."""
        assert self.prior is not None
        chosen: list[int] = []
        for ranking in self.prior.argsort(descending=True, stable=True).flip(0).tolist():
            chosen.insert(0, next((word for word in ranking if word not in chosen), ranking[0]))
        return "".join(self.pieces[word] for word in chosen).strip()
