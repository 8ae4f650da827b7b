"""Reads requests' bodies, within limits of size, time and memory."""

import asyncio
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from modelkiln._util.text import size
from modelkiln.runtime.serve.errors import ApiError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MOST_ARRIVING = 256 * 10**6
"""A full queue of bodies with images would otherwise take over a gigabyte."""


class BodyReader:
    def __init__(self, limit: int, at_once: int, timeout: float) -> None:
        """Allow `limit` bytes a body, and `at_once` times that for all that are arriving."""
        self.limit, self._at_once, self._timeout = limit, at_once, timeout
        self._arriving = 0

    async def read(self, request: web.Request) -> bytes:
        self._require_size(request.content_length or 0)
        try:
            body = await asyncio.wait_for(self._receive(request), self._timeout)
        except asyncio.TimeoutError:
            message = f"The body did not arrive within {self._timeout:g} s. Send it again."
            raise ApiError(408, message, "request_timeout") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "The body is not as its headers say. Send it again.") from None
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        return body if encoding == "identity" else self._decompress(body, encoding)

    def _require_size(self, length: int) -> None:
        if length > self.limit:
            message = f"The body is over {size(self.limit)}. Send less."
            raise ApiError(413, message, "request_too_large")

    async def _receive(self, request: web.Request) -> bytes:
        body = bytearray()
        try:
            async for part in request.content.iter_any():
                body += part
                self._arriving += len(part)
                self._require_size(len(body))
                if self._arriving > max(
                    min(self.limit * self._at_once, _MOST_ARRIVING), self.limit
                ):
                    message = "Too many large requests are arriving at once. Try again soon."
                    raise ApiError(429, message, "queue_full")
            return bytes(body)
        finally:
            self._arriving -= len(body)

    def _decompress(self, body: bytes, encoding: str) -> bytes:
        if encoding not in ("gzip", "deflate"):
            raise ApiError(415, f"The body is in {encoding!r}. Send it plain, or in gzip.")
        damaged = ApiError(400, f"The body is not valid {encoding}. Send it plain, or whole.")
        stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            plain = stream.decompress(body, self.limit + 1)
        except zlib.error:
            raise damaged from None
        self._require_size(len(plain))
        if not stream.eof or stream.unused_data:
            raise damaged
        return plain
