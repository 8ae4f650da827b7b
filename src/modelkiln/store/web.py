"""A store behind a web server or a CDN. It can only be read."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import NoReturn
from urllib.parse import quote

import urllib3

from modelkiln.errors import StoreAccessError, StoreError
from modelkiln.store.base import CHUNK, Snapshot, Store


class WebStore(Store):
    lists = False

    def __init__(self, address: str) -> None:
        self.address = address
        retries = urllib3.Retry(5, backoff_factor=0.2, status_forcelist=(429, 500, 502, 503, 504))
        self._pool = urllib3.PoolManager(
            maxsize=16, retries=retries, timeout=urllib3.Timeout(connect=10, read=60)
        )

    @contextmanager
    def _get(self, key: str, headers: dict[str, str]) -> Iterator[urllib3.BaseHTTPResponse]:
        url = f"{self.address}/{quote(key)}"
        try:
            with self._pool.request("GET", url, headers=headers, preload_content=False) as reply:
                if reply.status == 404:
                    raise self.missing(key)
                if reply.status not in (200, 206, 416):
                    raise StoreAccessError(
                        f"{url} answered HTTP {reply.status}. Check the address, and that it "
                        "is public."
                    )
                yield reply
        except urllib3.exceptions.HTTPError as error:
            raise StoreError(
                f"Could not read {url}: {error}. Check the network, and try again."
            ) from error

    def read(self, key: str) -> Snapshot:
        with self._get(key, {"Cache-Control": "no-cache"}) as reply:
            return Snapshot(reply.read(), reply.headers.get("ETag", ""))

    def stream(self, key: str, offset: int = 0) -> Generator[bytes, None, None]:
        with self._get(key, {"Range": f"bytes={offset}-"} if offset else {}) as reply:
            unwanted = offset if reply.status == 200 else 0  # the server ignored the range
            for chunk in reply.stream(CHUNK) if reply.status != 416 else ():
                yield chunk[unwanted:]
                unwanted = max(unwanted - len(chunk), 0)

    def _read_only(self, *_: object, **__: object) -> NoReturn:
        raise StoreAccessError(
            f"{self.address} can only be read. Give the s3:// address or the folder."
        )

    write = commit = upload = copy = scan = delete = clear_unfinished = _read_only
