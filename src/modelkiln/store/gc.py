"""Deletes versions that nothing needs any more.

A version is first marked as retired in the index, by the same conditional write that every
publication and rollback uses. So either they come first and gc sees the version in use, or gc
comes first and they refuse it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from modelkiln.store import builds
from modelkiln.store.base import Listed, Store
from modelkiln.store.index import generations, history_key, read_index
from modelkiln.store.records import Index, Part, now
from modelkiln.store.writer import update


@dataclass
class Garbage:
    versions: dict[str, int] = field(default_factory=dict)
    """Each version's prefix, and its bytes."""
    records: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)


def _kept_generations(store: Store, current: Index, keep: int, cutoff: datetime) -> list[Index]:
    """The last `keep` that served something new, and any that was current since `cutoff`."""
    kept: list[Index] = []
    counted = 0
    for index in generations(store, current):
        replaced = kept[-1].published_at if kept else None
        counted += not kept or index.models != kept[-1].models
        if counted > keep and replaced and replaced < cutoff:
            break
        kept.append(index)
    return kept


def collect(store: Store, keep: int, grace: timedelta, *, dry_run: bool) -> Garbage:
    cutoff = now() - grace
    versions: dict[str, list[Listed]] = defaultdict(list)
    for item in store.scan("models/"):
        if item.key.count("/") == 3:
            versions[item.key.rpartition("/")[0] + "/"].append(item)
    garbage = Garbage()
    oldest_kept = 0

    def retire(index: Index) -> None:
        nonlocal oldest_kept
        kept = _kept_generations(store, index, keep, cutoff)
        oldest_kept = kept[-1].generation if kept else 0
        live = {entry.prefix for past in kept for entry in past.entries()}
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

    if dry_run:
        retire(read_index(store))
    else:
        update(store, retire, "gc")
    garbage.records = _stale_records(store, garbage, oldest_kept, cutoff)
    if not dry_run:
        store.delete(garbage.records)
        store.delete([item.key for prefix in garbage.versions for item in versions[prefix]])
    garbage.unfinished = store.clear_unfinished(cutoff, dry_run=dry_run)
    return garbage


def _stale_records(store: Store, garbage: Garbage, oldest_kept: int, cutoff: datetime) -> list[str]:
    def old(prefix: str) -> list[str]:
        return [item.key for item in store.scan(prefix) if item.modified < cutoff]

    stale = [key for key in old("history/") if key < history_key(oldest_kept)] + old("leases/")
    for key in old("builds/") + old("parts/"):
        record = builds.read_record(store, key, Part)
        if record and record.prefix in garbage.versions:
            stale.append(key)
    return stale
