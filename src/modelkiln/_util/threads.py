"""Work in threads that Ctrl-C does not wait for."""

import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def in_threads(call: Callable[[A], B], items: Iterable[A], count: int) -> list[B]:
    """As a pool's `map`, but the first error ends it. A pool would wait for a stalled socket."""
    waiting = list(enumerate(items))[::-1]
    total, lock = len(waiting), threading.Lock()
    done: SimpleQueue[tuple[int, B] | BaseException] = SimpleQueue()

    def work() -> None:
        while True:
            with lock:
                if not waiting:
                    return
                number, item = waiting.pop()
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
        with lock:
            waiting.clear()
    return [results[number] for number in range(total)]
