"""What each generation of the index changed. No more than two are in memory at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from modelkiln.errors import InputError
from modelkiln.store.base import Store
from modelkiln.store.index import empty, generations
from modelkiln.store.records import Author, Entry, Index, Rollout


class Event(NamedTuple):
    """What happened to a name, in a word or two, and to which version."""

    word: str
    entry: Entry | None = None
    terms: str = ""
    """A rollout's failure limit and canaries."""


@dataclass(frozen=True)
class Change:
    generation: int
    at: datetime | None
    reason: str
    author: Author | None
    versions: dict[str, Entry | None]
    """What each name that changed now serves. None is nothing."""
    held: dict[str, Entry]
    """The versions that began to wait."""
    rejected: dict[str, Entry]
    pinned: dict[str, bool]
    rollouts: dict[str, Rollout | None]
    """Those that began, changed or, with None, ended."""

    @property
    def names(self) -> list[str]:
        return sorted({*self.versions, *self.held, *self.rejected, *self.pinned, *self.rollouts})

    def events(self, name: str) -> Iterator[Event]:
        if name in self.versions:
            yield Event("served" if self.versions[name] else "removed", self.versions[name])
        for word, entries in (("held", self.held), ("rejected", self.rejected)):
            if name in entries:
                yield Event(word, entries[name])
        if rollout := self.rollouts.get(name):
            how = "stopped at" if rollout.stopped else "rolled out to"
            yield Event(f"{how} {rollout}", rollout.entry, rollout.terms)
        elif name in self.rollouts:
            yield Event("rollout ended")
        if name in self.pinned:
            yield Event("pinned" if self.pinned[name] else "unpinned")


def _version(entries: dict[str, Entry], name: str) -> str | None:
    return entries[name].version if name in entries else None


def changes(store: Store, newest: Index, name: str | None = None) -> Iterator[Change]:
    """One for each generation, newest first. Given a name, they tell only of that."""
    for index, before in pairwise(chain(generations(store, newest, only=name), [empty()])):
        named = {*index.models, *index.held, *index.pinned, *before.models, *before.held}
        names = [name] if name else sorted({*named, *before.pinned})
        rolling, rolled = index.live_rollouts, before.live_rollouts
        yield Change(
            index.generation,
            index.published_at,
            index.reason,
            index.written_by,
            versions={
                key: index.models.get(key)
                for key in names
                if _version(index.models, key) != _version(before.models, key)
            },
            held={
                key: index.held[key]
                for key in names
                if _version(index.held, key) not in (None, _version(before.held, key))
            },
            rejected={
                key: before.held[key]
                for key in names
                if _version(before.held, key) in index.rejected.get(key, [])
                and _version(before.held, key) != _version(index.held, key)
            },
            pinned={
                key: key in index.pinned
                for key in names
                if (key in index.pinned) != (key in before.pinned)
            },
            rollouts={
                key: rolling.get(key) for key in names if rolling.get(key) != rolled.get(key)
            },
        )


def find_version(
    store: Store, newest: Index, name: str, version: str, public_key: Path | None = None
) -> Entry:
    """One that is served or held, or ever was."""
    return locate_version(store, newest, name, version, public_key)[1]


def locate_version(
    store: Store, newest: Index, name: str, version: str, public_key: Path | None
) -> tuple[Index, Entry]:
    """With the last generation that has it."""
    for past in generations(store, newest, public_key, only=name):
        for entry in past.entries():
            if (entry.name, entry.version) == (name, version):
                return past, entry
    raise InputError(
        f"{name} has no version {version!r}. `kiln history {name}` and the model's page list them."
    )
