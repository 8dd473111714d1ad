"""Answering concurrent requests together, in one thread."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from promptopt.data.examples import Example
from promptopt.predictor import Answer
from promptopt.workflows.asking import Asking

BATCH_ROWS = 256
# A batch waits this long for the next request, as long as they keep coming.
GATHERING_SECONDS = 0.004


class Waiting(NamedTuple):
    """One request."""

    rows: Sequence[Example]
    asking: Asking
    answers: asyncio.Future[list[Answer]]


class Batcher:
    """Requests with the same options share a batch, the oldest first."""

    def __init__(self, answer: Callable[[Sequence[Example], Asking], list[Answer]]) -> None:
        self._answer, self._queue = answer, deque[Waiting]()
        self._worker: asyncio.Task[None] | None = None

    async def answer(self, rows: Sequence[Example], asking: Asking) -> list[Answer]:
        self._queue.append(waiting := Waiting(rows, asking, asyncio.get_running_loop().create_future()))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await asyncio.shield(waiting.answers)

    async def _work(self) -> None:
        while self._queue:
            seen = 0
            while seen < len(self._queue):
                seen = len(self._queue)
                await asyncio.sleep(GATHERING_SECONDS)
            await self._settle(self._next_batch())

    def _next_batch(self) -> list[Waiting]:
        batch, rest, size = list[Waiting](), deque[Waiting](), 0
        for each in self._queue:
            fits = not batch or (each.asking == batch[0].asking and size + len(each.rows) <= BATCH_ROWS)
            (batch if fits else rest).append(each)
            size += len(each.rows) if fits else 0
        self._queue = rest
        return batch

    async def _settle(self, batch: list[Waiting]) -> None:
        try:
            found = await asyncio.to_thread(self._answer, [row for each in batch for row in each.rows], batch[0].asking)
        except Exception as error:
            if len(batch) == 1:
                batch[0].answers.set_exception(error)
                return
            # One request's failure must not be the others'.
            for each in batch:
                await self._settle([each])
            return
        for each in batch:
            each.answers.set_result(found[: len(each.rows)])
            found = found[len(each.rows) :]
