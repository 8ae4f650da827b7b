"""Device memory in pages that sequences share, and copy before they write to one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from modelkiln._util.tensors import width
from modelkiln.libtvm import ffi
from modelkiln.runtime.engine.vm import Vm, view


class Tables(NamedTuple):
    """What a step's attention needs to find its keys in a pool: arrays of int32."""

    places: Any
    """Each new token's row among all the pages."""
    query_starts: Any
    page_starts: Any
    table: Any
    """Each sequence's pages from its first token on. Those that it has dropped are 0."""
    last_lengths: Any
    offsets: Any
    positions: Any


@dataclass
class Pages:
    """One sequence's pages in a pool, of which it has dropped the `first` ones."""

    first: int = 0
    held: list[int] = field(default_factory=list)

    @property
    def stop(self) -> int:
        return self.first + len(self.held)


class PagePool:
    """A page has a row in each of the tensors, whose other sizes are `shapes`."""

    def __init__(self, vm: Vm, count: int, shapes: Iterable[Sequence[int]], dtype: str) -> None:
        self._dtype, self._shapes = dtype, list(shapes)
        self.tensors = [vm.empty((count, *shape), dtype) for shape in self._shapes]
        self.free = list(reversed(range(count)))
        self._users = [0] * count

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def take(self) -> int:
        page = self.free.pop()
        self._users[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self.free.append(page)

    def copy(self, page: int) -> int:
        """Give up a shared page for a copy of it."""
        new = self.take()
        for tensor, shape in zip(self.tensors, self._shapes, strict=True):
            size = math.prod(shape) * width(self._dtype)
            rows = (view(tensor, shape, self._dtype, n * size) for n in (page, new))
            ffi.function("runtime.TVMTensorCopyFromTo")(*rows)
        self.release([page])
        return new
