"""Downloads that resume, and that end only in the bytes which the index promised."""

import errno
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from modelkiln._util.text import sha256_of_rest
from modelkiln.errors import KilnError, MissingObjectError, StoreAccessError, StoreError
from modelkiln.store.base import Store
from modelkiln.store.records import File

Progress = Callable[[int], object]
_PARALLEL = 8
_FRUITLESS_TRIES = 4


class DamagedObjectError(StoreError):
    """An object's bytes are not those that were published."""


def download_all(
    store: Store, prefix: str, files: list[File], folder: Path, progress: Progress = lambda _: None
) -> None:
    """What `folder` already has of a file is taken for its beginning."""
    stop = threading.Event()

    def advance(count: int) -> None:
        if stop.is_set():
            raise InterruptedError
        progress(count)

    def fetch(file: File) -> None:
        _download(store, prefix + file.path, file, folder / file.path, advance)

    with ThreadPoolExecutor(_PARALLEL) as pool:
        try:
            list(pool.map(fetch, sorted(files, key=lambda file: -file.size)))
        except OSError as error:
            advice = "Free some space" if error.errno == errno.ENOSPC else "Check the folder"
            raise KilnError(
                f"Cannot write in {folder}: {error.strerror}. {advice}, and try again."
            ) from error
        finally:
            stop.set()


def _download(store: Store, key: str, file: File, path: Path, progress: Progress) -> None:
    for _ in range(3):  # a bad beginning or a fault on the way is mended by starting again
        length, sha256 = _resume(store, key, file, path, progress)
        if (length, sha256) == (file.size, file.sha256):
            return
        path.unlink()
        progress(-length)
    problem = "its SHA-256 differs" if length == file.size else f"{length} bytes, not {file.size}"
    raise DamagedObjectError(
        f"{store.address}/{key} is damaged ({problem}). The store's operator can roll the model "
        "back, or build it again with --force."
    )


def _resume(store: Store, key: str, file: File, path: Path, progress: Progress) -> tuple[int, str]:
    with path.open("a+b") as out:
        out.seek(0)
        sha256 = sha256_of_rest(out)
        length, fruitless = out.tell(), 0
        progress(length)
        while length < file.size:
            before = length
            try:
                with closing(store.stream(key, length)) as chunks:
                    for chunk in chunks:
                        out.write(chunk)
                        sha256.update(chunk)
                        length += len(chunk)
                        progress(len(chunk))
                        if length > file.size:
                            break
                break
            except (MissingObjectError, StoreAccessError):
                raise
            except StoreError:
                fruitless = fruitless + 1 if length == before else 0
                if fruitless >= _FRUITLESS_TRIES:
                    raise
                time.sleep(0.2 * fruitless)
    return length, sha256.hexdigest()
