"""The cut-offs of sampling: which of the tokens each keeps, given their probabilities."""

import math
from collections.abc import Callable, Collection

import numpy as np

from modelkiln._util.tensors import Array

_TOP_H_CANDIDATES = 100


def _surprisal(probs: Array) -> Array:
    return np.asarray(-np.log(np.maximum(probs, np.finfo(probs.dtype).tiny)))


def _entropy(probs: Array) -> float:
    return float((probs * _surprisal(probs)).sum())


def _likeliest_first(probs: Array, among: Array) -> Array:
    return np.asarray(among[np.argsort(-probs[among], kind="stable")])


def _at_least(probs: Array, floor: float) -> Array:
    """The places of the probabilities that reach a floor. The likeliest is always among them."""
    return np.flatnonzero(probs >= min(floor, probs.max()))


def _top_k(probs: Array, count: int) -> Array:
    count = min(count, len(probs))
    return _at_least(probs, np.partition(probs, -count)[-count])


def _top_h(probs: Array, share: float) -> Array:
    best = _likeliest_first(probs, _top_k(probs, _TOP_H_CANDIDATES))[:_TOP_H_CANDIDATES]
    top = probs[best] / probs[best].sum()
    entropies = (top * _surprisal(top)).cumsum()
    return best[: max(1, np.count_nonzero(entropies <= share * entropies[-1]))]


def _top_p(probs: Array, mass: float) -> Array:
    # Tokens below this floor hold less than 1 - mass together, so they need no sorting.
    best = _likeliest_first(probs, _at_least(probs, (1 - mass) / len(probs)))
    return best[: np.searchsorted(probs[best].cumsum(), mass) + 1]


def _min_p(probs: Array, share: float) -> Array:
    return _at_least(probs, share * probs.max())


def _typical_p(probs: Array, mass: float) -> Array:
    distances = np.abs(_surprisal(probs) - _entropy(probs))
    order = np.argsort(distances)
    last = order[min(int(np.searchsorted(probs[order].cumsum(), mass)), len(order) - 1)]
    return np.flatnonzero(distances <= distances[last])


def _eta_cutoff(probs: Array, epsilon: float) -> Array:
    return _at_least(probs, min(epsilon, math.sqrt(epsilon) * math.exp(-_entropy(probs))))


CUTOFFS: dict[str, tuple[Callable[..., Array], Collection[float]]] = {
    "top_h": (_top_h, ()),
    "top_k": (_top_k, (0, -1)),
    "top_p": (_top_p, (1,)),
    "min_p": (_min_p, (0,)),
    "typical_p": (_typical_p, (1,)),
    "epsilon_cutoff": (_at_least, (0,)),
    "eta_cutoff": (_eta_cutoff, (0,)),
}
"""The cut-offs in order: what finds the tokens that each keeps, and the values that keep all."""
