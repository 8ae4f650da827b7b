"""Says how far calibration is and how long is left, and gives up on one that will be too late."""

import logging
from collections.abc import Mapping
from time import monotonic

from modelkiln._util.text import duration
from modelkiln.errors import KilnError

log = logging.getLogger(__name__)
_INTERVAL = 20
_SETTLED = 0.1
"""The share of the work, or of the limit, after which its pace is believed."""


class Progress:
    def __init__(self, label: str, work: Mapping[str, float], limit: float | None) -> None:
        """`work` is that of each phase, in any one unit, and `limit` the seconds for them all."""
        self._label, self._limit = label, limit
        self._shares = {phase: amount / sum(work.values()) for phase, amount in work.items()}
        self._done = 0.0
        self._start = self._said = monotonic()

    def advance(self, phase: str, share: float) -> None:
        self._done += self._shares[phase] * share
        now = monotonic()
        spent, limit = now - self._start, self._limit
        left = spent * max(1 / self._done - 1, 0)
        if limit and max(self._done, spent / limit) > _SETTLED and left > max(limit - spent, 1):
            raise KilnError(
                f"Calibrating would take {duration(spent + left)} at its pace here, and has "
                f"{duration(limit)}. Raise KILN_BUILD_TIMEOUT."
            )
        if now - self._said >= _INTERVAL:
            self._said = now
            log.info("%s: %s, %d%%, %s left", self._label, phase, 100 * self._done, duration(left))
