"""Checks on the task LM's settings that need neither torch nor the model."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from promptopt.errors import RunError, UserError
from promptopt.models import keys
from promptopt.settings import ProposerSettings, TaskLMSettings, WorkerSettings

# Seq2seq models have no chat template, so only the name tells that one was tuned on instructions.
_TUNED = re.compile(r"instruct|flan|^m?t0", re.IGNORECASE)
# The fields of a request that decide what is asked and how the reply is read.
OWN_FIELDS = ("model", "messages", "prompt", "logprobs", "top_logprobs", "stream", "echo", "n")


def check_task_lm(settings: TaskLMSettings, workers: WorkerSettings) -> None:
    if settings.url is None:
        if settings.extra:
            raise UserError("task_lm.extra adds fields to an endpoint's requests. Set task_lm.url, or unset it.")
        return
    check_url(settings.url)
    keys.check_no_secret_in_path(settings.url)
    if not settings.name:
        raise UserError("An endpoint needs task_lm.name, the model's name on the server.")
    if workers.name != "none":
        raise UserError("An endpoint needs no workers. Raise task_lm.concurrency instead.")
    _check_extra(settings.extra)


def check_proposer(settings: ProposerSettings) -> None:
    if settings.kind == "none":
        return
    with about_the_proposer():
        check_url(settings.url or "")
        keys.check_no_secret_in_path(settings.url or "")
        _check_extra(settings.extra)
    if not settings.name:
        raise UserError("proposer=endpoint needs proposer.name, the model's name on the server.")


@contextmanager
def about_the_proposer() -> Iterator[None]:
    """The proposer shares the task LM's client and checks, whose messages must then name the proposer's settings."""
    try:
        yield
    except (RunError, UserError) as error:
        message = re.sub(r"task_lm\.(?=url|name|extra)", "proposer.", str(error))
        message = message.replace(keys.KEY_VARIABLE, keys.PROPOSER_KEY_VARIABLE)
        error.args = (message.replace(keys.URL_VARIABLE, keys.PROPOSER_URL_VARIABLE),)
        raise


def follows_instructions(settings: Mapping[str, Any], look_up: bool) -> bool:
    """Return whether `task_lm` is an endpoint, has a chat template, or is named as an instruction-tuned model.

    With `look_up`, the model's files are read too, which may take a request to the hub.
    """
    name = str(settings["name"])
    if settings["url"] is not None:
        return True
    if settings["chat"] != "auto":
        return settings["chat"] is True
    if _TUNED.search(Path(name).name):
        return True
    for file in ("chat_template.jinja", "tokenizer_config.json") if look_up else ():
        with suppress(OSError, ValueError):
            from huggingface_hub import hf_hub_download

            local = Path(name).expanduser()
            path = local / file if local.is_dir() else Path(hf_hub_download(name, file, revision=settings["revision"]))
            content = path.read_text(encoding="utf-8")
            return file.endswith(".jinja") or bool(json.loads(content).get("chat_template"))
    return False


def takes_messages(settings: Mapping[str, Any]) -> bool:
    """Of the models that follow instructions, the T5 family and a server's completions route take no messages."""
    is_t5 = settings["url"] is None and re.search(r"flan|^m?t0|t5-", Path(settings["name"]).name, re.IGNORECASE)
    return settings["chat"] is not False and not is_t5


def _check_extra(extra: Mapping[str, object]) -> None:
    keys.check_no_secret("task_lm.extra", json.dumps(extra))
    if own := [name for name in OWN_FIELDS if name in extra]:
        raise UserError(f"task_lm.extra cannot set {own[0]}, because promptopt decides that field. Remove it.")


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


def absolute_name(settings: TaskLMSettings) -> str:
    """Return the model's name, as an absolute path if it names a local folder."""
    path = Path(settings.name).expanduser()
    return str(path.absolute()) if settings.url is None and path.exists() else settings.name
