"""The server's limits, and its errors, which have the form of Text Embeddings Inference's."""

from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_REQUESTS, MOST_INPUTS = 64, 128
BODY_BYTES, TEXT_CHARACTERS = 2_000_000, 100_000
# Many clients read no reply until they have sent all, so a body up to this size is read before it is refused.
DRAINED_BYTES = 64_000_000
ERROR_TYPES = {413: "Validation", 422: "Validation", 424: "Backend", 429: "Overloaded"}


class Refusal(Exception):
    """A request that gets an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.response = JSONResponse({"error": message, "error_type": ERROR_TYPES[status]}, status)
        if status == 429:
            self.response.headers["Retry-After"] = "1"


class Limits:
    """Middleware that bounds the size of a body, and the number of requests in hand."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._in_hand = app, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        # The body is read first, so that a client which never ends its own holds no place.
        body, size = bytearray(), int(dict(scope["headers"]).get(b"content-length", 0))
        read, message = 0, dict[str, Any](more_body=True)
        while message.get("more_body") and max(size, read) <= DRAINED_BYTES:
            message = dict(await receive())
            read += len(message.get("body", b""))
            if read <= BODY_BYTES:
                body += message.get("body", b"")
        if max(size, read) > BODY_BYTES:
            refusal = Refusal(413, f"The body is over the limit of {BODY_BYTES:,} bytes.")
            return await refusal.response(scope, receive, send)
        if self._in_hand >= MOST_REQUESTS:
            refusal = Refusal(429, f"The server has {MOST_REQUESTS} requests in hand. Try again shortly.")
            return await refusal.response(scope, receive, send)

        async def whole() -> Message:
            return {"type": "http.request", "body": bytes(body)}

        self._in_hand += 1
        try:
            await self._app(scope, whole, send)
        finally:
            self._in_hand -= 1
