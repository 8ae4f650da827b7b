"""What decides which version consumers get: publishing, holding, promoting and rolling back."""

from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Literal

from modelkiln._util import spelling
from modelkiln.errors import InputError
from modelkiln.store.base import Store
from modelkiln.store.index import (
    Updated,
    generations,
    history_key,
    is_gone,
    read_index,
    require_trusted,
    update,
)
from modelkiln.store.records import Entry, Index

Verdict = Literal["published", "held", "superseded", "foreign", "gone"]


def owner(index: Index, name: str) -> str | None:
    entry = index.models.get(name) or index.held.get(name)
    return entry.manifest if entry else None


def _is_newer(entry: Entry | None, run: tuple[int, datetime]) -> bool:
    return entry is not None and (entry.planned_from, entry.planned_at) > run


def offer(store: Store, index: Index, entry: Entry, *, hold: bool) -> Verdict:
    """Put a run's result into `index`, if it may go there."""
    name = entry.name
    current, held = index.models.get(name), index.held.get(name)
    if owner(index, name) not in (None, entry.manifest):
        return "foreign"
    run = (entry.planned_from, entry.planned_at)
    if current and current.version == entry.version:
        if held and not _is_newer(held, run):
            del index.held[name]  # the manifest has gone back to what is being served
        return "published"
    waits = hold or name in index.pinned
    if held and held.version == entry.version and waits:
        return "held"
    if _is_newer(current, run) or _is_newer(held, run):
        return "superseded"
    if is_gone(store, index, entry.prefix, entry.files):
        return "gone"
    if waits:
        index.held[name] = entry
        return "held"
    index.models[name] = entry
    index.held.pop(name, None)
    return "published"


def prune(index: Index, manifest: str, keep: set[str], run: tuple[int, datetime]) -> list[str]:
    """Remove a manifest's entries that it no longer has."""
    gone = set()
    for section in (index.models, index.held):
        for name, entry in list(section.items()):
            if entry.manifest == manifest and name not in keep and not _is_newer(entry, run):
                del section[name]
                gone.add(name)
    index.pinned = [name for name in index.pinned if name not in gone]
    return sorted(gone)


def promote(store: Store, wanted: list[str]) -> tuple[Updated, list[str]]:
    """Release held versions and rollbacks: the named ones, or all. Also returns their names."""
    before = read_index(store)
    waiting = sorted({*before.held, *before.pinned})
    for name in wanted:
        if name not in waiting:
            hint = spelling.nearest(name, waiting) or " `kiln list` shows what is."
            raise InputError(f"{name} is neither held nor rolled back.{hint}")
    chosen = wanted or waiting

    def change(index: Index) -> None:
        for name in chosen:
            # A version that arrived since the operator looked goes on waiting.
            if name in index.held and index.held[name] == before.held.get(name):
                index.models[name] = index.held.pop(name)
        index.pinned = [name for name in index.pinned if name not in chosen]

    return update(store, change, f"promote {', '.join(wanted) or 'all'}"), chosen


def _earlier(store: Store, current: Index, name: str | None, to: str | None) -> Index:
    """The generation that a rollback returns to."""

    def served(index: Index) -> dict[str, Entry]:
        return {key: entry for key, entry in index.models.items() if name in (None, key)}

    def is_older(entry: Entry) -> bool:
        newest = current.models.get(entry.name)
        return newest is None or not _is_newer(entry, (newest.planned_from, newest.planned_at))

    for past in generations(store, current):
        entries = served(past)
        if to is None:
            # Rolling back twice goes further back, not forward to what the first one undid.
            undone = entries.keys() & (current.held.keys() - current.models.keys())
            found = (
                entries != served(current) and all(map(is_older, entries.values())) and not undone
            )
        else:
            found = to == str(past.generation) or (name in entries and to == entries[name].version)
        if found and (entries or name is None):
            if past is not current:
                require_trusted(
                    store, history_key(past.generation), store.read(history_key(past.generation))
                )
            return past
    raise InputError(
        f"The history has no {f'version or generation {to!r}' if to else 'earlier version'} of "
        f"{name or 'the index'}. `kiln history` shows what is kept."
    )


def rollback(store: Store, name: str | None, to: str | None) -> Updated:
    """Serve an earlier version of one model, or of them all, until `promote`."""
    past = _earlier(store, read_index(store), name, to)

    def change(index: Index) -> None:
        for key in [name] if name else sorted({*index.models, *past.models}):
            leaving, returning = index.models.get(key), past.models.get(key)
            if leaving == returning:
                continue
            if leaving:
                index.held.setdefault(key, leaving)
                del index.models[key]
            if returning:
                index.models[key] = returning
                if key in index.held and index.held[key].version == returning.version:
                    del index.held[key]
            index.pinned = sorted({*index.pinned, key})

    return update(store, change, f"roll back {name or 'all'} to generation {past.generation}")


@dataclass(frozen=True)
class Change:
    generation: int
    at: datetime | None
    reason: str
    versions: dict[str, Entry | None]
    """What each name that changed now serves. None is nothing."""


def history(
    store: Store, current: Index, name: str | None = None, depth: int | None = None
) -> list[Change]:
    kept = list(islice(generations(store, current), depth))
    changes = []
    for index, before in zip(kept, [*(past.models for past in kept[1:]), {}], strict=False):
        keys = [name] if name else sorted({*index.models, *before})
        versions = {k: index.models.get(k) for k in keys if index.models.get(k) != before.get(k)}
        if versions or not name:
            changes.append(Change(index.generation, index.published_at, index.reason, versions))
    return changes
