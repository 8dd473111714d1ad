"""Getting replies from the server: a few requests at a time, with retries, and with the key kept out of messages."""

import json
import logging
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urlsplit

from promptopt.deadline import STOP_AT, check_time
from promptopt.errors import ServerDown, UserError, require
from promptopt.models import keys
from promptopt.models.endpoint import replies
from promptopt.models.endpoint.replies import JsonRequest, Reply
from promptopt.models.keys import URL_PLACEHOLDER
from promptopt.settings import TaskLMSettings

log = logging.getLogger(__name__)

OPENAI_HOST = "api.openai.com"
# Each wait is three times the last, so six retries take two minutes and outlast a limit of requests a minute.
FIRST_WAIT = 0.5
LONGEST_BACKOFF = 60.0
# A server that asks for a longer wait counts as down.
LONGEST_RETRY_AFTER = 600.0
# A mistyped address should fail within seconds.
PROBE_RETRIES = 2
# A router may pass the next try to a provider that gives log-probabilities.
LOG_PROB_RETRIES = 2
PLAIN_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}
# The output tokens that a reasoning model gets for its thought, on top of those for the answer.
REASONING_TOKENS = 4096
# Each change to a request is named by the warning that tells the user of it.
RENAME_LIMIT = "The server wants max_completion_tokens in place of max_tokens, so requests now use that name."
ALLOW_REASONING = (
    f"The model reasons before it answers, so each request now allows {REASONING_TOKENS:,} more output tokens. "
    "To spend less, limit its reasoning with task_lm.extra, as docs/how-to/endpoints.md shows."
)
# The fields that a run can do without. Of two that a refusal names together, the earlier one goes.
OPTIONAL = ("seed", "temperature", "top_p")


class Refused(UserError):
    """The server understood a request and will never accept it."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        """`reason` is the server's whole reply. It may quote the key, so it is never shown."""
        super().__init__(message)
        self.status = status
        self.reason = reason


class Client:
    """A connection to one server, which learns from refusals what that server accepts."""

    def __init__(self, settings: TaskLMSettings, probing: bool = False, is_proposer: bool = False) -> None:
        """While `probing`, it gives up sooner and leaves the warnings to the run that follows."""
        require("openai", "task_lm=endpoint", "endpoint")
        import openai

        self.settings = settings
        # Messages name the server by this, since an older run may have stored a key in its URL.
        self.url = keys.shown_url(settings.url)
        self._probing = probing
        self._openai = openai
        url = settings.url or ""
        host = urlsplit(url).hostname
        local = host in ("localhost", "127.0.0.1", "::1")
        at_openai = f".{host}".endswith(f".{OPENAI_HOST}")
        # A key that was set for OpenAI goes to no other remote host.
        names = [keys.PROPOSER_KEY_VARIABLE if is_proposer else keys.KEY_VARIABLE]
        names += [keys.OPENAI_KEY_VARIABLE] if local or at_openai else []
        key = next(filter(None, map(keys.secret_in, names)), "")
        is_openais = at_openai and url.startswith("https://") and key == keys.secret_in(keys.OPENAI_KEY_VARIABLE)
        self._withholds_key = bool(key) and not (is_openais or keys.is_approved(url, key))
        self._key = "" if self._withholds_key else key
        self._url_secret = _url_secret(url, keys.PROPOSER_URL_VARIABLE if is_proposer else keys.URL_VARIABLE)
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"The key in {' or '.join(names)} holds characters that no key has. Set it again.")
        hooks = {"request": [] if at_openai else [self._keep_plain_headers]}
        hooks["request"] += [self._fill_path] if self._url_secret else []
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",
            timeout=settings.timeout,
            # The library's own retries miss cut-off JSON, ignore a long Retry-After and cannot be called off.
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=not local, follow_redirects=False, event_hooks=hooks),
        )
        self.changes: frozenset[str] = frozenset()
        self._lock = threading.Lock()
        self._quiet_until = 0.0
        self._warned = False

    def close(self) -> None:
        self._client.close()

    def send_all(self, requests: Sequence[JsonRequest], keep: Callable[[int, Reply], None]) -> None:
        """`keep` gets each reply as it comes, one call at a time. A failure waits for the requests under way."""
        waiting = iter(enumerate(requests))
        stop = threading.Event()
        errors: list[Exception] = []
        stop_at = STOP_AT.get()

        def work() -> None:
            try:
                while not stop.is_set() and time.monotonic() <= stop_at:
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
        if next(waiting, None):
            check_time()

    def send(self, request: JsonRequest, stop: threading.Event | None = None) -> Reply:
        """Return the reply, after any changes to the request that the server turns out to need."""
        stop = stop or threading.Event()
        changes = self.changes
        extra = self.settings.extra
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
            if reply.failure == replies.UNFINISHED_THOUGHT and first_useful([ALLOW_REASONING]):
                changes |= {ALLOW_REASONING}
            elif reply.failure == replies.NO_LOG_PROBS and len(earlier_tokens) < LOG_PROB_RETRIES:
                earlier_tokens.append(reply.tokens)
            else:
                self._learn(changes)
                return reply._replace(tokens=reply.tokens + sum(earlier_tokens))

    def tokenize(self, text: str) -> list[int]:
        """Return the ids of a text's tokens, or none. llama.cpp and vLLM have a route for that beside the API."""
        url = str(self.settings.url).rstrip("/").removesuffix("/v1") + "/tokenize"
        body = {"model": self.settings.name, "content": text, "prompt": text, "add_special_tokens": False}
        for attempt in range(self.settings.retries + 1):
            time.sleep(attempt and min(FIRST_WAIT * 3 ** (attempt - 1), LONGEST_BACKOFF))
            try:
                return list(map(int, json.loads(self._client.post(url, body=body, cast_to=bytes))["tokens"]))
            except self._openai.APIConnectionError:
                continue
            except (self._openai.APIStatusError, ValueError, LookupError, TypeError) as error:
                if getattr(error, "status_code", None) not in (429, 502, 503, 504):
                    return []
        raise ServerDown(f"The server at {self.url} is busy, or does not answer.")

    def _learn(self, changes: frozenset[str]) -> None:
        """Only changes that led to a reply are kept, since a refusal may name a field merely by quoting the request."""
        with self._lock:
            for change in [] if self._probing else sorted(changes - self.changes):
                log.warning("%s", change)
            self.changes |= changes

    def _post(self, request: JsonRequest, stop: threading.Event) -> Reply:
        """Send a request, and again after each failure that may pass."""
        route = "/chat/completions" if "messages" in request else "/completions"
        wait = 0.0
        problem = "it asked for a pause"
        for attempt in range(self.settings.retries + 1):
            if stop.wait(max(wait, self._quiet_until - time.monotonic())):
                break
            rate_limited = False
            try:
                return replies.parse_reply(self._client.post(route, body=request, cast_to=bytes), request)
            except self._openai.APIStatusError as error:
                # No filter refuses the probe's text, so there the server's own words are shown.
                is_filtered = error.status_code in (400, 403, 422, 451) and replies.FILTER.search(str(error.body))
                if is_filtered and not self._probing:
                    return Reply("", {}, 0, replies.FILTERED)
                if error.status_code == 400 and "output limit was reached" in str(error.body):  # OpenAI's wording
                    return Reply("", {}, 0, replies.UNFINISHED_THOUGHT)
                problem = self._explain(error, request)
                rate_limited = error.status_code == 429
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
        raise ServerDown(f"The server at {self.url} keeps failing ({problem}).")

    def _explain(self, error: Any, request: JsonRequest) -> str:
        """Describe a failure that may pass, and raise one that will not."""
        status = error.status_code
        message = error.body
        reason = str(error.body)
        if isinstance(message, dict):
            message = message.get("message") or message.get("detail") or message
        problem = f"HTTP {status}: " + self._without_key(" ".join(str(message or error.message).split()))[:300]
        action = f"refused to run {self.settings.name!r} on {replies.prompt_of(request)[:40]!r}"
        if status == 402 or "insufficient_quota" in reason:
            status = 402
            fix = "Check the account's credit."
        elif status == 403 and "logprobs" in reason:
            fix = "Set task_lm.logprobs=auto in a new run."
        elif status in (401, 403) and self._withholds_key:
            action = "needs a key"
            fix = _how_to_approve(self.url)
        elif status in (401, 403):
            action = "refused the key" if self._key else "needs a key"
            fix = f"Put a valid one in the environment variable {keys.KEY_VARIABLE}."
        elif status == 501 or (status < 500 and status not in (408, 409, 425, 429)):
            fix = "Check task_lm.name, task_lm.url (it usually ends in /v1), task_lm.max_length and task_lm.extra."
        else:
            return problem
        raise Refused(f"The server at {self.url} {action} ({problem}). {fix}", status, reason) from None

    def _keep_plain_headers(self, request: Any) -> None:
        """The openai package adds headers from OPENAI_* variables, and those are meant for OpenAI alone."""
        for name in set(request.headers) - PLAIN_HEADERS:
            del request.headers[name]
        request.headers["Authorization"] = f"Bearer {self._key or 'none'}"

    def _fill_path(self, request: Any) -> None:
        """The libraries log a request's URL, so that keeps the placeholder, and only the path that is sent does not."""
        path = request.url.path.replace(URL_PLACEHOLDER, self._url_secret)
        request.extensions["target"] = quote(path, safe="/:@%=+,").encode()

    def _without_key(self, text: str) -> str:
        """A server may quote the key, or the path that it was asked for."""
        stored = set(str(self.settings.url).split("/")) - set(self.url.split("/"))
        for secret in filter(None, [self._key, *self._url_secret.split("/"), *stored]):
            text = text.replace(secret, "[key]").replace(quote(secret, safe=""), "[key]")
        return text


def _url_secret(url: str, variable: str) -> str:
    """Return the text that fills the URL's placeholder, if it has one."""
    if URL_PLACEHOLDER not in url:
        return ""
    secret = keys.secret_in(variable)
    if URL_PLACEHOLDER in urlsplit(url).netloc or not secret or not secret.isprintable():
        raise UserError(
            f"{URL_PLACEHOLDER} in task_lm.url stands for a part of its path. Put that in {keys.URL_VARIABLE}."
        )
    if not keys.is_approved(url, secret):
        raise UserError(_how_to_approve(keys.shown_url(url)))
    return secret


def _how_to_approve(url: str) -> str:
    return (
        "Your key was not sent, since only a saved run names this address. If you trust it, name it once yourself: "
        f"add 'task_lm.url={url}' to the command, or pass url= to promptopt.load."
    )


def retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds to wait, from a number or a date."""
    value = headers.get("retry-after", "0")
    try:
        return max(0.0, float(value))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        except ValueError:
            return 0.0


def adapted(request: JsonRequest, changes: frozenset[str], extra: Mapping[str, Any]) -> JsonRequest:
    """The user's `extra` fields replace promptopt's, and a null removes any but the limit."""
    sent = {name: value for name, value in request.items() if _omit(name, request) not in changes}
    if ALLOW_REASONING in changes and "logprobs" not in request:
        sent["max_tokens"] += REASONING_TOKENS
    # Ollama ignores max_completion_tokens, so the limit goes as max_tokens too, until a server refuses that name.
    limit = extra.get("max_completion_tokens") or extra.get("max_tokens") or sent.get("max_tokens")
    limits = {"max_tokens": None, "max_completion_tokens": limit} if RENAME_LIMIT in changes else {"max_tokens": limit}
    return {name: value for name, value in (sent | dict(extra) | limits).items() if value is not None}


def remedies(request: JsonRequest, refusal: str) -> Iterator[str]:
    """Return the changes that might get a request past this refusal."""
    if "max_completion_tokens" in refusal and "messages" in request:
        yield RENAME_LIMIT
    if re.search(r"max_\w*tokens.{0,80}(below min|at least)", refusal):  # the model needs room to reason
        yield ALLOW_REASONING
    yield from (_omit(name, request) for name in OPTIONAL if re.search(rf"\b{name}\b", refusal, re.IGNORECASE))


def _omit(name: str, request: JsonRequest) -> str:
    # Claude refuses a temperature only beside top_p, and greedy requests should keep theirs.
    kind = "sampled" if "top_p" in request else "greedy"
    return f"The server refuses {name}, so {kind} requests now leave it out. Replies may differ from run to run."
