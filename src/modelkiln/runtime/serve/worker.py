"""Steps the engine on a thread of its own, and hands each piece to the client that waits for it."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from modelkiln.errors import CheckError
from modelkiln.runtime.engine.scheduler import Engine, Piece, Request
from modelkiln.runtime.serve.errors import ApiError


async def _pieces(mailbox: "asyncio.Queue[Piece | ApiError]") -> AsyncIterator[Piece]:
    while True:
        piece = await mailbox.get()
        if isinstance(piece, ApiError):
            raise piece
        if piece.error:
            raise ApiError(500 if isinstance(piece.error, CheckError) else 400, str(piece.error))
        yield piece
        if piece.ending:
            return


class Worker:
    def __init__(self, engine: Engine, queue: int) -> None:
        """`queue` is how many requests may wait, beyond those of a full batch."""
        self.engine = engine
        self.places, self.taken = engine.model.sequences + queue, 0
        self._mailboxes: dict[Request, asyncio.Queue[Piece | ApiError]] = {}
        self._work = asyncio.Event()
        self._stopped: ApiError | None = None

    def require_place(self) -> None:
        if self._stopped:
            raise self._stopped
        if self.taken >= self.places:
            message = (
                f"The server has {self.places} requests already. Try again soon, or start it "
                "with a longer --queue."
            )
            raise ApiError(429, message, "queue_full")

    @contextmanager
    def place(self) -> Iterator[None]:
        """A request holds one from before it is parsed, so that no work goes uncounted."""
        self.require_place()
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1

    @contextmanager
    def answering(self, request: Request) -> Iterator[AsyncIterator[Piece]]:
        """Leaving this, for whatever reason, frees the request's sequence."""
        if self._stopped:
            raise self._stopped
        self.engine.add(request)
        self._mailboxes[request] = asyncio.Queue()
        self._work.set()
        try:
            yield _pieces(self._mailboxes[request])
        finally:
            request.dropped = True
            del self._mailboxes[request]

    async def run(self) -> None:
        """Until it is cancelled or the engine fails, of which every client is then told."""
        cause = "It was asked to."
        with ThreadPoolExecutor(1) as thread:
            try:
                while await self._work.wait():
                    self._work.clear()
                    while self.engine.requests:
                        for piece in await asyncio.wrap_future(thread.submit(self.engine.step)):
                            if mailbox := self._mailboxes.get(piece.request):
                                mailbox.put_nowait(piece)
            except Exception as error:
                cause = str(error)
                raise
            finally:
                self._stopped = ApiError(503, f"The server is stopping. {cause}", "stopping")
                for mailbox in self._mailboxes.values():
                    mailbox.put_nowait(self._stopped)
