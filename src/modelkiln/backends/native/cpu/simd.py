"""Arithmetic on a CPU's vectors that LLVM would otherwise do a lane at a time."""

import math
from collections.abc import Callable, Sequence
from operator import add

from modelkiln.tir import Expr, T, tirx, tvm

LANES = 8
FLOATS = f"float32x{LANES}"
ROUNDER = 1.5 * 2**23
"""Adding it rounds a float32 to an integer, which is then in the sum's low bits."""
_EXPONENT_LIMIT = 100


def like(value: Expr, dtype: str) -> str:
    """`dtype`, with as many lanes as `value` has."""
    count = lane_count(value)
    return f"{dtype}x{count}" if count > 1 else dtype


def lane_count(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def _shuffle(vectors: Sequence[Expr], places: range) -> Expr:
    return tirx.Shuffle(list(vectors), list(places))


def concat(low: Expr, high: Expr) -> Expr:
    return T.Bind(_shuffle([low, high], range(2 * lane_count(low))))


def reduce_lanes(vector: Expr, combine: Callable[[Expr, Expr], Expr] = add) -> Expr:
    """Combines all the lanes of a vector into one value."""
    while half := lane_count(vector) // 2:
        vector = T.Bind(vector)
        vector = combine(_shuffle([vector], range(half)), _shuffle([vector], range(half, 2 * half)))
    return T.Bind(vector)


def _horizontal_add(*vectors: Expr) -> Expr:
    count = sum(map(lane_count, vectors))
    return T.Bind(_shuffle(vectors, range(0, count, 2)) + _shuffle(vectors, range(1, count, 2)))


def horizontal_sums(vectors: Sequence[Expr]) -> Expr:
    """One vector, with the sum of each of these in a lane."""
    level = [T.Bind(vector) for vector in vectors]
    while level[1:]:
        level = [_horizontal_add(*pair) for pair in zip(level[::2], level[1::2], strict=True)]
    (result,) = level
    return result if lane_count(result) == len(vectors) else _horizontal_add(result)


def exp2(x: Expr) -> Expr:
    """2**x to 2 parts in 10 million, by Taylor's series. x is clamped to ±100, and NaN stays."""

    def constant(value: float, dtype: str = "float32") -> Expr:
        return tirx.const(value, dtype).astype(like(x, dtype))

    x, low, high = T.Bind(x), constant(-_EXPONENT_LIMIT), constant(_EXPONENT_LIMIT)
    x = T.Bind(tirx.Select(x < low, low, tirx.Select(x > high, high, x)))
    bits = T.reinterpret(like(x, "int32"), x + constant(ROUNDER))
    whole = T.Bind(bits - T.reinterpret("int32", T.float32(ROUNDER)))
    rest, series = T.Bind(x - whole.astype(like(x, "float32"))), constant(0)
    for power in reversed(range(7)):
        series = series * rest + constant(math.log(2) ** power / math.factorial(power))
    return series * T.reinterpret(like(x, "float32"), (whole + 127) << constant(23, "int32"))


def pair_products(a: Expr, b: Expr) -> Expr:
    """pmaddwd: multiplies two vectors of int16, and adds neighbouring products in int32."""
    if lane_count(a) > 2 * LANES:
        return T.call_llvm_pure_intrin("int32x16", "llvm.x86.avx512.pmaddw.d.512", a, b)
    if has_avx2():
        return T.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", a, b)
    return _horizontal_add(T.Bind(a.astype("int32x16") * b.astype("int32x16")))


def prefetch(element: Expr) -> None:
    """Starts to load an element's cache line, which may lie past its buffer's end."""
    T.evaluate(T.call_intrin("void", "tirx.prefetch", T.address_of(element), 0, 3, 1))


def has_avx2() -> bool:
    """Whether the target that is being compiled for has AVX2."""
    return str(tvm.target.Target.current().attrs["mtriple"]).startswith("x86_64")
