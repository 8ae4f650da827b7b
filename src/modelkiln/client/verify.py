"""Checks a folder, or a whole store, against the published hashes."""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelkiln._util import text
from modelkiln._util.threads import in_threads
from modelkiln.client.ledger import SIGNED_INDEX, Ledger, forget_hashes, read_record
from modelkiln.errors import CheckError, InputError, MissingObjectError
from modelkiln.store import signing
from modelkiln.store.base import Store
from modelkiln.store.index_records import Index
from modelkiln.store.records import PROVENANCE, File, Version

RECEIPT = ".kiln-pull.json"


def find_receipt(folder: Path) -> Version | None:
    """What `folder` should hold: what was pulled or, if it was copied whole, what was built."""
    return read_record(folder / RECEIPT, Version) or read_record(folder / PROVENANCE, Version)


def read_receipt(folder: Path) -> Version:
    if receipt := find_receipt(folder):
        return receipt
    raise InputError(
        f"{folder} has no readable {PROVENANCE}. Give a folder from `kiln pull`, or pull or sync "
        "the model again."
    )


def pulled_targets(folder: Path) -> list[str] | None:
    """The targets whose libraries were pulled into `folder`. None if that record is lost."""
    receipt = read_record(folder / RECEIPT, Version)
    return [library.target for library in receipt.libraries] if receipt else None


def _compare(file: File, size: int, sha256: str | None) -> str | None:
    if size != file.size:
        return f"has {size} bytes, not {file.size}"
    return None if sha256 == file.sha256 else "has another SHA-256"


def file_problem(
    folder: Path, file: File, sha256: Callable[[Path], str | None] = text.file_sha256
) -> str | None:
    path = folder / file.path
    if not path.is_file():
        return "is missing"
    size = path.stat().st_size
    return _compare(file, size, sha256(path) if size == file.size else None)


def _problems(folder: Path, files: list[File], *, quick: bool = False) -> list[str]:
    ledger = Ledger.read(folder) if quick else Ledger()
    with ThreadPoolExecutor() as pool:
        problems = pool.map(lambda file: file_problem(folder, file, ledger.sha256), files)
        found = [f"{f.path} {p}" for f, p in zip(files, problems, strict=True) if p]
    if quick:
        ledger.write(folder)
    elif found:
        forget_hashes(folder)
    return found


def verify_folder(folder: Path) -> tuple[int, list[str]]:
    """How many files were checked, and what is wrong with them."""
    files = read_receipt(folder).files
    return len(files), _problems(folder, files)


def require_intact(folder: Path, public_key: Path | None, *, quick: bool = False) -> Version:
    """The folder's record, once every file matches it and any key vouches for it.

    `quick` believes the ledger, which is unsigned and blind to a failing disk. It is for finding
    what to mend, and never for deciding what to load.
    """
    receipt = read_receipt(folder)
    if public_key:
        require_signed(folder, receipt, public_key)
    if damage := _problems(folder, receipt.files, quick=quick):
        raise CheckError(
            f"{text.some(damage, 3)}, so {folder} is damaged. Pull or sync the model again."
        )
    return receipt


def require_signed(folder: Path, receipt: Version, public_key: Path) -> None:
    """Refuse a folder whose hashes are not those of an index that a key in this file signed."""
    keys = signing.public_keys(public_key)
    try:
        raw = json.loads((folder / SIGNED_INDEX).read_bytes())
        entries = Index.model_validate(raw).entries()
    except (OSError, ValueError, RecursionError):
        raise InputError(
            f"{folder} keeps no signed index, so {public_key} cannot vouch for it. Pull or sync "
            "the model again, from a signed store."
        ) from None
    if not signing.is_signed_by(raw, keys):
        cause = f"its index {signing.why_not_signed(raw, keys)}"
    elif not any(_is_part_of(entry, receipt) for entry in entries):
        cause = "its files are not those that the signed index lists"
    else:
        return
    raise InputError(f"{public_key} does not vouch for {folder}: {cause}. Pull the model again.")


def _is_part_of(entry: Version, receipt: Version) -> bool:
    """Whether a receipt has an entry's files, less only some libraries."""
    listed = {file.path for file in receipt.files}
    absent = {path for library in entry.libraries for path in library.paths} - listed
    named = (entry.name, entry.version) == (receipt.name, receipt.version)
    return named and receipt.files == [file for file in entry.files if file.path not in absent]


def verify_store(store: Store, index: Index) -> tuple[int, list[str]]:
    def problem(key: str) -> str | None:
        sha256, size = hashlib.sha256(), 0
        try:
            for chunk in store.stream(key):
                sha256.update(chunk)
                size += len(chunk)
        except MissingObjectError:
            return "is missing"
        return _compare(files[key], size, sha256.hexdigest())

    files = {entry.prefix + file.path: file for entry in index.entries() for file in entry.files}
    problems = zip(files, in_threads(problem, files, 8), strict=True)
    return len(files), [f"{key} {found}" for key, found in problems if found]
