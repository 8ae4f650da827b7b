"""What a run may change in the index."""

from typing import Literal

from modelkiln.store.base import Store
from modelkiln.store.index import is_gone
from modelkiln.store.records import Entry, Index, Turn

Verdict = Literal["published", "held", "rejected", "superseded", "foreign", "gone"]


def owner(index: Index, name: str) -> str | None:
    entry = index.models.get(name) or index.held.get(name)
    return entry.manifest if entry else None


def _is_newer(entry: Entry | None, run: Turn) -> bool:
    return entry is not None and entry.turn > run


def offer(store: Store, index: Index, entry: Entry, *, hold: bool) -> Verdict:
    """Put a run's result into `index`, if it may go there."""
    name = entry.name
    current, held = index.models.get(name), index.held.get(name)
    if owner(index, name) not in (None, entry.manifest):
        return "foreign"
    run = entry.turn
    if current and current.version == entry.version:
        if held and not _is_newer(held, run):
            del index.held[name]  # the manifest has gone back to what is being served
        return "published"
    if entry.version in index.rejected.get(name, []):
        return "rejected"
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


def prune(index: Index, manifest: str, keep: set[str], run: Turn) -> list[str]:
    """Remove a manifest's entries that it no longer has."""
    gone = set()
    for section in (index.models, index.held):
        for name, entry in list(section.items()):
            if entry.manifest == manifest and name not in keep and not _is_newer(entry, run):
                del section[name]
                gone.add(name)
    index.pinned = [name for name in index.pinned if name not in gone]
    index.kept = [name for name in index.kept if name not in gone]
    return sorted(gone)
