"""Runs code that needs torch in a child process, so that a build's own never imports it."""

import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from modelkiln._util.isolate import isolated

T = TypeVar("T")


def with_torch(call: Callable[[], T], what: str) -> T:
    """Run `call` in a process of its own. It must import torch itself, as it runs."""
    return isolated(partial(_without_spinning, call), what)


def _without_spinning(call: Callable[[], T]) -> T:
    # Threads that spin while they wait make two builds on one machine many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    return call()
