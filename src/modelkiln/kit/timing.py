"""Times kernels at full size, and checks them against the CPU's."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.kit.attention import Heads
from modelkiln.kit.tolerance import require_close
from modelkiln.libtvm import ffi
from modelkiln.runtime.engine.draws import SAMPLER, Draw, GpuSampler
from modelkiln.runtime.engine.vm import Vm, to_numpy

_PAST_CACHES = 2**28
"""Reading this many bytes in turn leaves none of them in a GPU's cache."""
_MOST_COPIES, _SECONDS = 32, 0.05
VERIFIED = 8
"""The tokens of a step with the longest draft."""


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
class Kernels:
    """What a kit times."""

    linears: list[Layer]
    attentions: list[Heads]
    contexts: list[int]
    """The lengths at which attention is decoded. The middle one is also verified and prefilled."""
    vocab_size: int

    @classmethod
    def load(cls, fields: dict[str, Any]) -> "Kernels":
        linears = [Layer(**each) for each in fields["linears"]]
        attentions = [Heads(**each) for each in fields["attentions"]]
        return cls(linears, attentions, fields["contexts"], fields["vocab_size"])


@dataclass(frozen=True)
class Timed:
    kernel: str
    work: str
    seconds: float
    bytes: int
    """What the kernel must read."""
    operations: int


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


def _both(folder: Path, threads: int) -> list[Vm]:
    return [Vm(folder / f"{n}.so", gpu=n == "cuda", threads=threads) for n in ("cpu", "cuda")]


def _copies(size: int) -> int:
    """How many copies of some bytes must take turns to stay out of the GPU's cache."""
    return min(-(-_PAST_CACHES // size), _MOST_COPIES)


def time_layer(folder: Path, layer: Layer, prefill: int, threads: int) -> list[Timed]:
    cpu, gpu = _both(folder, threads)
    weights = [(_random(dtype, shape), dtype) for dtype, shape in layer.weights]
    x, timed = _random(layer.dtype, (max(prefill, VERIFIED), layer.columns)), []

    def bind(vm: Vm, inputs: Array, copies: list[list[Any]]) -> tuple[list[Any], Any]:
        given = vm.tensor(inputs, layer.dtype)
        out = vm.empty((len(inputs), layer.rows), "float32")
        calls = [vm[layer.function].bound(given, *tensors, out) for tensors in copies]
        calls[0]()
        return calls, out

    counts = [1, VERIFIED, prefill]
    lasts = x[np.array(counts) - 1]
    expected = to_numpy(bind(cpu, lasts, [[cpu.tensor(*pair) for pair in weights]])[1])
    copies = [[gpu.tensor(*pair) for pair in weights] for _ in range(_copies(layer.bytes))]
    for count, last in zip(counts, expected, strict=True):
        calls, out = bind(gpu, x[:count], copies)
        what = f"{layer.function} of {count} tokens, against the CPU's,"
        require_close(what, to_numpy(out)[[0, -1]], np.array([expected[0], last]), 0.005)
        operations = 2 * count * layer.rows * layer.columns
        work = f"{count} by {layer.rows} x {layer.columns}"
        timed.append(Timed(layer.function, work, _seconds(gpu, calls), layer.bytes, operations))
    return timed


def time_attention(
    folder: Path, heads: Heads, contexts: list[int], prefill: int, threads: int
) -> list[Timed]:
    cpu, gpu = _both(folder, threads)

    def bind(vm: Vm, function: str, arguments: list[Any]) -> tuple[Any, Any]:
        made = {n: vm.tensor(a, str(a.dtype)) for n, a in enumerate(arguments) if np.ndim(a)}
        call = vm[function].bound(*(made.get(n, a) for n, a in enumerate(arguments)))
        return call, list(made.values())[-2]

    middle, timed = contexts[len(contexts) // 2], []
    for kind, queries, keys in [
        *(("decode", 1, context) for context in contexts),
        ("prefill", VERIFIED, middle),
        ("prefill", prefill, middle + prefill),
        ("fresh", prefill, prefill),
    ]:
        function, arguments = heads.function(kind), heads.arguments(kind, [(queries, keys)])
        seen = np.minimum(np.arange(keys - queries, keys) + 1, heads.window or keys)
        size = 2 * int(seen[-1]) * heads.kv_heads * heads.width * np.dtype(heads.dtype).itemsize
        copies = _copies(size) if queries <= VERIFIED else 1
        bound = [bind(vm, function, arguments) for vm in [cpu, *[gpu] * copies]]
        for call, _ in bound[:2]:
            call()
        expected, got = (to_numpy(out).astype(np.float32) for _, out in bound[:2])
        work = f"{queries} of {keys} tokens"
        require_close(f"{function} of {work}, against the CPU's,", got, expected, 0.005)
        seconds = _seconds(gpu, [call for call, _ in bound[1:]])
        operations = 4 * int(seen.sum()) * heads.heads * heads.width
        timed.append(Timed(function, work, seconds, size, operations))
    return timed


def time_sampler(folder: Path, vocab_size: int) -> list[Timed]:
    """Times draws as the engine makes them, with their copies to the GPU and back."""
    gpu = Vm(folder / "cuda.so", gpu=True, threads=1)
    logits = np.random.default_rng(0).normal(0, 3, (1, vocab_size))
    sample = partial(GpuSampler(gpu).sample, gpu.tensor(logits, "float32"))
    timed, ranked = [], np.argsort(-logits[0]).tolist()
    for work, draw, among in [
        ("greedy", Draw(), 1),
        ("top_k 40, top_p 0.9", Draw(temperature=0.7, top_k=40, top_p=0.9, uniform=0.99), 40),
    ]:
        (drawn,) = sample([(0, draw)])
        if not drawn or drawn.token not in ranked[:among]:
            raise CheckError(f"With {work}, it drew {drawn}, which it may not.")
        seconds = _seconds(gpu, [partial(sample, [(0, draw)])])
        timed.append(Timed(SAMPLER, work, seconds, 4 * vocab_size, 0))
    return timed
