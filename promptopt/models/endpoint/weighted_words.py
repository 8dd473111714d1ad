"""A server's list of likely first tokens as a vector, on which a head learns a weight for each word."""

import zlib
from collections.abc import Mapping

import numpy as np

from promptopt.models.endpoint.replies import SHORTEST_START

# Exports hold weights for these places, so they must not change. docs/fitted.md states them.
PLACES = 2048


def listed_state(top: Mapping[str, float]) -> np.ndarray:
    """Each token's lead over the least likely one that is listed, plus 1. An unlisted token has 0."""
    state, lowest = np.zeros(PLACES, np.float32), min(top.values(), default=0.0)
    for token, log_prob in top.items():
        state[_place(token)] = max(state[_place(token)], log_prob - lowest + 1)
    return state


def word_row(word: str) -> np.ndarray:
    """The weights that pick out a word, or any start of it that may be its first token."""
    row, word = np.zeros(PLACES, np.float32), word.strip()
    row[[_place(word[:end]) for end in range(min(SHORTEST_START, len(word)), len(word) + 1)]] = 1
    return row


def _place(token: str) -> int:
    return zlib.crc32(token.strip().encode(errors="replace")) % PLACES
