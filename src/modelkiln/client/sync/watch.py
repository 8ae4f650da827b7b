"""Syncs again and again, and less often while that fails."""

import logging
import random
import time
from collections.abc import Callable
from typing import NoReturn

from modelkiln.errors import KilnError

log = logging.getLogger(__name__)
LONGEST_PAUSE = 1800
"""In seconds. A longer interval than this is simply kept."""
_JITTER = 0.25


def watch(
    sync: Callable[[], bool], seconds: float, sleep: Callable[[float], object] = time.sleep
) -> NoReturn:
    """`sync` says whether it had no trouble. The jitter keeps a fleet from asking all at once."""
    pause = seconds
    while True:
        try:
            well = sync()
        except (KilnError, OSError) as error:
            log.error("error: %s", error)
            well = False
        pause = seconds if well else min(2 * pause, max(seconds, LONGEST_PAUSE))
        sleep(pause * random.uniform(1 - _JITTER, 1 + _JITTER))
