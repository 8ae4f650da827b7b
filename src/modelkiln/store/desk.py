"""What operators decide: promoting and rolling back."""

from modelkiln._util import spelling
from modelkiln.errors import InputError
from modelkiln.store.base import Store
from modelkiln.store.index import generations, read_index
from modelkiln.store.records import Entry, Index
from modelkiln.store.releases import is_newer
from modelkiln.store.trust import read_head, read_trusted
from modelkiln.store.writer import Updated, update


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
        return newest is None or not is_newer(entry, (newest.planned_from, newest.planned_at))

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
            return read_trusted(store, read_head(store), past.generation)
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
