"""Reads index.json, and changes it by conditional writes.

Every change goes through `update`, which keeps three promises: each file that the index names
exists, no other writer's change is lost, and each generation is kept in `history/` before it is
replaced.
"""

import json
import random
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from modelkiln.errors import CommitConflictError, CommitUnknownError, StoreAccessError, StoreError
from modelkiln.store import signing
from modelkiln.store.base import Snapshot, Store
from modelkiln.store.records import FORMAT_VERSION, Entry, File, Index, Signature, now

INDEX = "index.json"
_CONFLICTS = 200
_UNKNOWNS = 3


def history_key(generation: int) -> str:
    return f"history/{generation:010}.json"


def _parse(store: Store, key: str, data: bytes, public_key: Path | None = None) -> Index:
    where = f"{store.address}/{key}"
    try:
        raw = json.loads(data)
        if raw["format_version"] > FORMAT_VERSION:
            raise StoreAccessError(
                f"{where} has format {raw['format_version']}, and this modelkiln knows "
                f"{FORMAT_VERSION}. Upgrade modelkiln. Nothing was changed."
            )
        index = Index.model_validate(raw)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        else:
            cause = repr(error)
        raise StoreAccessError(
            f"{where} is damaged ({cause}). Nothing was changed. Restore it from the bucket's "
            "versions, or copy the newest file in history/ over it."
        ) from None
    if public_key and not signing.is_signed_by(raw, signing.public_key(public_key)):
        problem = "was altered, or signed with another key" if index.signature else "is not signed"
        raise StoreAccessError(
            f"{where} {problem}, so {public_key} does not vouch for it. Ask the store's operator."
        )
    return index


def _empty() -> Index:
    return Index(format_version=FORMAT_VERSION, generation=0, models={})


def read_index(store: Store, public_key: Path | None = None) -> Index:
    """The current index. That of a new store is empty, with the generation 0."""
    found = store.find(INDEX)
    return _parse(store, INDEX, found.data, public_key) if found else _empty()


def read_generation(store: Store, generation: int, public_key: Path | None = None) -> Index | None:
    found = store.find(history_key(generation))
    return _parse(store, history_key(generation), found.data, public_key) if found else None


def generations(store: Store, current: Index, public_key: Path | None = None) -> Iterator[Index]:
    """The current index and those before it, newest first, as far back as they are kept."""
    index: Index | None = current if current.generation else None
    while index:
        yield index
        index = read_generation(store, index.generation - 1, public_key)


def absent_files(store: Store, prefix: str, files: list[File]) -> list[str]:
    sizes = {item.key: item.size for item in store.scan(prefix)}
    return [file.path for file in files if sizes.get(prefix + file.path) != file.size]


def require_trusted(store: Store, key: str, found: Snapshot | None) -> None:
    """A writer must not drop a signature, nor put its own under what someone else altered."""
    raw, files = json.loads(found.data) if found else {}, store.key_files
    keys = [signing.private_key(files.signing).public_key()] if files.signing else []
    if raw.get("signature") and not keys:
        raise StoreAccessError(
            f"{store.address}/{key} is signed. Set KILN_SIGNING_KEY to change it."
        )
    keys += [signing.public_key(files.public)] if files.public else []
    must_verify = raw.get("signature") or (found and files.public)
    if must_verify and not any(signing.is_signed_by(raw, key) for key in keys):
        raise StoreAccessError(
            f"{store.address}/{key} was altered, or not signed with this key. Nothing was changed. "
            "To move to a new key, set KILN_PUBLIC_KEY to the old public key for one run."
        )


def _needs_signing(store: Store, found: Snapshot | None) -> bool:
    path = store.key_files.signing
    if not (found and path):
        return False
    return not signing.is_signed_by(json.loads(found.data), signing.private_key(path).public_key())


def _sealed(store: Store, index: Index) -> bytes:
    if path := store.key_files.signing:
        value = signing.sign(json.loads(index.to_bytes()), signing.private_key(path))
        index.signature = Signature(value=value)
    return index.to_bytes()


@dataclass(frozen=True)
class Updated:
    index: Index
    changed: bool


def update(store: Store, change: Callable[[Index], None], reason: str) -> Updated:
    """Apply `change` to the newest index. It may be called several times, on a fresh copy each."""
    unknowns = 0
    for attempt in range(_CONFLICTS):
        found = store.find(INDEX)
        old = _parse(store, INDEX, found.data) if found else _empty()
        require_trusted(store, INDEX, found)
        new = old.model_copy(deep=True)
        change(new)
        if new == old and not _needs_signing(store, found):
            return Updated(old, changed=False)
        if lost := _first_lost(store, old, new):
            if store.find(INDEX) != found:
                continue  # gc came in between, and `change` should see what it did
            raise StoreAccessError(
                f"Version {lost.version} of {lost.name} is no longer whole in the store, so "
                "nothing was changed. Choose another version, or build it again."
            )
        new.generation, new.write_id = old.generation + 1, uuid.uuid4().hex
        new.published_at, new.reason = now(), reason
        if found:
            store.write(history_key(old.generation), found.data)
        try:
            store.commit(INDEX, _sealed(store, new), found.tag if found else None)
        except CommitConflictError:
            time.sleep(random.uniform(0, min(0.02 * (attempt + 1), 1)))
        except CommitUnknownError:
            current = read_index(store)
            same = (
                current
                if current.generation <= new.generation
                else read_generation(store, new.generation)
            )
            if same and same.write_id == new.write_id:
                return Updated(new, changed=True)
            unknowns += 1
            if unknowns >= _UNKNOWNS and current.generation == old.generation:
                raise
        else:
            return Updated(new, changed=True)
    raise StoreError(f"Other writers changed {INDEX} {_CONFLICTS} times in a row. Try again.")


def is_gone(store: Store, index: Index, prefix: str, files: list[File]) -> bool:
    """Read `index` first: gc retires a version in the index before it deletes any of its files."""
    return prefix in index.retired or bool(absent_files(store, prefix, files))


def _first_lost(store: Store, old: Index, new: Index) -> Entry | None:
    served = {entry.prefix for entry in old.models.values()}
    named = {entry.prefix for entry in old.entries()}
    arriving = [entry for entry in new.models.values() if entry.prefix not in served]
    arriving += [entry for entry in new.held.values() if entry.prefix not in named]
    return next((e for e in arriving if is_gone(store, old, e.prefix, e.files)), None)
