"""Chooses each token of an answer."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.runtime.model import require_finite

GREEDY = 1e-5
"""MLC's engine means "take the top token" by any temperature up to this."""


@dataclass(frozen=True)
class Sampling:
    """Each as OpenAI's API defines it."""

    temperature: float = 0
    top_p: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None


class Sampler:
    """For one answer. It has a generator of its own, so other requests cannot change its draws."""

    def __init__(self, how: Sampling) -> None:
        self._how = how
        self._random = np.random.default_rng(None if how.seed is None else how.seed % 2**64)
        self._seen: Counter[int] = Counter()

    def pick(self, logits: Array) -> int:
        require_finite(logits)
        how, scores = self._how, logits.astype(np.float64)
        if self._seen and (how.presence_penalty or how.frequency_penalty):
            counts = np.array(list(self._seen.values()))
            scores[list(self._seen)] -= how.presence_penalty + how.frequency_penalty * counts
        token = int(scores.argmax()) if how.temperature <= GREEDY else self._draw(scores)
        self._seen[token] += 1
        return token

    def _draw(self, scores: Array) -> int:
        probs, top_p = np.exp((scores - scores.max()) / self._how.temperature), self._how.top_p
        probs /= probs.sum()
        if top_p >= 1:
            return int(self._random.choice(len(probs), p=probs))
        # Tokens below this floor hold less than 1 - top_p together, so they need no sorting.
        ids = np.flatnonzero(probs >= min((1 - top_p) / len(probs), probs.max()))
        ids = ids[np.argsort(-probs[ids], kind="stable")]
        ids = ids[: np.searchsorted(probs[ids].cumsum(), top_p) + 1]
        return int(self._random.choice(ids, p=probs[ids] / probs[ids].sum()))
