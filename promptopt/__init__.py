"""Learn a short text prompt for a frozen language model. The names in `__all__` are the whole public API."""

import logging
from importlib import import_module, metadata
from typing import TYPE_CHECKING

from promptopt.errors import EscapingHandler, RunError, UserError

if TYPE_CHECKING:
    from promptopt.api import Answer, Classifier, Generator, Learner, load, optimize
    from promptopt.estimator import PromptClassifier

__all__ = [
    "Answer",
    "Classifier",
    "Generator",
    "Learner",
    "PromptClassifier",
    "RunError",
    "UserError",
    "load",
    "optimize",
]
__version__ = metadata.version("promptopt")
logging.getLogger(__name__).addHandler(EscapingHandler())


def __getattr__(name: str) -> object:
    # The API needs torch, which takes seconds to import, and `promptopt --help` does not.
    if name not in __all__:
        raise AttributeError(f"module 'promptopt' has no attribute {name!r}")
    return getattr(import_module("promptopt.estimator" if name == "PromptClassifier" else "promptopt.api"), name)


def __dir__() -> list[str]:
    return __all__
