"""What bounds the work that clients can cause: limits on connections and requests, and the queue of batches."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from promptopt.data.examples import Example
from promptopt.data.table import cell_text
from promptopt.predictor import Answer
from promptopt.runs.loading import Asking

MAX_CONNECTIONS = 256
MAX_REQUESTS = 64
MAX_INPUTS = 128
BODY_BYTES = 2_000_000
TEXT_CHARACTERS = 100_000
ERROR_CHARACTERS = 500
# A client has this long to send a whole request, or to read a reply.
CLIENT_SECONDS = 15.0
# Many clients read no reply until they have sent all, so a body up to this size is read before it is refused.
DRAINED_BYTES = 64_000_000
# A batch cannot be stopped, so this is also the most that is computed for clients that have left.
BATCH_ROWS = 32
# A batch waits this long for the next request, as long as they keep coming.
GATHERING_SECONDS = 0.004


class Refusal(Exception):
    """An error reply, in the form of Text Embeddings Inference."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        kind = {424: "Backend", 429: "Overloaded"}.get(status, "Validation")
        self.response = JSONResponse({"error": cell_text(message[:ERROR_CHARACTERS]), "error_type": kind}, status)
        if status == 429:
            self.response.headers["Retry-After"] = "1"


class TimedConnection(H11Protocol):
    """A connection that is dropped when its client stalls. uvicorn itself times only the pause after a reply."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(CLIENT_SECONDS, self._expire)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def shutdown(self) -> None:
        if self.flow.write_paused or (self.cycle and self.cycle.more_body):
            self.transport.abort()
        else:
            super().shutdown()

    def _restart_timer(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(CLIENT_SECONDS, self._expire)

    def _expire(self) -> None:
        if self.cycle and not (self.cycle.more_body or self.cycle.response_complete or self.flow.write_paused):
            self._restart_timer()  # The client is waiting for the model.
        else:
            self.transport.abort()


class RequestLimits:
    """Middleware that bounds a body and the requests in hand, and cancels a request whose client has left."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._in_hand = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        try:
            # The body is read first, so that a client which never ends its own holds no place.
            body = await _read_body(Request(scope, receive))
            if self._in_hand >= MAX_REQUESTS:
                raise Refusal(429, f"The server has {MAX_REQUESTS} requests in hand. Try again shortly.")
        except Refusal as refusal:
            return await refusal.response(scope, receive, send)
        except ClientDisconnect:
            return

        async def whole_body() -> Message:
            return {"type": "http.request", "body": body}

        work = asyncio.ensure_future(self._app(scope, whole_body, send))
        # After the body, the only message is that the client has left or has been answered.
        departure = asyncio.ensure_future(receive())
        self._in_hand += 1
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            self._in_hand -= 1
            work.cancel()
            departure.cancel()


async def _read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"The body is over the limit of {BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > DRAINED_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        if len(body) <= BODY_BYTES:
            body += chunk
    if len(body) > BODY_BYTES:
        raise too_large
    return bytes(body)


@dataclass(frozen=True, eq=False)
class QueuedRows:
    """Rows of one request that wait for a batch."""

    rows: Sequence[Example]
    asking: Asking
    answers: asyncio.Future[list[Answer]]


class Batcher:
    """The queue in which requests with the same options share a batch, the oldest first."""

    def __init__(self, answer: Callable[[Sequence[Example], Asking], list[Answer]]) -> None:
        self._answer = answer
        self._queue: list[QueuedRows] = []
        self._worker: asyncio.Task[None] | None = None

    async def answer(self, rows: Sequence[Example], asking: Asking) -> list[Answer]:
        answers: list[Answer] = []
        for start in range(0, len(rows), BATCH_ROWS):
            queued = QueuedRows(rows[start : start + BATCH_ROWS], asking, asyncio.Future())
            self._queue.append(queued)
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._work())
            try:
                answers += await queued.answers
            finally:
                self._queue.remove(queued)
        return answers

    async def _work(self) -> None:
        while self._queue:
            seen = 0
            while seen < len(self._queue):
                seen = len(self._queue)
                await asyncio.sleep(GATHERING_SECONDS)
            batch: list[QueuedRows] = []
            room = BATCH_ROWS
            for each in self._queue:
                if len(each.rows) <= room and (not batch or each.asking == batch[0].asking):
                    batch.append(each)
                    room -= len(each.rows)
            await self._settle(batch)

    async def _settle(self, batch: list[QueuedRows]) -> None:
        if not (batch := [each for each in batch if not each.answers.done()]):
            return
        try:
            found = await asyncio.to_thread(self._answer, [row for each in batch for row in each.rows], batch[0].asking)
        except Exception as error:
            if len(batch) == 1 and not batch[0].answers.done():
                batch[0].answers.set_exception(error)
            # One request's failure must not be the others'.
            for each in batch:
                await self._settle([each])
            return
        for each in batch:
            if not each.answers.done():
                each.answers.set_result(found[: len(each.rows)])
            found = found[len(each.rows) :]
