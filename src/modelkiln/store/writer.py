"""Changes index.json, by conditional writes.

Every change goes through `update`, which keeps three promises: each file that the index names
exists, no other writer's change is lost, and each generation is kept in `history/`.
"""

import json
import logging
import random
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import NonNegativeInt

from modelkiln.errors import CommitConflictError, CommitUnknownError, StoreAccessError, StoreError
from modelkiln.store import signing, trust
from modelkiln.store.base import Snapshot, Store
from modelkiln.store.index import INDEX, history_key, is_gone, read_generation, read_index
from modelkiln.store.index_records import Author, Index, Signature
from modelkiln.store.records import Entry, now
from modelkiln.store.wire import Record

log = logging.getLogger(__name__)
INTENT = "history/intent.json"
_CONFLICTS = 200
_UNKNOWNS = 3


class Intent(Record):
    """The generation that a writer is about to publish, so that `kiln repair` knows of it."""

    generation: NonNegativeInt
    reason: str


@dataclass(frozen=True)
class Updated:
    index: Index
    changed: bool


def touch(index: Index) -> None:
    """Have `update` write a generation, even if nothing else changes."""
    index.write_id = uuid.uuid4().hex


def seal(store: Store, index: Index, generation: int, reason: str, author: Author | None) -> bytes:
    """Make `index` that generation, signed if there is a key."""
    touch(index)
    index.generation, index.published_at, index.reason = generation, now(), reason
    index.author = author and author.model_copy(update={"write_id": index.write_id})
    return signed_bytes(store, index)


def signed_bytes(store: Store, index: Index) -> bytes:
    if path := store.key_files.signing:
        key = signing.private_key(path)
        value = signing.sign(json.loads(index.to_bytes()), key)
        index.signature = Signature(value=value, key_id=signing.key_id(key.public_key()))
    return index.to_bytes()


def stamp_changes(old: Index, new: Index, generation: int) -> None:
    """Note in `new` the names whose release state this generation changes."""
    names = {name for i in (old, new) for name in (*i.models, *i.held, *i.pinned, *i.rollouts)}
    pairs = [(old.state(name), new.state(name)) for name in names]
    changed = {a.name for a, b in pairs if (a.digest, a.rollout) != (b.digest, b.rollout)}
    earlier = {name: number for name, number in new.changed_in.items() if name in names}
    new.changed_in = earlier | dict.fromkeys(sorted(changed), generation)


def note_intent(store: Store, index: Index) -> None:
    store.write(INTENT, Intent(generation=index.generation, reason=index.reason).to_bytes())


def keep(store: Store, generation: int, data: bytes) -> None:
    """Copy a published generation into history/. If that fails, the next writer does it."""
    try:
        store.write(history_key(generation), data)
    except StoreError as error:
        log.warning("Generation %d is published, and not yet in history/. %s", generation, error)


def _needs_signing(store: Store, found: Snapshot | None) -> bool:
    path = store.key_files.signing
    if not (found and path):
        return False
    own = signing.private_key(path).public_key()
    return not signing.is_signed_by(json.loads(found.data), [own])


def update(
    store: Store, change: Callable[[Index], None], reason: str, author: Author | None = None
) -> Updated:
    """Apply `change` to the newest index. It may be called several times, on a fresh copy each."""
    unknowns = 0
    for attempt in range(_CONFLICTS):
        head = trust.read_head(store)
        found, old = head.found, head.index
        new = old.model_copy(deep=True)
        new.rollouts = new.live_rollouts
        change(new)
        same = new == old and not _needs_signing(store, found)
        lost = _first_lost(store, old, new)
        if (same or lost) and store.find(INDEX) != found:
            continue  # another writer came in between, and `change` should see what it did
        if lost:
            raise StoreAccessError(
                f"Version {lost.version} of {lost.name} is no longer whole in the store, so "
                "nothing was changed. Choose another version, or build it again."
            )
        if same:
            if found and old.generation not in head.kept:
                keep(store, old.generation, found.data)
            return Updated(old, changed=False)
        if found:
            store.write(history_key(old.generation), found.data)
        if store.key_files.signing:
            kept = sorted({*head.kept, old.generation})
            new.before_signing = trust.before_signing(store, old, kept)
        new.lost = False
        stamp_changes(old, new, old.generation + 1)
        data = seal(store, new, old.generation + 1, reason, author)
        if found:
            note_intent(store, new)
        try:
            store.commit(INDEX, data, found.tag if found else None)
        except CommitConflictError:
            time.sleep(random.uniform(0, min(0.02 * (attempt + 1), 1)))
            continue
        except CommitUnknownError:
            current = read_index(store)
            passed = current.generation > new.generation
            ours = read_generation(store, new.generation) if passed else current
            if not (ours and ours.write_id == new.write_id):
                unknowns += 1
                if unknowns >= _UNKNOWNS and current.generation == old.generation:
                    raise
                continue
        keep(store, new.generation, data)
        return Updated(new, changed=True)
    raise StoreError(f"Other writers changed {INDEX} {_CONFLICTS} times in a row. Try again.")


def _first_lost(store: Store, old: Index, new: Index) -> Entry | None:
    served = {entry.prefix for entry in old.models.values()}
    named = {entry.prefix for entry in old.entries()}
    arriving = [entry for entry in new.models.values() if entry.prefix not in served]
    arriving += [entry for entry in new.held.values() if entry.prefix not in named]
    arriving += [r.entry for name, r in new.rollouts.items() if name not in old.rollouts]
    return next((e for e in arriving if is_gone(store, old, e.prefix, e.files)), None)
