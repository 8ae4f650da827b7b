"""Measures whether an embedder's new version may share a vector index with the served one."""

import math
import statistics
from collections.abc import Iterable
from itertools import combinations

from modelkiln._util.text import some
from modelkiln.store.base import Store
from modelkiln.store.pooling_records import POOLING_PROBE_FILE, Drift, PoolingProbe
from modelkiln.store.records import Version

MAX_DRIFT = 0.05
"""The default limit. Another library moves vectors by about 0.001, and 4-bit rounding by 0.25."""


def _probe(store: Store, version: Version) -> PoolingProbe | None:
    found = store.find(version.prefix + POOLING_PROBE_FILE)
    if not found or not version.has_file(POOLING_PROBE_FILE, found.data):
        return None
    return PoolingProbe.model_validate_json(found.data)


def _root_mean_square(pairs: Iterable[tuple[list[float], list[float]]]) -> float:
    return math.sqrt(statistics.fmean(math.dist(*pair) ** 2 for pair in pairs))


def measure_drift(store: Store, built: Version, served: Version, limit: float) -> Drift:
    """Compare two versions' probes. A cosine would not do: e5 gives any two texts 0.7 or more."""
    obstacle: str | None
    old, new, distance = _probe(store, served), _probe(store, built), None
    if not (old and new and old.texts == new.texts):
        obstacle = "their vectors cannot be compared"
    elif (before := len(old.results[0])) != (after := len(new.results[0])):
        obstacle = f"its vectors have {after} dimensions, and not {before}"
    else:
        spread = _root_mean_square(combinations(old.results, 2))
        distance = _root_mean_square(zip(old.results, new.results, strict=True)) / max(
            spread, 1e-12
        )
        changed = [name for name, text in old.prompts.items() if new.prompts.get(name, "") != text]
        changed += [n for n in ("query", "document") if n not in old.prompts and new.prompts.get(n)]
        obstacle = f"its prompt {some(changed)} has changed" if changed else None
        if distance > limit:
            obstacle = f"its vectors move by {distance:.0%} of the distance between unrelated texts"
    return Drift(version=served.version, distance=distance, obstacle=obstacle)
