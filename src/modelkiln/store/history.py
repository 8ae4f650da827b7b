"""What each generation of the index changed."""

from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from modelkiln.store.base import Store
from modelkiln.store.index import generations
from modelkiln.store.records import Entry, Index


@dataclass(frozen=True)
class Change:
    generation: int
    at: datetime | None
    reason: str
    versions: dict[str, Entry | None]
    """What each name that changed now serves. None is nothing."""


def changes(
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
