"""Finding out, once, which route a server answers on and whether it gives log-probabilities."""

import logging
from contextlib import closing

from promptopt.errors import ServerDown, UserError
from promptopt.models.endpoint.client import Client, Refused
from promptopt.models.endpoint.lm import build_request
from promptopt.models.endpoint.replies import UNFINISHED_THOUGHT
from promptopt.models.keys import shown_url
from promptopt.settings import TaskLMSettings

log = logging.getLogger(__name__)

# The longest list that the server accepts is used. OpenAI's limits are 20 for chat and 5 for completions.
LIST_LENGTHS = (1000, 20, 5)


def probe(settings: TaskLMSettings, classifying: bool) -> TaskLMSettings:
    """The settings, with `chat` and `logprobs` decided. Log-probabilities are preferred, and then chat."""
    routes = [True, False] if settings.chat == "auto" else [settings.chat]
    lengths = [0] if not classifying else [*LIST_LENGTHS, 0] if settings.logprobs == "auto" else [settings.logprobs]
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
                if reply.failure == UNFINISHED_THOUGHT:
                    refusals[chat] = UserError(
                        f"The server at {shown_url(settings.url)} gave no answer. {reply.failure}"
                    )
                    continue
                if len(reply.top) > 1 or lengths == [0]:
                    return _announce(settings, chat, length, classifying)
                answering.append(chat)
                break
    if not answering:
        raise refusals[routes[0]]
    if settings.logprobs != "auto":
        raise UserError(
            f"The server at {shown_url(settings.url)} gives no log-probabilities. Set task_lm.logprobs=auto."
        )
    return _announce(settings, answering[0], 0, classifying)


def _announce(settings: TaskLMSettings, chat: bool, length: int, classifying: bool) -> TaskLMSettings:
    mode = f"the top {length} log-probabilities" if length else "the generated text, with no log-probabilities"
    route = "chat" if chat else "completions"
    log.info(
        "Using the %s route of %s%s.",
        route,
        shown_url(settings.url),
        f", and classifying from {mode}" if classifying else "",
    )
    return settings.model_copy(update={"chat": chat, "logprobs": length})
