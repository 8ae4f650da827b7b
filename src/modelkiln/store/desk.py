"""What operators decide: promoting, rejecting, holding and rolling back.

Each decision takes what the operator saw, and is refused if a run or a colleague came in between.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from modelkiln._util import spelling
from modelkiln._util.text import some
from modelkiln.errors import InputError, OvertakenError
from modelkiln.store.base import Store
from modelkiln.store.index import generations, read_generation
from modelkiln.store.records import Author, Entry, Index
from modelkiln.store.releases import owner
from modelkiln.store.trust import read_head, read_trusted
from modelkiln.store.writer import Updated, update


class Standing(NamedTuple):
    """All that a decision about one name depends on."""

    served: str | None
    held: str | None
    pinned: bool
    rolling: str | None = None

    @property
    def waiting(self) -> str | None:
        """What promoting releases."""
        return self.held or self.rolling

    def __str__(self) -> str:
        waits = f", and {self.held} waits" if self.held else ""
        waits += f", and {self.rolling} is rolling out" if self.rolling else ""
        return f"serves {self.served or 'nothing'}{' (pinned)' * self.pinned}{waits}"


Seen = Mapping[str, Standing]


def standing(index: Index, name: str) -> Standing:
    served, held = index.models.get(name), index.held.get(name)
    rollout = index.live_rollouts.get(name)
    return Standing(
        served.version if served else None,
        held.version if held else None,
        name in index.pinned,
        rollout.entry.version if rollout else None,
    )


def _look(index: Index, names: Iterable[str]) -> Seen:
    return {name: standing(index, name) for name in names}


def require_as_seen(index: Index, seen: Seen) -> None:
    for name, then in seen.items():
        if (now := standing(index, name)) != then:
            raise OvertakenError(
                f"{name} has changed since you looked: it now {now}. Nothing was changed. Look at "
                "it again."
            )


def decide(
    store: Store, seen: Seen, change: Callable[[Index], None], reason: str, author: Author | None
) -> Updated:
    def if_as_seen(index: Index) -> None:
        require_as_seen(index, seen)
        change(index)

    return update(store, if_as_seen, reason, author)


def pin(index: Index, name: str, *, rolled_back: bool) -> None:
    if rolled_back:
        index.kept = [other for other in index.kept if other != name]
    elif name not in index.pinned:
        index.kept = sorted({*index.kept, name})
    index.pinned = sorted({*index.pinned, name})


def waiting(index: Index, wanted: list[str], version: str | None = None) -> Seen:
    """What promoting these names, or all, would act on."""
    known = sorted({*index.held, *index.pinned})
    for name in wanted:
        if name not in known:
            hint = spelling.nearest(name, known) or " `kiln list` shows what is."
            raise InputError(f"{name} is neither held nor rolled back.{hint}")
        now = standing(index, name)
        if version and version not in (now.waiting or now.served, now.rolling):
            raise InputError(
                f"{version} is not the version that waits: {name} {now}. Nothing was changed. "
                f"`kiln diff {name}` shows that one. To serve {version} all the same, run `kiln "
                f"rollback {name} --to {version}`."
            )
    return _look(index, wanted or known)


def release(index: Index, name: str, version: str | None) -> None:
    """Serve the version that is held or rolling out, and let runs change the name again."""
    held, rollout = index.held.get(name), index.rollouts.pop(name, None)
    if held and held.version == version:
        index.models[name] = index.held.pop(name)
    elif rollout and rollout.entry.version == version:
        index.models[name] = rollout.entry
    index.pinned = [other for other in index.pinned if other != name]
    index.kept = [other for other in index.kept if other != name]


def promote(store: Store, seen: Seen, author: Author | None = None) -> Updated:
    """Release what waits, and let runs change these names again."""

    def change(index: Index) -> None:
        for name, then in seen.items():
            release(index, name, then.waiting)

    names = ", ".join(seen) if len(seen) <= 10 else f"{len(seen)} models"
    return decide(store, seen, change, f"promote {names or 'all'}", author)


def reject(store: Store, name: str, seen: Standing, author: Author | None = None) -> Updated:
    """Turn down the version that waits, so that no run offers it again."""
    if not seen.held:
        raise InputError(f"No version of {name} waits. `kiln list` shows what does.")

    def change(index: Index) -> None:
        index.rejected.setdefault(name, []).append(index.held.pop(name).version)
        if seen.rolling == seen.held:
            del index.rollouts[name]

    return decide(store, {name: seen}, change, f"reject {name} {seen.held}", author)


def hold(store: Store, name: str, seen: Standing, author: Author | None = None) -> Updated:
    """Go on serving what is served. New versions wait, until `promote`."""
    if not seen.served:
        raise InputError(f"{name} is not served. `kiln list` shows what is.")
    return decide(
        store, {name: seen}, lambda i: pin(i, name, rolled_back=False), f"hold {name}", author
    )


def _returning(past: Index, name: str | None, to: str | None) -> dict[str, Entry]:
    held = past.held.get(name or "")
    if name and held and held.version == to:
        return {name: held}
    return {key: entry for key, entry in past.models.items() if name in (None, key)}


def earlier(store: Store, current: Index, name: str | None, to: str | None) -> int:
    """The generation that a rollback returns to."""
    served = {key: e.version for key, e in _returning(current, name, None).items()}

    def is_older(entry: Entry) -> bool:
        newest = current.models.get(entry.name)
        return newest is None or entry.turn <= newest.turn

    def is_wanted(past: Index) -> bool:
        entries = _returning(past, name, to)
        if past.lost or (name and not entries):
            return False
        if to is not None:
            return to == str(past.generation) or (bool(name) and to == entries[str(name)].version)
        # Rolling back twice goes further back, not forward to what the first one undid.
        undone = entries.keys() & (current.held.keys() - current.models.keys())
        differs = {key: entry.version for key, entry in entries.items()} != served
        return differs and all(map(is_older, entries.values())) and not undone

    candidates: Iterable[Index | None] = generations(store, current, only=name)
    if to and to.isdecimal() and len(to) <= 10 and int(to) < current.generation:
        candidates = [read_generation(store, int(to), only=name)]
    for past in candidates:
        if past and is_wanted(past):
            return past.generation
    raise InputError(
        f"The history has no {f'version or generation {to!r}' if to else 'earlier version'} of "
        f"{name or 'the index'}. `kiln history` shows what is kept."
    )


def rollback(
    store: Store,
    name: str | None,
    to: str | None,
    author: Author | None = None,
    seen: Standing | None = None,
) -> Updated:
    """Serve an earlier version of one model, or of them all, until `promote`.

    Where a version is rolling out, the one that is served is the earlier one.
    """
    head = read_head(store)
    if to is None and (rolling := [key for key in head.index.live_rollouts if name in (None, key)]):
        return _recall(store, {name: seen} if name and seen else _look(head.index, rolling), author)
    past = read_trusted(store, head, earlier(store, head.index, name, to))
    returning = _returning(past, name, to)
    names = [name] if name else sorted({*head.index.models, *returning})

    def change(index: Index) -> None:
        for key in names:
            _serve(index, key, returning.get(key))

    looked = {name: seen} if name and seen else _look(head.index, names)
    reason = f"roll back {name or 'all'} to generation {past.generation}"
    return decide(store, looked, change, reason, author)


def _recall(store: Store, seen: Seen, author: Author | None) -> Updated:
    def change(index: Index) -> None:
        for name in seen:
            _serve(index, name, index.models.get(name))

    return decide(store, seen, change, f"recall the rollout of {some(list(seen))}", author)


def _serve(index: Index, name: str, entry: Entry | None) -> None:
    before, manifest = standing(index, name), owner(index, name)
    version = entry.version if entry else None
    pin(index, name, rolled_back=before.served != version or bool(before.rolling))
    if rollout := index.rollouts.pop(name, None):
        index.held.setdefault(name, rollout.entry)
    if before.served == version:
        return
    if before.waiting and before.waiting == version:
        del index.held[name]
    if leaving := index.models.pop(name, None):
        index.held.setdefault(name, leaving)
    if entry:
        index.models[name] = entry.model_copy(update={"manifest": manifest or entry.manifest})
        if entry.version in index.rejected.get(name, []):
            index.rejected[name].remove(entry.version)
