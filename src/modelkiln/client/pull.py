"""Fetches a published model into a folder, which appears only once it is whole."""

import ctypes
import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from modelkiln._util.machine import require_disk
from modelkiln.client.choose import choose_entry, choose_libraries
from modelkiln.client.runtimes import named_server, only_our_libraries
from modelkiln.client.verify import RECEIPT, file_problem, read_receipt
from modelkiln.errors import InputError, KilnError
from modelkiln.settings import load_settings
from modelkiln.store import open_store
from modelkiln.store.records import PROVENANCE, File, Version
from modelkiln.store.transfer import Progress, download_all

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pulled:
    name: str
    version: str
    folder: Path
    libraries: tuple[Path, ...]
    """The best for this machine comes first."""


def pull(
    name: str | None = None,
    *,
    store: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    targets: Iterable[str] = (),
    weights_only: bool = False,
    runtime: str | os.PathLike[str] | None = None,
    version: str | None = None,
    compat_hash: str | None = None,
    public_key: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Pulled:
    """Fetch a model by `name` or `compat_hash`, checking every file's SHA-256.

    `store`, `runtime` and `public_key` default to KILN_STORE, KILN_RUNTIME and KILN_PUBLIC_KEY,
    and `output` to a folder in the cache. Without `targets`, the libraries that fit this machine
    are fetched. `progress` is called, from several threads, with the bytes that have just arrived
    and the total. Raises modelkiln.KilnError.
    """
    settings = load_settings()
    source = open_store(os.fspath(store) if store else None, settings)
    key = Path(public_key) if public_key else settings.public_key
    entry = choose_entry(source, name, compat_hash, version, key)
    wanted = [targets] if isinstance(targets, str) else list(targets)
    if weights_only and wanted:
        raise InputError("Ask for targets or for the weights only, not both.")
    runtime = runtime or settings.runtime
    told = named_server(os.fspath(runtime)) if runtime else None
    libraries = [] if weights_only else choose_libraries(entry, wanted, told)
    if not libraries and (why := only_our_libraries(entry.source.model_type, entry.quantization)):
        log.warning("%s", why)
    unwanted = {library.path for library in entry.libraries if library not in libraries}
    files = [file for file in entry.files if file.path not in unwanted]
    receipt = entry.model_copy(update={"files": files, "libraries": libraries})
    folder = Path(output or settings.cache / "models" / entry.name).expanduser().resolve()
    report = progress or (lambda *_: None)
    advance: Progress = lambda count: report(count, receipt.size)  # noqa: E731
    try:
        _install(
            receipt,
            folder,
            lambda lacking, to: download_all(source, entry.prefix, lacking, to, advance),
            advance,
        )
    except OSError as error:
        raise KilnError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Choose another output."
        ) from error
    if entry.degraded:
        log.warning("%s is degraded: %s", entry.name, entry.degraded)
    return Pulled(entry.name, entry.version, folder, tuple(folder / lib.path for lib in libraries))


def _previous_files(folder: Path) -> set[str]:
    """The files of the model that `folder` holds now. Anything else in it is the user's."""
    if folder.exists() and any(folder.iterdir()):
        if not any((folder / name).exists() for name in (RECEIPT, PROVENANCE)):
            raise InputError(
                f"{folder} holds other files than a pulled model. Choose a new or empty folder."
            )
        return {RECEIPT, PROVENANCE, *(file.path for file in read_receipt(folder).files)}
    return set()


def _install(
    receipt: Version, folder: Path, download: Callable[[list[File], Path], None], advance: Progress
) -> None:
    if os.path.ismount(folder) or folder == Path.cwd():
        raise InputError(f"{folder} cannot be replaced in one step. Pull into a folder inside it.")
    staging = folder.with_name(f".{folder.name}.partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        previous = _previous_files(folder)
        with ThreadPoolExecutor() as pool:
            problems = list(pool.map(lambda file: file_problem(folder, file), receipt.files))
        lacking = [file for file, problem in zip(receipt.files, problems, strict=True) if problem]
        advance(receipt.size - sum(file.size for file in lacking))
        if not lacking and previous and read_receipt(folder).to_bytes() == receipt.to_bytes():
            return
        begun = _prepare_staging(staging, {file.path for file in lacking})
        require_disk(
            staging,
            sum(file.size for file in lacking) - begun,
            "Free some, or choose another output.",
        )
        download(lacking, staging)
        _keep(folder, staging, previous - {file.path for file in receipt.files})
        (staging / RECEIPT).unlink(missing_ok=True)
        (staging / RECEIPT).write_bytes(receipt.to_bytes())
        _exchange(staging, folder)
        shutil.rmtree(staging, ignore_errors=True)


def _prepare_staging(staging: Path, wanted: set[str]) -> int:
    """Keep what an interrupted pull had begun, and return its size. Never append to a hard link."""
    staging.mkdir(exist_ok=True)
    for path in list(staging.iterdir()):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name not in wanted or path.lstat().st_nlink > 1 or path.is_symlink():
            path.unlink()
    return sum(path.stat().st_size for path in staging.iterdir())


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # the file system has no hard links
        shutil.copy2(source, target, follow_symlinks=False)


def _keep(folder: Path, staging: Path, obsolete: set[str]) -> None:
    """Carry over the files that are already right, and the user's own."""
    for path in folder.iterdir() if folder.exists() else ():
        target = staging / path.name
        if path.name in obsolete or target.exists():
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, target, symlinks=True, copy_function=_link)
        else:
            _link(path, target)


def _exchange(staging: Path, folder: Path) -> None:
    """Put `staging` in the place of `folder`, in one step where the system can."""
    here, exchange = -100, 2
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if not folder.exists():
        staging.rename(folder)
    elif not swap or swap(here, os.fsencode(staging), here, os.fsencode(folder), exchange):
        aside = folder.rename(folder.with_name(f".{folder.name}.{os.getpid()}"))
        staging.rename(folder)
        aside.rename(staging)
