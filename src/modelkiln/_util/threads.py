"""Work in threads that Ctrl-C does not wait for."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def in_threads(call: Callable[[A], B], items: Iterable[A], count: int) -> list[B]:
    """Map in daemon threads until the first error. A pool would wait for a stalled socket."""
    waiting = deque(enumerate(items))
    total = len(waiting)
    done: SimpleQueue[tuple[int, B] | BaseException] = SimpleQueue()

    def work() -> None:
        with suppress(IndexError):  # nothing is waiting
            while True:
                number, item = waiting.popleft()
                try:
                    done.put((number, call(item)))
                except BaseException as error:
                    done.put(error)
                    return

    results: dict[int, B] = {}
    try:
        for _ in range(min(count, total)):
            threading.Thread(target=work, daemon=True).start()
        while len(results) < total:
            if isinstance(outcome := done.get(), BaseException):
                raise outcome
            results[outcome[0]] = outcome[1]
    finally:
        waiting.clear()
    return [results[number] for number in range(total)]
