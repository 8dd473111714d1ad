"""Getting replies from the server: a few requests at a time, with retries, and with the key kept out of messages."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from promptopt.errors import ServerDown, UserError
from promptopt.extras import require
from promptopt.models.endpoint.replies import Reply, parse_reply
from promptopt.settings import TaskLMSettings

log = logging.getLogger(__name__)

KEY_VARIABLE = "PROMPTOPT_API_KEY"
FIRST_WAIT, LONGEST_BACKOFF = 0.5, 30.0
# A server that asks for a longer wait counts as down.
LONGEST_RETRY_AFTER = 600.0
Body = dict[str, Any]


class Refused(UserError):
    """The server understood the request and will never accept it."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, settings: TaskLMSettings) -> None:
        require("openai", "task_lm=endpoint", "endpoint")
        import openai

        self.settings = settings
        self._openai = openai
        host = urlsplit(settings.url or "").hostname
        local = host in ("localhost", "127.0.0.1", "::1")
        # A key that was set for OpenAI goes to no other remote host.
        names = [KEY_VARIABLE, *["OPENAI_API_KEY"] * (local or host == "api.openai.com")]
        self._key = next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"The key in {' or '.join(names)} holds characters that no key has. Set it again.")
        self._client = openai.OpenAI(
            base_url=settings.url,
            api_key=self._key or "none",
            timeout=settings.timeout,
            # The library's own retries miss cut-off JSON, ignore a long Retry-After and cannot be called off.
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=not local, follow_redirects=False),
        )
        self._quiet_until = 0.0
        self._warned = False

    def close(self) -> None:
        self._client.close()

    def ask_all(self, bodies: Sequence[Body], keep: Callable[[int, Reply], None]) -> None:
        """`keep` gets each reply as it comes, one call at a time. A failure waits for the requests under way."""
        waiting, lock, stop = iter(enumerate(bodies)), threading.Lock(), threading.Event()
        errors: list[Exception] = []

        def work() -> None:
            try:
                while not stop.is_set():
                    with lock:
                        index, body = next(waiting, (0, None))
                    if body is None:
                        return
                    reply = self.ask(body, self.settings.retries, stop)
                    with lock:
                        keep(index, reply)
            except Exception as error:
                errors.append(error)
                stop.set()

        # Daemons, so that Ctrl-C need not wait for a stalled request.
        threads = [threading.Thread(target=work, daemon=True) for _ in bodies[: self.settings.concurrency]]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:
            stop.set()
        if errors:
            raise errors[0]

    def ask(self, body: Body, retries: int, stop: threading.Event | None = None) -> Reply:
        stop, wait, problem = stop or threading.Event(), 0.0, "it asked for a pause"
        for attempt in range(retries + 1):
            if stop.wait(max(wait, self._quiet_until - time.monotonic())):
                break
            try:
                route = "/chat/completions" if "messages" in body else "/completions"
                return parse_reply(self._client.post(route, body=body, cast_to=bytes), body)
            except self._openai.APIStatusError as error:
                problem = self._explain(error, body)
                asked = retry_after(error.response.headers)
                if asked > LONGEST_RETRY_AFTER:
                    problem += f", with a request to wait {asked:.0f} s"
                    break
                # A rate limit holds for every thread.
                self._quiet_until = max(self._quiet_until, time.monotonic() + asked)
            except self._openai.APITimeoutError:
                problem = f"no reply within task_lm.timeout={self.settings.timeout:g} s"
            except self._openai.APIConnectionError:
                problem = "no connection, or a reply that was cut off"
            except ValueError as error:
                problem = self._without_key(f"a reply that cannot be read: {error}")
            wait = min(FIRST_WAIT * 2**attempt, LONGEST_BACKOFF) * random.uniform(0.75, 1.25)
            if not self._warned and attempt < retries:
                self._warned = True
                log.warning("A request failed (%s). Such requests are tried again.", problem)
        raise ServerDown(f"The server at {self.settings.url} keeps failing ({problem}).")

    def _explain(self, error: Any, body: Body) -> str:
        """Describe a failure that may pass, and raise one that will not."""
        status, said = error.status_code, error.body
        if isinstance(said, dict):
            said = said.get("message") or said.get("detail") or said
        problem = f"HTTP {status}: " + self._without_key(" ".join(str(said or error.message).split()))[:300]
        if status in (401, 403):
            held = "refused the key" if self._key else "needs a key"
            fix = f"Put a valid one in the environment variable {KEY_VARIABLE}."
            raise UserError(f"The server at {self.settings.url} {held} ({problem}). {fix}") from None
        if status == 501 or (status < 500 and status not in (408, 409, 425, 429)):
            fix = "Check task_lm.name, task_lm.url (it usually ends in /v1) and task_lm.max_length."
            fix = "Check the account's credit." if status == 402 else fix
            asked = body["messages"][0]["content"] if "messages" in body else body["prompt"]
            whose = f"The server at {self.settings.url} refused to run {self.settings.name!r} on {asked[:40]!r}"
            raise Refused(f"{whose} ({problem}). {fix}", status) from None
        return problem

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
