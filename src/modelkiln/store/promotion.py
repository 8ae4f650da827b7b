"""What operators decide: promoting, rejecting, holding and rolling back.

Each decision takes what the operator saw, and is refused if a run or a colleague came in between.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from modelkiln._util import spelling
from modelkiln._util.text import some
from modelkiln.errors import DecisionError, InputError
from modelkiln.store.base import Store
from modelkiln.store.gate import DEFAULT_GATE, Gate
from modelkiln.store.index import generations, read_generation
from modelkiln.store.recalls import Recaller, reinstate
from modelkiln.store.records import Author, Entry, Index
from modelkiln.store.releases import owner
from modelkiln.store.standing import Seen, Standing, require_as_seen, standing
from modelkiln.store.trust import read_head, read_trusted
from modelkiln.store.writer import Updated, update


def _look(index: Index, names: Iterable[str]) -> Seen:
    return {name: standing(index, name) for name in names}


def index_as_seen(store: Store, seen: Seen) -> Index:
    require_as_seen(index := read_head(store).index, seen)
    return index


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
        seen = standing(index, name)
        if version and version not in (seen.waiting or seen.served, seen.rolling):
            raise InputError(
                f"{version} is not the version that waits: {name} {seen}. Nothing was changed. "
                f"`kiln diff {name}` shows that one. To serve {version} all the same, run `kiln "
                f"rollback {name} --to {version}`."
            )
    return _look(index, wanted or known)


def release(index: Index, name: str, version: str | None, author: Author | None) -> None:
    """Serve the version that is held or rolling out, and let runs change the name again."""
    held, rollout = index.held.get(name), index.rollouts.pop(name, None)
    if held and held.version == version:
        index.models[name] = index.held.pop(name)
    elif rollout and rollout.entry.version == version:
        index.models[name] = rollout.entry
    if rollout and rollout.stopped and rollout.entry.version != version:
        Recaller(author, []).record(index, rollout.entry, "recalled", rollout.stopped)
    if version:
        reinstate(index, name, version)
    index.pinned = [other for other in index.pinned if other != name]
    index.kept = [other for other in index.kept if other != name]


def promote(
    store: Store, seen: Seen, author: Author | None = None, gate: Gate = DEFAULT_GATE
) -> Updated:
    """Release what waits, and let runs change these names again."""
    versions = {name: then.waiting for name, then in seen.items() if then.waiting}
    gate.check(store, index_as_seen(store, seen), versions)

    def change(index: Index) -> None:
        for name, then in seen.items():
            release(index, name, then.waiting, author)

    names = ", ".join(seen) if len(seen) <= 10 else f"{len(seen)} models"
    return decide(store, seen, change, f"promote {names or 'all'}", author)


def reject(store: Store, name: str, seen: Standing, author: Author | None = None) -> Updated:
    """Turn down the version that waits, so that no run offers it again."""
    if not seen.held:
        raise DecisionError(f"No version of {name} waits.", shell="`kiln list` shows what does.")
    rolling = seen.rolling == seen.held
    recaller = Recaller.of(store, read_head(store).index, author) if rolling else None

    def change(index: Index) -> None:
        index.rejected.setdefault(name, []).append(index.held.pop(name).version)
        if recaller:
            recaller.end_rollout(index, name)

    return decide(store, {name: seen}, change, f"reject {name} {seen.held}", author)


def hold(store: Store, name: str, seen: Standing, author: Author | None = None) -> Updated:
    """Go on serving what is served. New versions wait, until `promote`."""
    if not seen.served:
        raise DecisionError(f"{name} is not served.", shell="`kiln list` shows what is.")
    return decide(
        store, {name: seen}, lambda i: pin(i, name, rolled_back=False), f"hold {name}", author
    )


def _returning(past: Index, name: str | None, to: str | None) -> dict[str, Entry]:
    held = past.held.get(name or "")
    if name and held and held.version == to:
        return {name: held}
    return {key: entry for key, entry in past.models.items() if name in (None, key)}


def earlier(store: Store, current: Index, name: str | None, to: str | None) -> int:
    """The generation that a rollback returns to. Unasked, it passes over what was turned down."""
    served = {key: e.version for key, e in _returning(current, name, None).items()}

    def is_way_back(entry: Entry) -> bool:
        if current.role(entry.name, entry.version) in ("rejected", "recalled", "rolled back"):
            return False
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
        return differs and all(map(is_way_back, entries.values())) and not undone

    candidates: Iterable[Index | None] = generations(store, current, only=name)
    if to and to.isdecimal() and len(to) <= 10 and int(to) < current.generation:
        candidates = [read_generation(store, int(to), only=name)]
    for past in candidates:
        if past and is_wanted(past):
            return past.generation
    wanted = f"version or generation {to!r}" if to else "earlier version"
    unless = "" if to else ", other than any that was rejected, recalled or rolled back"
    raise DecisionError(
        f"The history has no {wanted} of {name or 'the index'}{unless}.",
        shell="`kiln history` shows what is kept, and --to takes any of it.",
        page="To serve a particular version, open it from the model's History.",
    )


def rollback(
    store: Store,
    name: str | None,
    to: str | None,
    author: Author | None = None,
    seen: Standing | None = None,
    gate: Gate = DEFAULT_GATE,
) -> Updated:
    """Serve an earlier version of one model, or of them all, until `promote`.

    Where a version is rolling out, the one that is served is the earlier one.
    """
    head = read_head(store)
    current = head.index
    if name and seen:
        require_as_seen(current, {name: seen})
    if to is None and (names := [key for key in current.live_rollouts if name in (None, key)]):
        returning, reason = current.models, f"recall the rollout of {some(names)}"
    else:
        past = read_trusted(store, head, earlier(store, current, name, to))
        returning = _returning(past, name, to)
        names = [name] if name else sorted({*current.models, *returning})
        reason = f"roll back {name or 'all'} to generation {past.generation}"
        versions = {key: entry.version for key, entry in returning.items()}
        replace(gate, named=to in versions.values()).check(store, current, versions)
    recaller = Recaller.of(store, current, author)

    def change(index: Index) -> None:
        for key in names:
            _serve(index, key, returning.get(key), recaller)

    return decide(store, _look(current, names), change, reason, author)


def _serve(index: Index, name: str, entry: Entry | None, recaller: Recaller) -> None:
    before, manifest = standing(index, name), owner(index, name)
    version = entry.version if entry else None
    pin(index, name, rolled_back=before.served != version or bool(before.rolling))
    if before.rollout:
        index.held.setdefault(name, before.rollout.entry)
        recaller.end_rollout(index, name)
    if before.served == version:
        return
    if before.waiting and before.waiting == version:
        del index.held[name]
    if leaving := index.models.pop(name, None):
        index.held.setdefault(name, leaving)
        recaller.record(index, leaving, "rolled back")
    if entry:
        index.models[name] = entry.model_copy(update={"manifest": manifest or entry.manifest})
        reinstate(index, name, entry.version)
