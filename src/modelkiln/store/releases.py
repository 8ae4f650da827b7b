"""What a run may change in the index."""

from typing import Literal

from modelkiln.store.base import Store
from modelkiln.store.index import is_gone
from modelkiln.store.records import Entry, Index, Turn

Verdict = Literal["published", "held", "rejected", "superseded", "foreign", "gone"]


def versions(index: Index, name: str) -> list[Entry]:
    """A name's entries that are held, rolling out and served, in that order."""
    rollout = index.rollouts.get(name)
    found = index.held.get(name), rollout.entry if rollout else None, index.models.get(name)
    return [entry for entry in found if entry]


def owner(index: Index, name: str) -> str | None:
    found = versions(index, name)
    return found[-1].manifest if found else None


def hold_reason(index: Index, name: str, version: str | None, *, hold: bool) -> str | None:
    """Why operators have that version of a model wait, if they do. `hold` is KILN_HOLD."""
    if version and index.recall_of(name, version):
        return "it was recalled"
    if name in index.pinned:
        return "the model is pinned"
    return "KILN_HOLD is set" if hold else None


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
    waits = hold_reason(index, name, entry.version, hold=hold) is not None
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


def hand_over(index: Index, entry: Entry, former: str | None) -> None:
    """A manifest that was given a name keeps the versions that it published under its file's."""
    own = versions(index, entry.name)
    if any((found.manifest, found.version) == (former, entry.version) for found in own):
        for found in own:
            found.manifest = entry.manifest


def prunable(index: Index, manifest: str, keep: set[str], run: Turn) -> list[str]:
    """A manifest's names that it no longer has."""
    own = [entry for entry in index.entries() if entry.manifest == manifest]
    newer = {entry.name for entry in own if entry.turn > run}
    return sorted({entry.name for entry in own} - keep - newer)


def remove(index: Index, names: list[str]) -> None:
    for name in names:
        for section in (index.models, index.held, index.rejected, index.rollouts):
            section.pop(name, None)
    index.pinned = [name for name in index.pinned if name not in names]
    index.kept = [name for name in index.kept if name not in names]
