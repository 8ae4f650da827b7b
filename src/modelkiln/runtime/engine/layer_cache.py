"""What sequences keep outside TVM's KV cache: their windows' keys, and their recurrent states.

Neither can go back to any earlier token, as keys that are all kept can. So a sequence is forked
from a checkpoint, and only its last few tokens can be taken back.
"""

from collections.abc import Hashable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from modelkiln.errors import KilnError
from modelkiln.runtime.engine.cache_sizes import CHECKPOINTS, PAGE, REVOCABLE, pages_of, pool_pages
from modelkiln.runtime.engine.page_pool import PagePool, Pages, Tables
from modelkiln.runtime.engine.vm import Vm, address_of, view

_ALIGNED = 16
"""Each table begins at a multiple of this many int32."""


class Span(NamedTuple):
    """A sequence in a step, as recurrent kernels are told of it. `ops/recurrent` has the rest."""

    address: Any
    row: Any
    """Its first token's row in the step."""
    start: Any
    stop: Any
    """The positions of its first token, and of the one after its last."""
    settled: Any
    settles: Any
    """The shortest that it could be made before the step, and after it."""


@dataclass
class _Held:
    """What a sequence or a checkpoint has."""

    pages: list[Pages]
    """Those in each pool. A recurrent state is one page of the last."""
    length: int = 0
    settled: int = 0
    lasting: bool = False


class LayerCache:
    def __init__(
        self, vm: Vm, layout: Mapping[str, Any], sequences: int, capacity: int, chunk: int
    ) -> None:
        """`layout` is the `state` in a library's metadata."""
        self._vm, self._state_bytes = vm, layout["bytes"]
        self._windows: list[int | None] = [window for window, _ in layout["pools"]]
        self._pools = [
            PagePool(
                vm,
                pool_pages(window, sequences, capacity, chunk),
                [(2, heads, PAGE, width) for heads, width in layers],
                layout["dtype"],
            )
            for window, layers in layout["pools"]
        ]
        self._pages = [tensor for pool in self._pools for tensor in pool.tensors]
        if self._state_bytes:
            self._pools.append(
                PagePool(vm, sequences + CHECKPOINTS, [[self._state_bytes]], "uint8")
            )
            self._address = address_of(self._pools[-1].tensors[0])
        self._spans = vm.empty([sequences, len(Span._fields)], "int64")
        ints = 2 * chunk + sequences * (pages_of(capacity) + 5) + 2 * len(Tables._fields) * _ALIGNED
        self._rooms = [vm.empty([ints], "int32") for _ in self._windows]
        self._live: dict[int, _Held] = {}
        self._saved: dict[Hashable, _Held] = {}
        """The checkpoints, the least recently used first."""

    def step(self, lengths: Mapping[int, int], *, tentative: bool) -> list[Any]:
        """Add some tokens to each sequence, and give a library's `state` for that step.

        The last tokens of a `tentative` step can be taken back out of a recurrent state.
        """
        new = [self._live.setdefault(sequence, self._empty()) for sequence in lengths]
        steps = list(zip(new, lengths.values(), strict=True))
        state = [self._recurrent(steps, tentative)] if self._state_bytes else []
        for number in range(len(self._windows)):
            state += self._tables(number, steps)
        for own, count in steps:
            own.length += count
            self._slide(own)
        return [*state, *self._pages]

    def _empty(self) -> _Held:
        return _Held([Pages() for _ in self._pools])

    def _first_page(self, number: int, length: int) -> int:
        """The first page of a pool that the token after `length` others sees."""
        return max(length - (self._windows[number] or length + 1) + 1, 0) // PAGE

    def _slide(self, own: _Held) -> None:
        """Release the pages that have left their window, which only a later step can reuse."""
        for number, pages in enumerate(own.pages[: len(self._windows)]):
            count = max(self._first_page(number, own.length - REVOCABLE) - pages.first, 0)
            self._pools[number].release(pages.held[:count])
            pages.first, pages.held = pages.first + count, pages.held[count:]

    def _recurrent(self, steps: list[tuple[_Held, int]], tentative: bool) -> Any:
        spans, row = [], 0
        for own, count in steps:
            self._extend(self._pools[-1], own.pages[-1], 1, writes_last=True)
            stop = own.length + count
            settles = max(own.settled, stop - REVOCABLE) if tentative else stop
            address = self._address + own.pages[-1].held[0] * self._state_bytes
            spans.append(Span(address, row, own.length, stop, own.settled, settles))
            row, own.settled = row + count, settles
        return self._vm.tensor(spans, "int64", self._spans)

    def _tables(self, number: int, steps: list[tuple[_Held, int]]) -> list[Any]:
        tables, positions = [], [np.arange(own.length, own.length + n) for own, n in steps]
        for own, count in steps:
            pages, needed = own.pages[number], pages_of(own.length + count)
            self._extend(self._pools[number], pages, needed, writes_last=bool(own.length % PAGE))
            tables.append(np.concatenate([np.zeros(pages.first, int), pages.held]))
        pairs = zip(tables, positions, strict=True)
        arrays = Tables(
            places=np.concatenate([table[at // PAGE] * PAGE + at % PAGE for table, at in pairs]),
            query_starts=[0, *accumulate(map(len, positions))],
            page_starts=[0, *accumulate(map(len, tables))],
            table=np.concatenate(tables),
            last_lengths=[at[-1] % PAGE + 1 for at in positions],
            offsets=[0] * len(steps),
            positions=np.concatenate(positions),
        )
        # One copy takes them all to the device.
        *starts, end = 0, *accumulate(-(-len(a) // _ALIGNED) * _ALIGNED for a in arrays)
        packed, room = np.zeros(end, np.int32), self._rooms[number]
        for start, array in zip(starts, arrays, strict=True):
            packed[start : start + len(array)] = array
        self._vm.tensor(packed, "int32", room)
        return [view(room, [len(a)], "int32", 4 * n) for n, a in zip(starts, arrays, strict=True)]

    def _extend(self, pool: PagePool, pages: Pages, stop: int, *, writes_last: bool) -> None:
        """Give a sequence its pages up to `stop`, and its own copy of one that it will write."""
        while writes_last and pages.held and pool.is_shared(pages.held[-1]):
            if pool.free:
                pages.held[-1] = pool.copy(pages.held[-1])
            else:
                self._evict()
        while pages.stop < stop:
            if pool.free:
                pages.held.append(pool.take())
            else:
                self._evict()

    def _evict(self) -> None:
        if not self._saved:
            raise KilnError("The model was loaded for fewer sequences or tokens than it is given.")
        self._release(self._saved.pop(min(self._saved, key=lambda key: self._saved[key].lasting)))

    def _release(self, own: _Held) -> None:
        for pool, pages in zip(self._pools, own.pages, strict=True):
            pool.release(pages.held)

    def _shared(self, own: _Held) -> _Held:
        for pool, pages in zip(self._pools, own.pages, strict=True):
            pool.share(pages.held)
        return deepcopy(own)

    def save(self, sequence: int, key: Hashable, *, lasting: bool) -> None:
        """Make a checkpoint. When room is short, those that are not `lasting` go first."""
        own = self._saved.pop(key, None) or self._shared(self._live[sequence])
        own.lasting = lasting
        self._saved[key] = own

    @property
    def checkpoints(self) -> set[Hashable]:
        return set(self._saved)

    def restore(self, sequence: int, key: Hashable) -> None:
        """Begin a sequence from a checkpoint."""
        self._live[sequence] = self._shared(self._saved[key])

    def can_pop(self, sequence: int, count: int) -> bool:
        own = self._live[sequence]
        length, pools = own.length - count, range(len(self._windows))
        sees_enough = all(own.pages[n].first <= self._first_page(n, length) for n in pools)
        return sees_enough and length >= own.settled

    def pop(self, sequence: int, count: int) -> None:
        if not self.can_pop(sequence, count):
            raise KilnError(f"A sequence's state cannot go back by {count} tokens. Report it.")
        own = self._live[sequence]
        own.length -= count
        for pool, pages in zip(self._pools[: len(self._windows)], own.pages, strict=False):
            kept = pages_of(own.length) - pages.first
            pool.release(pages.held[kept:])
            del pages.held[kept:]

    def remove(self, sequence: int) -> None:
        if own := self._live.pop(sequence, None):
            self._release(own)
