"""Checks on the task LM's settings that need neither torch nor the model."""

import json
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from promptopt.errors import UserError
from promptopt.settings import BudgetSettings, TaskLMSettings, WorkerSettings

KEY_VARIABLE, OPENAI_KEY_VARIABLE = "PROMPTOPT_API_KEY", "OPENAI_API_KEY"
# The fields of a request that decide what is asked and how the reply is read.
OWN_FIELDS = ("model", "messages", "prompt", "logprobs", "top_logprobs", "stream", "echo", "n")
_SECRET = re.compile(
    # A JSON field that is named as a secret.
    r'("key|"token|auth|authorization|credentials?|headers|password|secret)":'
    r'|(access|api|auth|bearer|hf|private|secret|session|subscription)[-_]?(key|token)":'
    # A shell variable of that kind, unless its value comes from another variable or from a command.
    r"""|(key|token|password|secret)=["']?[^$"']"""
    # A value that is shaped like a well-known provider's key.
    r"|\b(sk-|hf_|gsk_|AIza|Bearer )[\w-]{16,}",
    re.IGNORECASE,
)


def check_task_lm(settings: TaskLMSettings, budget: BudgetSettings, workers: WorkerSettings) -> None:
    if settings.url is None:
        if budget.tokens:
            raise UserError("budget.tokens counts an endpoint's tokens. For a local model, set budget.queries.")
        if settings.extra:
            raise UserError("task_lm.extra adds fields to an endpoint's requests. Set task_lm.url, or unset it.")
        return
    check_url(settings.url)
    if not settings.name:
        raise UserError("An endpoint needs task_lm.name, the model's name on the server.")
    if workers.name != "none":
        raise UserError("An endpoint needs no workers. Raise task_lm.concurrency instead.")
    check_no_secret("task_lm.extra", json.dumps(settings.extra))
    if own := [name for name in OWN_FIELDS if name in settings.extra]:
        raise UserError(f"task_lm.extra cannot set {own[0]}, because promptopt decides that field. Remove it.")


def check_no_secret(setting: str, text: str) -> None:
    """Refuse a setting that seems to hold a key, without repeating it."""
    keys = (os.environ.get(name, "").strip() for name in (KEY_VARIABLE, OPENAI_KEY_VARIABLE))
    # Local servers take placeholders such as `none`, which are ordinary values too.
    if _SECRET.search(text) or any(len(key) >= 8 and key in text for key in keys):
        raise UserError(
            f"{setting} is stored with the run, so it may hold no key or password. "
            f"Keep secrets in environment variables, and the endpoint's key in {KEY_VARIABLE}."
        )


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        whole = False
    if not whole:
        raise UserError("An endpoint needs task_lm.url, its whole address, such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError(
            "task_lm.url is stored with the run, so it may hold no password or query. "
            "Put the key in the environment variable PROMPTOPT_API_KEY."
        )


def check_same_model(began: TaskLMSettings, resumed: TaskLMSettings) -> None:
    """Refuse a change after which a run's stored scores would no longer hold."""
    if (resumed.url is None) != (began.url is None):
        raise UserError("A run cannot move between a local model and an endpoint. Leave task_lm.url as it is.")
    if resumed.url is None and resumed.max_length != began.max_length:
        raise UserError("task_lm.max_length cannot change in a run that has begun, but for an endpoint.")


def gives_states(url: str | None) -> bool:
    """Whether a task LM with this `task_lm.url` can be expected to show its hidden states."""
    return url is None


def absolute_name(settings: TaskLMSettings) -> str:
    """The model's name, as an absolute path if it names a local folder."""
    path = Path(settings.name).expanduser()
    return str(path.absolute()) if settings.url is None and path.exists() else settings.name
