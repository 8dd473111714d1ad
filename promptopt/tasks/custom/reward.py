"""The user's own reward function: finding it, calling it, and checking what it returns."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from promptopt.errors import RunError, UserError
from promptopt.tasks.interface import Pair

SIGNATURE = "f(prompts, examples), or f(prompts, examples, outputs) to get the task LM's text"


class CustomReward:
    def __init__(self, name: str) -> None:
        """`name` is `file.py:function` or `module:function`."""
        self.name = name
        self._function = _find(name)
        try:
            signature = inspect.signature(self._function)
            self.needs_outputs = "outputs" in signature.parameters
            signature.bind([], [], **({"outputs": []} if self.needs_outputs else {}))
        except (TypeError, ValueError) as error:
            raise UserError(f"task.reward={name} cannot be called ({error}). Write it as {SIGNATURE}.") from error

    def __call__(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> np.ndarray:
        prompts, examples = [prompt for prompt, _ in pairs], [dict(example.fields) for _, example in pairs]
        try:
            given = self._function(prompts, examples, **({"outputs": list(outputs)} if self.needs_outputs else {}))
            given = list(given) if inspect.isgenerator(given) else given
        except (Exception, SystemExit) as error:
            raise UserError(f"The reward {self.name} raised {_describe(error)}") from error
        rewards = self._numbers(given, len(pairs))
        if not np.isfinite(rewards).all():
            at = int(np.isfinite(rewards).argmin())
            raise RunError(
                f"The reward {self.name} gave {rewards[at]} for the prompt {pairs[at][0]!r}, and rewards must be "
                "finite: no NaN, None or infinity. Return a low number for a prompt that fails."
            )
        return rewards

    def measure(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> dict[str, np.ndarray]:
        return {"reward": self(pairs, outputs)}

    def about(self) -> dict[str, str | float]:
        return {}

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


def _find(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    if not source or not attribute.isidentifier():
        raise UserError(f"task.reward is {name!r}. Write it as file.py:function or module:function.")
    path = Path(source).expanduser()
    if source.endswith(".py") and not path.is_file():
        raise UserError(f"task.reward={name}: there is no file {path}.")
    try:
        module = _run_file(path) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"Could not import task.reward={name}: {_describe(error)}") from error
    if not callable(function := getattr(module, attribute, None)):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value) and key[0] != "_"]
        raise UserError(f"{source} has no function {attribute}. It has: {', '.join(known) or 'none'}.")
    return function  # type: ignore[no-any-return, unused-ignore]


def _run_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"_promptopt_reward_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As for a script, the files beside it can be imported.
    if (folder := str(path.parent.absolute())) not in sys.path:
        sys.path.append(folder)
    # Compiled afresh, since Python's bytecode cache misses an edit made within a second.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


def _describe(error: BaseException) -> str:
    """The error, and the last line of the user's own file that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [frame for frame in frames if frame.filename == frames[0].filename and "importlib" not in frame.filename]
    place = f" ({own[-1].filename}, line {own[-1].lineno}: {own[-1].line})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
