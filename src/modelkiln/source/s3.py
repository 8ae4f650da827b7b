"""A model under a prefix in S3, pinned to its objects' versions."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from modelkiln._util import text
from modelkiln._util.machine import folder_for, require_disk
from modelkiln._util.tensors import FileTensor
from modelkiln.errors import InputError, MissingObjectError
from modelkiln.settings import Settings
from modelkiln.source import checkpoint
from modelkiln.source.base import MODULES_FILE, POOLING_FILE, Pins, Source
from modelkiln.store import open_store
from modelkiln.store.s3 import S3Store

_DOWNLOADS = 4


class S3Source(Source):
    def __init__(self, address: str, settings: Settings, pins: Pins) -> None:
        self.label, self._scratch = address, settings.scratch
        self._store = store = cast(S3Store, open_store(address, settings))
        self._objects: dict[str, dict[str, Any]] = dict(pins.get(address, {}))
        """Each object's size, ETag and, where the bucket keeps them, version."""
        if self._objects:
            self.files = frozenset(self._objects)
            return
        with store.explained(""):
            pages = store.client.get_paginator("list_objects_v2").paginate(
                Bucket=store.bucket, Prefix=store.prefix, Delimiter="/"
            )
            keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
            if store.prefix + MODULES_FILE in keys:
                nested = store.prefix + POOLING_FILE
                page = store.client.list_objects_v2(Bucket=store.bucket, Prefix=nested)
                keys += [item["Key"] for item in page.get("Contents", []) if item["Key"] == nested]
        self.files = frozenset(key.removeprefix(store.prefix) for key in keys) - {"", ".", ".."}
        if not self.files:
            raise InputError(f"{address} holds no files. Give the prefix that has config.json.")

    def _look(self, name: str) -> dict[str, Any]:
        with self._store.explained(name):
            found = self._store.client.head_object(**self._store.at(name))
        version = found.get("VersionId", "null")
        return {
            "size": found["ContentLength"],
            "etag": found["ETag"],
            "version": None if version == "null" else version,
        }

    def _pinned(self, name: str) -> dict[str, Any]:
        if name not in self._objects:
            self._objects.setdefault(name, self._look(name))
        return self._objects[name]

    @cached_property
    def commit(self) -> str:
        etags = {name: self._pinned(name)["etag"] for name in self.committed_files}
        return "s3-" + text.digest(etags)

    @property
    def pins(self) -> Pins:
        return {self.label: {name: self._pinned(name) for name in self.used_files}}

    def size(self, name: str) -> int:
        return int(self._pinned(name)["size"])

    @cached_property
    def _folder(self) -> Path:
        return folder_for(self, self._scratch)

    def _at(self, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
        version = self._pinned(name)["version"]
        return self._store.at(name), {"VersionId": version} if version else {}

    def _download(self, name: str) -> None:
        (place, version), path = self._at(name), self._folder / name
        path.parent.mkdir(exist_ok=True)
        try:
            with self._store.explained(name):
                self._store.client.download_file(**place, Filename=str(path), ExtraArgs=version)
            if version or self._look(name) == self._pinned(name):
                return
        except MissingObjectError:
            pass
        path.unlink(missing_ok=True)
        raise InputError(
            f"{self.label}/{name} has changed since the plan. Start a new run. In a bucket that "
            "keeps versions, a build reads those that were planned."
        )

    def fetch(self, names: Iterable[str]) -> Path:
        wanted = [name for name in names if not (self._folder / name).exists()]
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            list(pool.map(self._download, wanted))
        return self._folder

    def header(self, name: str) -> dict[str, FileTensor] | None:
        if (self._folder / name).exists():
            return super().header(name)
        if not name.endswith(".safetensors"):
            return None
        place, version = self._at(name)
        with self._store.explained(name):
            body: Any = self._store.client.get_object(**place, **version)["Body"]
            with closing(body):
                return checkpoint.read_header(body, Path(name), self.size(name))

    def require_access(self) -> None:
        self.fetch(sorted(self.small_files)[:1])

    def make_room(self) -> None:
        needed = sum(self.size(n) for n in self.weight_files if not (self._folder / n).exists())
        require_disk(self._folder, needed, "Free some, or point KILN_SCRATCH at a larger disk.")
