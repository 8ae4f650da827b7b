"""Downloads that resume, and that end only in the bytes which the index promised."""

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln._util.text import sha256_of_rest
from modelkiln._util.threads import in_threads
from modelkiln.errors import KilnError, StoreError
from modelkiln.store.base import Store
from modelkiln.store.records import File

Progress = Callable[[int], object]
_PARALLEL = 8


class DamagedObjectError(StoreError):
    """An object's bytes are not those that were published."""


def download_all(
    store: Store, prefix: str, files: list[File], folder: Path, progress: Progress = lambda _: None
) -> None:
    """Download and verify files, resuming from what `folder` already has of each."""
    download = _Download(store, prefix, folder, progress)
    try:
        in_threads(download.fetch, sorted(files, key=lambda file: -file.size), _PARALLEL)
    except OSError as error:
        advice = "Free some space" if error.errno == errno.ENOSPC else "Check the folder"
        raise KilnError(
            f"Cannot write in {folder}: {error.strerror}. {advice}, and try again."
        ) from error
    finally:
        with download.lock:
            download.ended = True


@dataclass
class _Download:
    store: Store
    prefix: str
    folder: Path
    progress: Progress
    ended: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Allow a write only until the download ends, since a stalled thread may wake later."""
        with self.lock:
            if self.ended:
                raise InterruptedError
            yield

    def fetch(self, file: File) -> None:
        for _ in range(3):  # a bad beginning or a fault on the way is mended by starting again
            length, sha256 = self._resume(file)
            if (length, sha256) == (file.size, file.sha256):
                return
            with self._writing():
                (self.folder / file.path).unlink()
            self.progress(-length)
        wrong = "its SHA-256 differs" if length == file.size else f"{length} bytes, not {file.size}"
        raise DamagedObjectError(
            f"{self.store.address}/{self.prefix}{file.path} is damaged ({wrong}). The store's "
            "operator can roll the model back, or build it again with --force."
        )

    def _resume(self, file: File) -> tuple[int, str]:
        with self._writing():
            out = (self.folder / file.path).open("a+b")
        with out:
            out.seek(0)
            sha256, length = sha256_of_rest(out), out.tell()
            self.progress(length)
            if length < file.size:
                with closing(self.store.stream(self.prefix + file.path, length)) as chunks:
                    for chunk in chunks:
                        with self._writing():
                            out.write(chunk)
                            out.flush()
                        sha256.update(chunk)
                        length += len(chunk)
                        self.progress(len(chunk))
                        if length > file.size:
                            break
        return length, sha256.hexdigest()
