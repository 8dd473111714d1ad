"""The user's own reward function is called here, and what it returns is checked."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from promptopt import user_code
from promptopt.errors import RunError, UserError
from promptopt.prompts.prompt import Pair
from promptopt.tasks.generator import Judge

SIGNATURE = "f(prompts, examples), or f(prompts, examples, outputs) to get the task LM's text"


class CustomReward(Judge):
    """This judge calls the user's function."""

    def __init__(self, name: str) -> None:
        """`name` is `file.py:function` or `module:function`."""
        self.name = name
        self._function = user_code.find("task.reward", name)
        try:
            signature = inspect.signature(self._function)
            self.needs_outputs = "outputs" in signature.parameters
            signature.bind([], [], **({"outputs": []} if self.needs_outputs else {}))
        except (TypeError, ValueError) as error:
            raise UserError(f"task.reward={name} cannot be called ({error}). Write it as {SIGNATURE}.") from error

    def __call__(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> np.ndarray:
        prompts = [prompt.text for prompt, _ in pairs]
        examples = [dict(example.fields) for _, example in pairs]
        with user_code.explained(f"The reward {self.name} raised"):
            given = self._function(prompts, examples, **({"outputs": list(outputs)} if self.needs_outputs else {}))
            given = list(given) if inspect.isgenerator(given) else given
        rewards = self._numbers(given, len(pairs))
        if not np.isfinite(rewards).all():
            at = int(np.isfinite(rewards).argmin())
            raise RunError(
                f"The reward {self.name} gave {rewards[at]} for the prompt {prompts[at]!r}, and rewards must be "
                "finite: no NaN, None or infinity. Return a low number for a prompt that fails."
            )
        return rewards

    def _numbers(self, given: Any, count: int) -> np.ndarray:
        wanted = f"It must return one number for each of the {count} prompts that it is given."
        try:
            plain = given.tolist() if hasattr(given, "tolist") else given
            if isinstance(plain, list | tuple):
                plain = [each.tolist() if hasattr(each, "tolist") else each for each in plain]
            if plain is None or np.asarray(plain).dtype.kind in "US":
                raise TypeError
            rewards = np.asarray(plain, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise UserError(f"The reward {self.name} returned {given!r:.80}. {wanted}") from None
        if rewards.shape != (count,):
            found = f"the shape {rewards.shape}" if rewards.ndim else "a single number"
            raise UserError(f"The reward {self.name} returned {found}. {wanted}")
        return rewards
