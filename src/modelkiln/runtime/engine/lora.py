"""LoRA adapters: their file, and how a library finds each token's in memory.

A library is given an address for each token, so it fixes neither the number of adapters nor their
ranks. At that address is a table with two int32 for each module: where its matrices begin, in
eights of float16, and their rank. There lie A, B and A's bias, with the rank and the rows of B
filled up with zeros to a multiple of eight. On a CPU, each eight rows of B are transposed, so that
they lie in a vector's lanes.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.libtvm import ffi
from modelkiln.runtime.engine.vm import Vm, address_of
from modelkiln.targets import MAX_RANK, adapter_weights_file

STEP = 8
Shapes = Sequence[Sequence[int]]
"""The rows and columns of each module that an adapter may change, in the library's order."""


@dataclass(frozen=True)
class LowRank:
    """What an adapter adds to one module's output: b @ (a @ x + bias). Its scale is in `b`."""

    a: Array
    b: Array
    bias: Array

    @property
    def rank(self) -> int:
        return len(self.a)


def save_adapter(path: Path, modules: Sequence[LowRank | None]) -> None:
    """Write each module's rank, and all their values in float16."""
    values = [part.ravel() for own in modules if own for part in (own.a, own.b, own.bias)]
    ranks = np.array([own.rank if own else 0 for own in modules], np.int32)
    np.savez(path, ranks=ranks, values=np.concatenate(values, dtype=np.float16))


def _read(path: Path, shapes: Shapes) -> Iterator[LowRank | None]:
    """Each module's term in turn. Freeing a whole adapter's array would leave the heap larger."""
    with np.load(path) as stored, stored.zip.open("values.npy") as values:
        ranks = stored["ranks"].tolist()
        np.lib.format.read_magic(values)
        (length,), *_ = np.lib.format.read_array_header_1_0(values)
        sizes = [rank * (sum(shape) + 1) for rank, shape in zip(ranks, shapes, strict=False)]
        if (len(ranks), length) != (len(shapes), sum(sizes)) or max(ranks) > MAX_RANK:
            raise CheckError(f"{path} does not fit the library. They are from different builds.")
        for rank, size, (_, columns) in zip(ranks, sizes, shapes, strict=True):
            own = np.frombuffer(values.read(2 * size), np.float16)
            a, b, bias = np.split(own, [rank * columns, size - rank])
            yield LowRank(a.reshape(rank, -1), b.reshape(-1, rank), bias) if rank else None


def read_adapter(path: Path, shapes: Shapes) -> list[LowRank | None]:
    return list(_read(path, shapes))


def _padded(count: int, step: int = STEP) -> int:
    return -(-count // step) * step


def _starts(ranks: Iterable[int], shapes: Shapes) -> Array:
    """Where each module begins in memory, in float16, and where the last one ends."""
    sizes = (
        _padded(rank) * (columns + _padded(rows) + 1)
        for rank, (rows, columns) in zip(ranks, shapes, strict=True)
    )
    return np.cumsum([_padded(4 * len(shapes), 32), *sizes])


def loaded_bytes(ranks: Iterable[int], shapes: Shapes) -> int:
    """The memory that an adapter with these ranks is served in."""
    return 2 * int(_starts(ranks, shapes)[-1])


def _laid_out(own: LowRank, *, gpu: bool) -> Array:
    more_ranks, more_rows = (_padded(count) - count for count in (own.rank, len(own.b)))
    a = np.pad(own.a, [(0, more_ranks), (0, 0)])
    b = np.pad(own.b, [(0, more_rows), (0, more_ranks)])
    if not gpu:
        b = b.reshape(-1, STEP, len(a)).swapaxes(1, 2)
    return np.concatenate([a.ravel(), b.ravel(), np.pad(own.bias, (0, more_ranks))])


def _load(vm: Vm, path: Path, shapes: Shapes) -> Any:
    ranks = [_padded(own.rank) if own else 0 for own in _read(path, shapes)]
    *starts, end = _starts(ranks, shapes).tolist()
    memory = vm.empty([end], "float16")
    vm.tensor(
        [(start // STEP, rank) for start, rank in zip(starts, ranks, strict=True)], "int32", memory
    )
    for own, start in zip(_read(path, shapes), starts, strict=True):
        if own:
            vm.tensor(_laid_out(own, gpu=vm.device == ffi.GPU), "float16", memory, 2 * start)
    return memory


class Adapters:
    """A folder's adapters, in a device's memory."""

    def __init__(
        self, vm: Vm, metadata: Mapping[str, Any], folder: Path, names: Collection[str]
    ) -> None:
        if "lora" not in metadata:
            raise CheckError(f"The library takes no adapters, and {folder} has some. Pull again.")
        self._vm, shapes = vm, metadata["lora"]["modules"]
        self._tensors = [_load(vm, folder / adapter_weights_file(name), shapes) for name in names]
        self._addresses = {None: 0} | dict(zip(names, map(address_of, self._tensors), strict=True))
        # A CUDA graph keeps the tensors that it first ran with, so these last.
        self._chosen = [vm.empty([metadata["lora"]["tokens"]], "int64") for _ in range(2)]
        self._last: list[list[int]] = [[], []]

    def arguments(self, names: Sequence[str | None], rows: Iterable[int]) -> list[Any]:
        """A library's arguments for each token's adapter, and for those of the logits' `rows`."""
        of_tokens = [self._addresses[name] for name in names]
        for number, wanted in enumerate([of_tokens, [of_tokens[row] for row in rows]]):
            if wanted != self._last[number]:
                self._vm.tensor(wanted, "int64", self._chosen[number])
                self._last[number] = wanted
        return self._chosen
