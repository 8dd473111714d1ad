"""What the chat recipe asks of a model, beside the scores and the replies that any task LM gives."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from promptopt.models.model import Input, TaskLM

Messages = Sequence[Mapping[str, str]]
# This is the largest logit bias that the API takes. It leaves a model only the biased tokens to reply with.
LARGEST_BIAS = 100
# These fields ask vLLM to go on with a last message of the assistant's. llama.cpp does so by itself.
CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}


def logit_bias(offsets: Mapping[int, float]) -> dict[str, float]:
    """Return the field of a request that allows only these tokens as the reply, each with its offset."""
    top = max(offsets.values(), default=0.0)
    return {str(token): round(LARGEST_BIAS + offset - top, 4) for token, offset in offsets.items()}


class ChatLM(TaskLM):
    """A task LM that, if it `can.chat`, takes an application's own messages, and may take a logit bias."""

    @abstractmethod
    def around_messages(self, messages: Messages) -> tuple[list[str], bool]:
        """Return the `template` text before, between and after the messages, and whether they are trimmed.

        From now on, each input holds that text itself. A last message of the assistant's is left open.
        """

    def control_texts(self) -> list[str]:
        """Return the texts that would not stay text in a message which is sent to a server."""
        return []

    def applies_bias(self) -> bool:
        return True

    def continues_reply(self) -> bool:
        return True

    @abstractmethod
    def first_token(self, word: str) -> str | None:
        """Return the start of a word that is one token, if it has one."""

    @abstractmethod
    def token_id(self, token: str) -> int: ...

    @abstractmethod
    def next_words(self, inputs: Sequence[Input], is_allowed: Callable[[str], bool]) -> tuple[list[str], np.ndarray]:
        """Return many words of one token that may come next, and their log-probabilities [inputs, words]."""

    def under_bias(self, inputs: Sequence[Input], offsets: Mapping[str, float], ids: Sequence[int]) -> np.ndarray:
        """Return [inputs, tokens]: scores whose best is the reply, where only these tokens are allowed."""
        return self.score(inputs, list(offsets)) + list(offsets.values())

    @abstractmethod
    def request_fields(self, max_tokens: int | None) -> dict[str, Any]:
        """Return what a plain request must change, to be answered as this model's inputs are. None drops a field."""
