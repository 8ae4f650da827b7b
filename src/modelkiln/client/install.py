"""Makes a folder hold one version. It fetches what is lacking, and loses nothing of the user's."""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from modelkiln._util import disk
from modelkiln._util.machine import require_disk
from modelkiln.client import swap
from modelkiln.client.ledger import LEDGER, SIGNED_INDEX, Ledger, Watermark, read_record
from modelkiln.client.verify import RECEIPT, file_problem, find_receipt
from modelkiln.errors import InputError, KilnError
from modelkiln.store import legacy
from modelkiln.store.base import Store
from modelkiln.store.records import PROVENANCE, Entry, File, Library, Version
from modelkiln.store.transfer import Progress, download_all
from modelkiln.targets import DRAFT, adapters_among

log = logging.getLogger(__name__)
_EMPTY = hashlib.sha256().hexdigest()


def with_libraries(entry: Entry, libraries: list[Library]) -> Entry:
    unwanted = {path for each in entry.libraries if each not in libraries for path in each.paths}
    files = [file for file in entry.files if file.path not in unwanted]
    return entry.model_copy(update={"files": files, "libraries": libraries})


def partial_folder(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def refuse_older(store: Store, seen: Watermark, known: Watermark | None, folder: Path) -> None:
    if known and seen.is_before(known):
        raise InputError(
            f"{store.address} is at generation {seen.generation}, and {folder} has seen "
            f"{known.generation}, so it may be a stale mirror. Nothing was changed. To follow it "
            "all the same, add --allow-older."
        )


@dataclass
class Installation:
    store: Store
    receipt: Version
    seen: Watermark
    signed_index: bytes | None = None
    allow_older: bool = False
    donors: Sequence[Path] = ()
    """Folders with which files of the same content are shared."""
    progress: Progress = lambda _: None
    owns_folder: bool = False
    """Whether the folder is known to be this model's, even if it has lost its records."""

    def into(self, folder: Path) -> bool:
        """Create or update a folder, and return whether any of the model's files changed."""
        try:
            with ExitStack() as locks:
                # A folder's own lock does not reach other machines, as a file's does over NFS.
                beside = folder.with_name(f".{folder.name}.lock")
                if not folder.exists() or os.access(beside, os.W_OK):
                    folder.parent.mkdir(parents=True, exist_ok=True)
                    locks.enter_context(disk.locked(beside))
                if not folder.exists():
                    self._create(folder)
                    return True
                locks.enter_context(disk.locked(folder))
                return self._update(folder)
        except OSError as error:
            raise KilnError(
                f"Cannot write {error.filename or folder}: {error.strerror}. Check its "
                "permissions and free space, or choose another output."
            ) from error

    def _create(self, folder: Path) -> None:
        staging, ledger = partial_folder(folder), Ledger(seen=self.seen)
        self._fetch(self.receipt.files, staging, ledger)
        _write(staging, self._records(ledger))
        staging.rename(folder)
        disk.flush(folder.parent)

    def _update(self, folder: Path) -> bool:
        swap.settle(folder)
        if not self.owns_folder:
            _require_pulled(folder)
        previous, ledger = find_receipt(folder), Ledger.read(folder)
        moves = previous is None or previous.prefix != self.receipt.prefix
        known = ledger.seen or _watermark_of_receipt(folder)
        if moves and previous and previous.name == self.receipt.name and not self.allow_older:
            refuse_older(self.store, self.seen, known, folder)
        ledger.seen = known if self.seen.is_before(known) and not moves else self.seen
        wanted = {file.path: file.sha256 for file in self.receipt.files}
        ours = {file.path: file.sha256 for file in previous.files} if previous else {}
        names = list(wanted | ours)
        with ThreadPoolExecutor() as pool:
            digests = pool.map(lambda name: ledger.sha256(folder / name), names)
            found = dict(zip(names, digests, strict=True))
        lacking = [file for file in self.receipt.files if found[file.path] != file.sha256]
        # A file that is no longer as it was pulled has become the user's. Weights are just damaged.
        unaltered = {n for n in ours if found[n] == ours[n] or (found[n] and _is_weights(n))}
        leaving = sorted(unaltered - wanted.keys())
        self.progress(self.receipt.size - sum(file.size for file in lacking))
        ledger.hashed = {name: known for name, known in ledger.hashed.items() if name in wanted}
        if not (moves or lacking or leaving):
            with suppress(OSError):  # a folder that is up to date need not be writable
                self._tidy(folder, self._records(ledger))
            return False
        staging = swap.incoming(folder)
        self._fetch(lacking, staging, ledger)
        _write(staging, records := self._records(ledger))
        for file in lacking:
            name = file.path
            damaged = found[name] == _EMPTY or (previous is None and _is_weights(name))
            if os.path.lexists(folder / name) and not (damaged or name in {*unaltered, PROVENANCE}):
                set_aside(folder / name)
        if SIGNED_INDEX not in records and (folder / SIGNED_INDEX).exists():
            leaving.append(SIGNED_INDEX)
        swap.swap(folder, [*(file.path for file in lacking), *records], leaving)
        self._tidy(folder, {})
        return True

    def _records(self, ledger: Ledger) -> dict[str, bytes]:
        """Our own files, in the order of writing. The receipt is last: it names the version."""
        return {
            **({SIGNED_INDEX: self.signed_index} if self.signed_index else {}),
            LEDGER: ledger.model_dump_json().encode(),
            RECEIPT: self.receipt.to_bytes(),
        }

    def _tidy(self, folder: Path, records: dict[str, bytes]) -> None:
        """Write `records`, and remove what unfinished pulls, of any release, left behind."""
        shutil.rmtree(folder / swap.WORK, ignore_errors=True)
        for name, data in records.items():
            disk.write_if_changed(folder / name, data)
        with suppress(OSError):
            _clear(partial_folder(folder), keep=set())
            partial_folder(folder).rmdir()

    def _fetch(self, files: list[File], staging: Path, ledger: Ledger) -> None:
        staging.mkdir(parents=True, exist_ok=True)
        _clear(staging, keep={file.path for file in files})
        absent = [file for file in files if not self._share(file, staging)]
        begun = sum(path.stat().st_size for f in absent if (path := staging / f.path).exists())
        needed = sum(file.size for file in absent) - begun
        require_disk(staging, needed, "Free some, or choose another output.")
        download_all(self.store, self.receipt.prefix, absent, staging, self.progress)
        past = time.time() - 2  # so that any later write, however soon, gives another date
        for file in absent:
            os.utime(staging / file.path, (past, past))
        for file in files:
            disk.flush(staging / file.path)
            ledger.note(staging / file.path, file.sha256)

    def _share(self, file: File, staging: Path) -> bool:
        for donor in self.donors:
            if not file_problem(donor, file):
                (staging / file.path).unlink(missing_ok=True)
                (staging / file.path).hardlink_to(donor / file.path)
                self.progress(file.size)
                return True
        return False


def _is_weights(name: str) -> bool:
    return bool(adapters_among([name])) or name.removeprefix(DRAFT).startswith("params_shard_")


def _require_pulled(folder: Path) -> None:
    names = {path.name for path in folder.iterdir()} - {swap.WORK, "lost+found"}
    if names and not names & {RECEIPT, PROVENANCE}:
        raise InputError(
            f"{folder} holds other files than a pulled model. Choose a new or empty folder."
        )


def _watermark_of_receipt(folder: Path) -> Watermark | None:
    """The watermark of a pulled folder that has no ledger."""
    if entry := read_record(folder / RECEIPT, Entry):
        return Watermark(generation=legacy.pulled_generation(entry), at=entry.planned_at)
    return None


def _clear(staging: Path, keep: set[str]) -> None:
    """Delete links, and files not in `keep`. Folders stay: they may be the user's volumes."""
    for path in list(staging.iterdir()):
        if path.is_symlink() or (
            path.is_file() and (path.name not in keep or path.stat().st_nlink > 1)
        ):
            path.unlink()


def _write(staging: Path, records: dict[str, bytes]) -> None:
    for name, data in records.items():
        (staging / name).write_bytes(data)
    disk.flush(*(staging / name for name in records), staging)


def set_aside(path: Path) -> None:
    names = (f"{path.name}.local.{n}" if n > 1 else f"{path.name}.local" for n in count(1))
    kept = path.rename(next(p for p in map(path.with_name, names) if not os.path.lexists(p)))
    log.warning("%s was not as published, so it is kept as %s.", path, kept.name)
