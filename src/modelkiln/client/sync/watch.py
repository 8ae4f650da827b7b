"""Syncs again and again, and less often while that fails."""

import logging
import random
import time
from collections.abc import Callable
from typing import NoReturn

from modelkiln.errors import KilnError

log = logging.getLogger(__name__)
LONGEST_PAUSE = 1800
"""The limit of the back-off, in seconds, unless the interval itself is longer."""
_JITTER = 0.25


def watch(
    sync: Callable[[], bool], seconds: float, sleep: Callable[[float], object] = time.sleep
) -> NoReturn:
    """Call `sync` for ever, with jitter, and back off while it raises or returns False."""
    pause = seconds
    while True:
        try:
            well = sync()
        except (KilnError, OSError) as error:
            log.error("error: %s", error)
            well = False
        pause = seconds if well else min(2 * pause, max(seconds, LONGEST_PAUSE))
        sleep(pause * random.uniform(1 - _JITTER, 1 + _JITTER))
