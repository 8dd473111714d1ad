"""Getting replies from the server: a few requests at a time, with retries, and with the key kept out of messages."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from promptopt.errors import ServerDown, UserError
from promptopt.extras import require
from promptopt.models.checks import KEY_VARIABLE, OPENAI_KEY_VARIABLE
from promptopt.models.endpoint.dialect import ALLOW_REASONING, adapted, remedies
from promptopt.models.endpoint.replies import (
    FILTER,
    FILTERED,
    NO_LOG_PROBS,
    UNFINISHED_THOUGHT,
    JsonRequest,
    Reply,
    parse_reply,
    prompt_of,
)
from promptopt.settings import TaskLMSettings

log = logging.getLogger(__name__)

OPENAI_HOST = "api.openai.com"
# Each wait is three times the last, so six retries take two minutes and outlast a limit of requests a minute.
FIRST_WAIT, LONGEST_BACKOFF = 0.5, 60.0
# A server that asks for a longer wait counts as down.
LONGEST_RETRY_AFTER = 600.0
# A mistyped address should fail within seconds.
PROBE_RETRIES = 2
# A router may pass the next try to a provider that gives log-probabilities.
LOG_PROB_RETRIES = 2
PLAIN_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}


class Refused(UserError):
    """The server understood a request and will never accept it."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        """`reason` is the server's whole reply. It may quote the key, so it is never shown."""
        super().__init__(message)
        self.status, self.reason = status, reason


class Client:
    """A connection to one server, which learns from refusals what that server accepts."""

    def __init__(self, settings: TaskLMSettings, probing: bool = False, key_variable: str = KEY_VARIABLE) -> None:
        """While `probing`, it gives up sooner and leaves the warnings to the run that follows."""
        require("openai", "task_lm=endpoint", "endpoint")
        import openai

        self.settings, self._probing, self._openai = settings, probing, openai
        host = urlsplit(settings.url or "").hostname
        local, at_openai = host in ("localhost", "127.0.0.1", "::1"), f".{host}".endswith(f".{OPENAI_HOST}")
        # A key that was set for OpenAI goes to no other remote host.
        names = [key_variable, OPENAI_KEY_VARIABLE] if local or at_openai else [key_variable]
        self._key = next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"The key in {' or '.join(names)} holds characters that no key has. Set it again.")
        hooks = {"request": [] if at_openai else [self._keep_plain_headers]}
        self._client = openai.OpenAI(
            base_url=settings.url,
            api_key=self._key or "none",
            timeout=settings.timeout,
            # The library's own retries miss cut-off JSON, ignore a long Retry-After and cannot be called off.
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=not local, follow_redirects=False, event_hooks=hooks),
        )
        self._changes: frozenset[str] = frozenset()
        self._lock = threading.Lock()
        self._quiet_until = 0.0
        self._warned = False

    def close(self) -> None:
        self._client.close()

    def send_all(self, requests: Sequence[JsonRequest], keep: Callable[[int, Reply], None]) -> None:
        """`keep` gets each reply as it comes, one call at a time. A failure waits for the requests under way."""
        waiting, stop = iter(enumerate(requests)), threading.Event()
        errors: list[Exception] = []

        def work() -> None:
            try:
                while not stop.is_set():
                    with self._lock:
                        index, request = next(waiting, (0, None))
                    if request is None:
                        return
                    reply = self.send(request, stop)
                    with self._lock:
                        keep(index, reply)
            except Exception as error:
                errors.append(error)
                stop.set()

        # Daemons, so that Ctrl-C need not wait for a stalled request.
        threads = [threading.Thread(target=work, daemon=True) for _ in requests[: self.settings.concurrency]]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:
            stop.set()
        if errors:
            raise errors[0]

    def send(self, request: JsonRequest, stop: threading.Event | None = None) -> Reply:
        """The reply, after any changes to the request that the server turns out to need."""
        stop, changes, extra = stop or threading.Event(), self._changes, self.settings.extra
        earlier_tokens: list[int] = []

        def first_useful(candidates: Iterable[str]) -> str | None:
            return next((each for each in candidates if adapted(request, changes | {each}, extra) != sent), None)

        while True:
            sent = adapted(request, changes, extra)
            try:
                reply = self._post(sent, stop)
            except Refused as refusal:
                if change := first_useful(remedies(request, refusal.reason)):
                    changes |= {change}
                    continue
                raise
            if reply.failure == UNFINISHED_THOUGHT and first_useful([ALLOW_REASONING]):
                changes |= {ALLOW_REASONING}
            elif reply.failure == NO_LOG_PROBS and len(earlier_tokens) < LOG_PROB_RETRIES:
                earlier_tokens.append(reply.tokens)
            else:
                self._learn(changes)
                return reply._replace(tokens=reply.tokens + sum(earlier_tokens))

    def _learn(self, changes: frozenset[str]) -> None:
        """Only changes that led to a reply are kept, since a refusal may name a field merely by quoting the request."""
        with self._lock:
            for change in [] if self._probing else sorted(changes - self._changes):
                log.warning("%s", change)
            self._changes |= changes

    def _post(self, request: JsonRequest, stop: threading.Event) -> Reply:
        """Send a request, and again after each failure that may pass."""
        route = "/chat/completions" if "messages" in request else "/completions"
        wait, problem = 0.0, "it asked for a pause"
        for attempt in range(self.settings.retries + 1):
            if stop.wait(max(wait, self._quiet_until - time.monotonic())):
                break
            rate_limited = False
            try:
                return parse_reply(self._client.post(route, body=request, cast_to=bytes), request)
            except self._openai.APIStatusError as error:
                # No filter refuses the probe's text, so there the server's own words are shown.
                if error.status_code in (400, 403, 422, 451) and FILTER.search(str(error.body)) and not self._probing:
                    return Reply("", {}, 0, FILTERED)
                if error.status_code == 400 and "output limit was reached" in str(error.body):  # OpenAI's wording
                    return Reply("", {}, 0, UNFINISHED_THOUGHT)
                problem, rate_limited = self._explain(error, request), error.status_code == 429
                pause = retry_after(error.response.headers)
                if pause > LONGEST_RETRY_AFTER:
                    problem += f", with a request to wait {pause:.0f} s"
                    break
                # A rate limit holds for every thread.
                self._quiet_until = max(self._quiet_until, time.monotonic() + pause)
            except self._openai.APITimeoutError:
                problem = f"no reply within task_lm.timeout={self.settings.timeout:g} s"
            except self._openai.APIConnectionError:
                problem = "no connection, or a reply that was cut off"
            except ValueError as error:
                problem = self._without_key(f"a reply that cannot be read: {error}")
            if self._probing and attempt >= PROBE_RETRIES and not rate_limited:
                break
            wait = min(max(FIRST_WAIT, 3 * wait), LONGEST_BACKOFF) * random.uniform(0.9, 1.1)
            if not self._warned and attempt < self.settings.retries:
                self._warned = True
                log.warning("A request failed (%s). Such requests are tried again.", problem)
        raise ServerDown(f"The server at {self.settings.url} keeps failing ({problem}).")

    def _explain(self, error: Any, request: JsonRequest) -> str:
        """Describe a failure that may pass, and raise one that will not."""
        status, message, reason = error.status_code, error.body, str(error.body)
        if isinstance(message, dict):
            message = message.get("message") or message.get("detail") or message
        problem = f"HTTP {status}: " + self._without_key(" ".join(str(message or error.message).split()))[:300]
        action = f"refused to run {self.settings.name!r} on {prompt_of(request)[:40]!r}"
        if status == 402 or "insufficient_quota" in reason:
            status, fix = 402, "Check the account's credit."
        elif status == 403 and "logprobs" in reason:
            fix = "Set task_lm.logprobs=auto in a new run."
        elif status in (401, 403):
            action = "refused the key" if self._key else "needs a key"
            fix = f"Put a valid one in the environment variable {KEY_VARIABLE}."
        elif status == 501 or (status < 500 and status not in (408, 409, 425, 429)):
            fix = "Check task_lm.name, task_lm.url (it usually ends in /v1), task_lm.max_length and task_lm.extra."
        else:
            return problem
        raise Refused(f"The server at {self.settings.url} {action} ({problem}). {fix}", status, reason) from None

    def _keep_plain_headers(self, request: Any) -> None:
        """The openai package adds headers from OPENAI_* variables, and those are meant for OpenAI alone."""
        for name in set(request.headers) - PLAIN_HEADERS:
            del request.headers[name]
        request.headers["Authorization"] = f"Bearer {self._key or 'none'}"

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds to wait, from a number or a date."""
    value = headers.get("retry-after", "0")
    try:
        return max(0.0, float(value))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        except ValueError:
            return 0.0
