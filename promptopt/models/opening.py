"""From settings to a task LM. No weights load here, so mistakes surface early."""

import logging
from contextlib import closing

from promptopt.errors import ServerDown, UserError
from promptopt.models.endpoint import EndpointLM, build_request, replies
from promptopt.models.endpoint.client import Client, Refused
from promptopt.models.keys import shown_url
from promptopt.models.local import LocalLM
from promptopt.models.model import TaskLM
from promptopt.models.store import Store
from promptopt.models.text_model import EntailmentLM
from promptopt.models.workers import check_workers
from promptopt.onednn import has_int8
from promptopt.pretrained import find, pick_device
from promptopt.settings import TaskLMSettings, WorkerSettings

log = logging.getLogger(__name__)

# The longest list that the server accepts is used. OpenAI's limits are 20 for chat and 5 for completions.
LIST_LENGTHS = (1000, 20, 5)


def open_lm(
    settings: TaskLMSettings,
    device: str,
    store: Store,
    *,
    workers: WorkerSettings | None = None,
    key: str | None = "task_lm.name",
    skips_thought: bool = True,
) -> TaskLM:
    """An endpoint's settings must have been through `probed`. `key` is the setting that a message names."""
    picked = pick_device(device)
    workers = workers or WorkerSettings()
    check_workers(workers)
    if settings.url is not None:
        return EndpointLM(settings, store)
    if settings.precision == "int8" and not (picked.type == "cpu" and has_int8()):
        raise UserError("task_lm.precision=int8 is for CPUs, with a build of torch that has oneDNN. Set it to auto.")
    source = find(settings.name, settings.revision, key)
    if not any(name.endswith("ForSequenceClassification") for name in source.config.architectures or ()):
        return LocalLM(settings, source, picked, store, workers, skips_thought)
    if workers.name != "none":
        raise UserError("An entailment model runs in one process. Set workers=none.")
    return EntailmentLM(settings, source, picked, store)


def probed(settings: TaskLMSettings, scores_words: bool) -> TaskLMSettings:
    """Decide an endpoint's `chat` and `logprobs`, for a run to keep. Log-probabilities are preferred, then chat."""
    if settings.url is None:
        return settings
    routes = [True, False] if settings.chat == "auto" else [settings.chat]
    lengths = [0] if not scores_words else [*LIST_LENGTHS, 0] if settings.logprobs == "auto" else [settings.logprobs]
    answering: list[bool] = []
    refusals: dict[bool, UserError] = {}
    with closing(Client(settings, probing=True)) as client:
        for chat in routes:
            for length in lengths:
                try:
                    reply = client.send(build_request(settings.name, "The capital of France is", chat, 1, length))
                except Refused as refusal:
                    if refusal.status in (401, 402) and not answering:
                        raise
                    refusals[chat] = refusal
                    if refusal.status in (404, 405):
                        break
                    continue
                except ServerDown as error:
                    refusals[chat] = UserError(f"{error} Check that it is running, and task_lm.url and task_lm.name.")
                    break
                if reply.failure == replies.UNFINISHED_THOUGHT:
                    refusals[chat] = UserError(f"The server at {client.url} gave no answer. {reply.failure}")
                    continue
                if len(reply.top) > 1 or lengths == [0]:
                    return _announce(settings, chat, length, scores_words)
                answering.append(chat)
                break
    if not answering and routes == [True] and getattr(refusals[True], "status", 0) in (404, 405):
        raise UserError(f"{refusals[True]} If the server has no chat route, set task_lm.chat=false.")
    if not answering:
        raise refusals[routes[0]]
    if settings.logprobs != "auto":
        raise UserError(f"The server at {client.url} gives no log-probabilities. Set task_lm.logprobs=auto.")
    return _announce(settings, answering[0], 0, scores_words)


def _announce(settings: TaskLMSettings, chat: bool, length: int, scores_words: bool) -> TaskLMSettings:
    mode = f"the top {length} log-probabilities" if length else "the generated text, with no log-probabilities"
    route = "chat" if chat else "completions"
    reading = f", and classifying from {mode}" if scores_words else ""
    log.info("Using the %s route of %s%s.", route, shown_url(settings.url), reading)
    return settings.model_copy(update={"chat": chat, "logprobs": length})
