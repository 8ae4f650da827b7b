"""Times linear kernels against the memory's bandwidth, and checks them against the CPU's."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.kit.checks import require_close
from modelkiln.libtvm import ffi
from modelkiln.runtime.engine.vm import Vm, to_numpy

_PAST_CACHES = 2**28
"""Reading this many bytes in turn leaves none of them in a GPU's cache."""
_MOST_COPIES, _SECONDS = 32, 0.1


@dataclass(frozen=True)
class Layer:
    quantization: str
    name: str
    rows: int
    columns: int
    dtype: str
    """The dtype of the layer's input."""
    weights: list[tuple[str, Sequence[int]]]
    """The dtype and shape of each stored tensor."""

    @property
    def function(self) -> str:
        return f"{self.name}_{self.quantization}"

    @property
    def bytes(self) -> int:
        return sum(math.prod(shape) * np.dtype(dtype).itemsize for dtype, shape in self.weights)


@dataclass(frozen=True)
class Timed:
    decode_seconds: float
    prefill_seconds: float
    error: float


def _random(dtype: str, shape: Sequence[int]) -> Array:
    """Random values that repeat with a prime period, since drawing them all would be slow."""
    random, period = np.random.default_rng(len(shape)), 1_000_003
    if np.dtype(dtype).kind == "f":
        return np.resize(random.normal(0, 0.1, period).astype(dtype), shape)
    return np.resize(np.frombuffer(random.bytes(period * np.dtype(dtype).itemsize), dtype), shape)


def _seconds(vm: Vm, calls: Sequence[Callable[[], object]]) -> float:
    """The seconds of one call, from a run of calls that is long enough to time."""
    count = 1
    while True:
        vm.wait()
        start = time.perf_counter()
        for number in range(count):
            calls[number % len(calls)]()
        vm.wait()
        if (elapsed := time.perf_counter() - start) > _SECONDS:
            return elapsed / count
        count *= 4


def bandwidth(library: Path) -> float:
    """Bytes a second, read and written, in a copy from the GPU's memory to itself."""
    gpu = Vm(library, gpu=True, threads=1)
    pair = [gpu.empty([_PAST_CACHES], "uint8") for _ in range(2)]
    copy = ffi.function("runtime.TVMTensorCopyFromTo").bound(*pair)
    copy()
    return 2 * _PAST_CACHES / _seconds(gpu, [copy])


def time_layer(folder: Path, layer: Layer, prefill: int, threads: int) -> Timed:
    cpu, gpu = (Vm(folder / f"{n}.so", gpu=n == "cuda", threads=threads) for n in ("cpu", "cuda"))
    weights = [(_random(dtype, shape), dtype) for dtype, shape in layer.weights]
    x = _random(layer.dtype, (prefill, layer.columns))

    def bind(vm: Vm, inputs: Array, copies: list[list[Any]]) -> tuple[list[Any], Any]:
        given = vm.tensor(inputs, layer.dtype)
        out = vm.empty((len(inputs), layer.rows), "float32")
        calls = [vm[layer.function].bound(given, *tensors, out) for tensors in copies]
        calls[0]()
        return calls, out

    expected = to_numpy(bind(cpu, x[[0, -1]], [[cpu.tensor(*pair) for pair in weights]])[1])
    count = min(-(-_PAST_CACHES // layer.bytes), _MOST_COPIES)
    copies = [[gpu.tensor(*pair) for pair in weights] for _ in range(count)]
    seconds, errors = [], []
    for inputs, rows in ((x[:1], [0]), (x, [0, -1])):
        calls, out = bind(gpu, inputs, copies)
        what = f"{layer.function} of {len(inputs)} tokens, against the CPU's,"
        errors.append(require_close(what, to_numpy(out)[rows], expected[rows], 0.005))
        seconds.append(_seconds(gpu, calls))
    return Timed(seconds[0], seconds[1], max(errors))
