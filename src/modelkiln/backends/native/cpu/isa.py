"""The instruction sets for which a CPU library has its inner loops, and their integer products.

Integer sums are exact, and floats are added in one order. So every set gives the same bits, and a
build's check of one holds for the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from modelkiln.backends.native.cpu.simd import concat, horizontal_add, regrouped
from modelkiln.tir import Expr, T, splat

Bytes = Sequence[Expr]
"""Up to eight vectors of int32, with four bytes in each lane."""


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]
    """What LLVM may use, beyond the CPU's baseline."""
    present: str
    """The C expression for whether the CPU and the operating system support it."""
    lanes: int
    """The int32 in a vector."""
    vectors: int
    """How many vectors of rows have room in the registers for a run of their weights."""
    dot: Callable[[Expr, Bytes, Bytes], Expr]
    """Adds to each lane the products of its codes and its signed inputs.

    The codes are up to eight vectors of 4 bits, four of 5, or two of 6.
    """


def _vnni(total: Expr, codes: Bytes, inputs: Bytes) -> Expr:
    for pair in zip(codes, inputs, strict=True):
        operands = (T.reinterpret("int8x64", words) for words in pair)
        total = T.call_llvm_pure_intrin(
            "int32x16", "llvm.x86.avx512.vpdpbusd.512", total, *operands
        )
    return total


def _maddubs(total: Expr, codes: Bytes, inputs: Bytes) -> Expr:
    """Sixteen products of a code and a byte cannot outgrow int16."""

    def products(*pair: Expr) -> Expr:
        operands = (T.reinterpret("int8x32", words) for words in pair)
        return T.call_llvm_pure_intrin("int16x16", "llvm.x86.avx2.pmadd.ub.sw", *operands)

    sums, ones = reduce(add, map(products, codes, inputs)), splat(1, 16, "int16")
    return total + T.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", sums, ones)


def _sdot(total: Expr, codes: Bytes, inputs: Bytes) -> Expr:
    for pair in zip(codes, inputs, strict=True):
        operands = (T.reinterpret("int8x16", words) for words in pair)
        total = T.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", total, *operands)
    return total


def _smull(total: Expr, codes: Bytes, inputs: Bytes) -> Expr:
    def products(*pair: Expr) -> Expr:
        halves = zip(*(regrouped([T.reinterpret("int8x16", w)], 2) for w in pair), strict=True)
        multiply = partial(T.call_llvm_pure_intrin, "int16x8", "llvm.aarch64.neon.smull")
        return concat(*(multiply(*half) for half in halves))

    sums = T.Bind(reduce(add, map(products, codes, inputs)))
    return total + horizontal_add(horizontal_add(sums).astype("int32x8"))


_AVX512 = ("avx512f", "avx512bw", "avx512vl", "avx512vnni")
_HAS_AVX512 = " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in _AVX512)
_HWCAP_ASIMDDP = 1 << 20
BY_CPU = {
    "x86_64": (
        Isa("avx512", _AVX512, f"(__builtin_cpu_init(), {_HAS_AVX512})", 16, 2, _vnni),
        Isa("avx2", (), "1", 8, 1, _maddubs),
    ),
    "aarch64": (
        Isa("dotprod", ("dotprod",), f"hwcap & {_HWCAP_ASIMDDP}", 4, 2, _sdot),
        Isa("neon", (), "1", 4, 2, _smull),
    ),
}
"""Each CPU's sets, with the fastest first."""
