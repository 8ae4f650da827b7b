"""Reading over a network that may break off at any byte."""

import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, closing
from typing import NamedTuple

from modelkiln.errors import StoreAccessError, StoreError
from modelkiln.store.base import CHUNK, Snapshot, Store

_FRUITLESS_TRIES = 4
_SMALL_CHUNK = 2**13
"""The chunk size after a connection broke, since a chunk that is cut short is lost whole."""


class Reply(NamedTuple):
    tag: str
    chunks: Callable[[int], Iterable[bytes]]
    """The body, in chunks of a given size."""


class RemoteStore(Store):
    @abstractmethod
    def _open(self, key: str, offset: int, unless: str) -> AbstractContextManager[Reply | None]:
        """Send one GET. None if the object has the tag `unless` or ends before `offset`."""

    def _resumed(
        self, key: str, offset: int, unless: str
    ) -> Generator[tuple[str, bytes], None, None]:
        """Each chunk with its reply's tag, resuming for as long as each try brings some bytes."""
        size, fruitless = CHUNK, 0
        while True:
            start, reply = offset, None
            try:
                with self._open(key, offset, unless) as reply:
                    if reply is not None:
                        yield reply.tag, b""
                        for chunk in reply.chunks(size):
                            offset += len(chunk)
                            yield reply.tag, chunk
                return
            except StoreError as error:
                fruitless = 0 if offset > start else fruitless + 1
                # A request that got no reply has been retried by the client already.
                lasts = reply is None or isinstance(error, StoreAccessError)
                if lasts or fruitless >= _FRUITLESS_TRIES:
                    raise
            size, unless = _SMALL_CHUNK, ""
            time.sleep(0.2 * fruitless)

    def stream(self, key: str, offset: int = 0) -> Generator[bytes, None, None]:
        with closing(self._resumed(key, offset, "")) as chunks:
            yield from (chunk for _, chunk in chunks if chunk)

    def read_if_changed(self, key: str, tag: str) -> Snapshot | None:
        for _ in range(_FRUITLESS_TRIES):
            chunks = list(self._resumed(key, 0, tag))
            if not chunks:
                return None
            if len({found for found, _ in chunks}) == 1:
                return Snapshot(b"".join(chunk for _, chunk in chunks), chunks[0][0])
        raise StoreError(f"{self.address}/{key} changed each time that it was read. Try again.")

    def read(self, key: str) -> Snapshot:
        if (found := self.read_if_changed(key, "")) is None:
            raise StoreError(f"{self.address} answered with no {key}. Check the server.")
        return found
