"""Changes index.json, by conditional writes.

Every change goes through `update`, which keeps three promises: each file that the index names
exists, no other writer's change is lost, and each generation is kept in `history/` before it is
replaced.
"""

import json
import random
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from modelkiln.errors import CommitConflictError, CommitUnknownError, StoreAccessError, StoreError
from modelkiln.store import signing
from modelkiln.store.base import Snapshot, Store
from modelkiln.store.index import (
    INDEX,
    empty,
    history_key,
    is_gone,
    parse,
    read_generation,
    read_index,
)
from modelkiln.store.records import Entry, Index, Signature, now

_CONFLICTS = 200
_UNKNOWNS = 3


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
        old = parse(store, INDEX, found.data) if found else empty()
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


def _first_lost(store: Store, old: Index, new: Index) -> Entry | None:
    served = {entry.prefix for entry in old.models.values()}
    named = {entry.prefix for entry in old.entries()}
    arriving = [entry for entry in new.models.values() if entry.prefix not in served]
    arriving += [entry for entry in new.held.values() if entry.prefix not in named]
    return next((e for e in arriving if is_gone(store, old, e.prefix, e.files)), None)
