"""Steps the engine on a thread of its own, and hands each output to the client that awaits it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from modelkiln.errors import CheckError
from modelkiln.runtime.engine.scheduler import Engine
from modelkiln.runtime.pooling.scheduler import PoolingEngine
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.pooling import ServedEncoder
from modelkiln.runtime.serve.protocol import ServedModel


async def _outputs(mailbox: "asyncio.Queue[Any]", unfinished: int) -> AsyncIterator[Any]:
    while unfinished:
        output = await mailbox.get()
        if isinstance(output, ApiError):
            raise output
        if output.error:
            raise ApiError(500 if isinstance(output.error, CheckError) else 400, str(output.error))
        yield output
        if output.finish_reason:
            unfinished -= 1


class Worker:
    """Answers requests with one loaded model. They and their outputs are of its engine's kind."""

    def __init__(self, served: ServedModel | ServedEncoder, engine: Engine | PoolingEngine) -> None:
        self.served, self.engine = served, engine
        self._mailboxes: dict[object, asyncio.Queue[Any]] = {}
        self._work = asyncio.Event()
        self._stopped: ApiError | None = None

    @contextmanager
    def submit(self, requests: Sequence[Any]) -> Iterator[AsyncIterator[Any]]:
        """Give requests to the engine, and stream their outputs. Leaving the block aborts them."""
        if self._stopped:
            raise self._stopped
        mailbox = asyncio.Queue[Any]()
        for request in requests:
            self._mailboxes[request] = mailbox
            self.engine.add(request)
        self._work.set()
        try:
            yield _outputs(mailbox, len(requests))
        finally:
            for request in requests:
                request.aborted = True
                del self._mailboxes[request]

    def fail(self, error: ApiError) -> None:
        """End every request with an error, and each that is submitted from now on."""
        if not self._stopped:
            self._stopped = error
            for mailbox in self._mailboxes.values():
                mailbox.put_nowait(error)

    async def run(self) -> None:
        """Step the engine until this is cancelled. If a step fails, every client is told."""
        with ThreadPoolExecutor(1) as thread:
            try:
                while await self._work.wait():
                    self._work.clear()
                    while self.engine.requests:
                        step: Callable[[], Sequence[Any]] = self.engine.step
                        for output in await asyncio.wrap_future(thread.submit(step)):
                            if mailbox := self._mailboxes.get(output.request):
                                mailbox.put_nowait(output)
            except Exception as error:
                self.fail(ApiError(500, f"The model failed. {error}"))
                raise
