"""Deletes versions that nothing needs any more.

A version is first marked as retired in the index, by the same conditional write that every
publication and rollback uses. So either they come first and gc sees the version in use, or gc
comes first and they refuse it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from modelkiln.errors import DamagedIndexError, StoreAccessError
from modelkiln.store import builds, case_keys
from modelkiln.store.base import Listed, Store
from modelkiln.store.builds import Part
from modelkiln.store.index import (
    INDEX,
    REPAIR,
    generations,
    history_key,
    kept_generations,
    read_index,
)
from modelkiln.store.index_records import Author, Index
from modelkiln.store.records import now
from modelkiln.store.writer import update


@dataclass
class Garbage:
    versions: dict[str, int] = field(default_factory=dict)
    """Each version's prefix, and its bytes."""
    records: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    versioned: bool = False
    """Whether the bucket keeps what is deleted, so that deleting alone frees nothing."""


def _served(index: Index) -> set[str]:
    return {entry.prefix for entry in index.models.values()}


def _in_use(store: Store, current: Index, keep: int, cutoff: datetime) -> tuple[set[str], int]:
    """The versions of the generations that stay, and the oldest of those.

    They are the last `keep` that served something new, and any that was current since `cutoff`.
    """
    live: set[str] = set()
    later: Index | None = None
    counted = 0
    for index in generations(store, current):
        counted += not later or _served(index) != _served(later)
        if counted > keep and later and later.published_at and later.published_at < cutoff:
            return live, later.generation
        live |= {entry.prefix for entry in index.entries()}
        # A version has its own copy of its draft model, but later builds reuse that one's parts.
        live |= {entry.draft.prefix for entry in index.entries() if entry.draft}
        later = index
    kept = kept_generations(store)
    if gaps := set(range(min(kept, default=current.generation), current.generation)) - set(kept):
        raise DamagedIndexError(
            f"{store.address} has no {history_key(max(gaps))}, so what is in use before it "
            f"cannot be told. {REPAIR}"
        )
    return live, later.generation if later else 0


def collect(
    store: Store, keep: int, grace: timedelta, *, dry_run: bool, author: Author | None = None
) -> Garbage:
    cutoff = now() - grace
    versions: dict[str, list[Listed]] = defaultdict(list)
    for item in store.scan("models/"):
        if item.key.count("/") == 3:
            versions[item.key.rpartition("/")[0] + "/"].append(item)
    garbage = Garbage()
    oldest_kept, digests = 0, set[str]()

    def retire(index: Index) -> None:
        nonlocal oldest_kept
        if versions and not index.generation:
            raise StoreAccessError(
                f"{store.address} has no {INDEX}, so what is in use cannot be told. Nothing was "
                "deleted. Check --store, or publish with `kiln run` first."
            )
        live, oldest_kept = _in_use(store, index, keep, cutoff)
        digests.update(entry.cases.digest for entry in index.entries() if entry.cases)
        # Without its files, a run would build a rejected version again, and offer it as new.
        live |= {f"models/{name}/{v}/" for name, all_ in index.rejected.items() for v in all_[-1:]}
        leased = {item.key for item in store.scan("leases/") if item.modified >= cutoff}
        garbage.versions = {
            prefix: sum(item.size for item in items)
            for prefix, items in sorted(versions.items())
            if prefix in index.retired
            or not (
                prefix in live
                or builds.lease_key(prefix) in leased
                or any(i.modified >= cutoff for i in items)
            )
        }
        if garbage.versions:
            # Another gc may be at work on versions that this one has not seen.
            unfinished = {p for p in index.retired if any(store.scan(p))}
            index.retired = sorted({*garbage.versions, *unfinished})
            index.rejected = {
                name: [v for v in rejected if f"models/{name}/{v}/" not in garbage.versions]
                for name, rejected in index.rejected.items()
            }

    if dry_run:
        retire(read_index(store))
    else:
        update(store, retire, "gc", author)
    garbage.versioned = bool(versions) and store.is_versioned(INDEX)
    garbage.records = _stale_records(store, garbage, oldest_kept, cutoff)
    garbage.records += case_keys.stale(store.scan("builds/"), garbage.versions, digests, cutoff)
    if not dry_run:
        store.delete(garbage.records)
        store.delete([item.key for prefix in garbage.versions for item in versions[prefix]])
    garbage.unfinished = store.abort_incomplete_uploads(cutoff, dry_run=dry_run)
    return garbage


def _stale_records(store: Store, garbage: Garbage, oldest_kept: int, cutoff: datetime) -> list[str]:
    def old(prefix: str) -> list[str]:
        return [item.key for item in store.scan(prefix) if item.modified < cutoff]

    stale = [history_key(n) for n in kept_generations(store) if n < oldest_kept] + old("leases/")
    for key in old("builds/") + old("parts/"):
        record = None if case_keys.is_of_cases(key) else builds.read_record(store, key, Part)
        if record and record.prefix in garbage.versions:
            stale.append(key)
    return stale
