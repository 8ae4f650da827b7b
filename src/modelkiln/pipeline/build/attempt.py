"""One attempt at a build: its scratch folder, its own prefix in the store, and its timings."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from modelkiln._util.isolate import peak_memory, take_child_peak
from modelkiln._util.machine import scratch_folder
from modelkiln.errors import MissingObjectError
from modelkiln.store import Store
from modelkiln.store.builds import Part
from modelkiln.store.records import File, Step, new_version
from modelkiln.store.transfer import DamagedObjectError, download_all

log = logging.getLogger(__name__)
_UPLOADS = 4
_LIBRARY_ROOM = 200 * 2**20


class Attempt:
    def __init__(self, store: Store, name: str, folder: Path, uploader: Executor) -> None:
        self.store = store
        self.name = name
        self.folder = folder
        self.version = new_version()
        self.prefix = f"models/{name}/{self.version}/"
        self.steps: list[Step] = []
        self.warnings: list[str] = []
        self._uploader = uploader
        self._sent: list[Future[File]] = []

    @contextmanager
    def step(self, name: str) -> Iterator[Step]:
        step, start = Step(name=name, seconds=0), time.monotonic()
        log.info("%s: %s", self.name, name)
        take_child_peak()
        yield step
        step.seconds = round(time.monotonic() - start, 2)
        step.peak_memory = take_child_peak() or peak_memory()
        self.steps.append(step)

    def send(self, path: Path) -> None:
        """Start uploading a finished file. Nothing names it until the build is committed."""
        self._sent.append(self._uploader.submit(self.upload, path))

    def upload(self, path: Path) -> File:
        """Upload a file now, without making it one of the version's."""
        self.store.upload(path, self.prefix + path.name)
        return File.of(path)

    def reuse(self, part: Part | None, what: str) -> bool:
        """Take a part if it is whole."""
        if part is None:
            return False
        try:
            self.take(part, what)
        except (MissingObjectError, DamagedObjectError) as error:
            log.warning("%s: making %s afresh. %s", self.name, what, error)
            for file in part.files:
                (self.folder / file.path).unlink(missing_ok=True)
            return False
        return True

    def take(self, part: Part, what: str, before: str = "") -> None:
        """Copy a part inside the store, and fetch it for the checks.

        A part whose names get something `before` them is fetched to a folder of that name.
        """
        with self.step(f"reuse {what}") as step:
            (self.folder / before).mkdir(exist_ok=True)
            download_all(self.store, part.prefix, part.files, self.folder / before)
            step.bytes = sum(file.size for file in part.files)
        self._sent += [self._uploader.submit(self._copy, part, f, before) for f in part.files]

    def _copy(self, part: Part, file: File, before: str) -> File:
        self.store.copy(part.prefix + file.path, self.prefix + before + file.path)
        return file.model_copy(update={"path": before + file.path})

    def files(self) -> list[File]:
        """Wait for the uploads."""
        return sorted((sent.result() for sent in self._sent), key=lambda file: file.path)

    def finish(self) -> list[File]:
        with self.step("finish uploading") as step:
            files = self.files()
            step.bytes = sum(file.size for file in files)
        return files


@contextmanager
def new_attempt(
    store: Store, name: str, scratch: Path | None, weight_bytes: int
) -> Iterator[Attempt]:
    with scratch_folder(scratch, weight_bytes + _LIBRARY_ROOM) as folder:
        uploader = ThreadPoolExecutor(_UPLOADS)
        try:
            yield Attempt(store, name, folder, uploader)
        finally:
            uploader.shutdown(cancel_futures=True)
