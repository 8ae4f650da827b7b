"""Changes to files that are whole or absent after a power cut."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(*paths: Path) -> None:
    """Wait until these files, or these folders' entries, are on the disk."""
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Lock a folder, or a file that this makes. Unless it may `wait`, it raises BlockingIOError."""
    with _opened(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and then atomically replace `path` with what was made there."""
    fresh = path.with_name(f".{path.name}.new")
    fresh.unlink(missing_ok=True)
    try:
        yield fresh
        fresh.replace(path)
    finally:
        fresh.unlink(missing_ok=True)
    flush(path.parent)


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as fresh:
        fresh.write_bytes(data)
        flush(fresh)


def write_if_changed(path: Path, data: bytes) -> None:
    if not path.exists() or path.read_bytes() != data:
        write_whole(path, data)


def point(link: Path, target: str | Path) -> None:
    with replacing(link) as fresh:
        fresh.symlink_to(target)
