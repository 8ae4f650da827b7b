"""Arithmetic on a CPU's vectors that LLVM would otherwise do a lane at a time."""

import math
from collections.abc import Callable, Sequence
from operator import add

from modelkiln.tir import Expr, T, tirx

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


def concat(*parts: Expr) -> Expr:
    """One vector of some scalars or vectors."""
    if len(parts) == 1:
        return T.Bind(parts[0])
    if lane_count(parts[0]) > 1:
        parts = concat(*parts[: len(parts) // 2]), concat(*parts[len(parts) // 2 :])
    return T.Bind(_shuffle(parts, range(sum(map(lane_count, parts)))))


def regrouped(vectors: Sequence[Expr], parts: int) -> list[Expr]:
    """Cuts each vector into parts, and gives a vector of all their first parts, and so on."""
    whole, count = concat(*vectors), lane_count(vectors[0])
    places = [n for n in range(lane_count(whole)) if n % count < count // parts]
    return [tirx.Shuffle([whole], [n + k * count // parts for n in places]) for k in range(parts)]


def transposed(four: Sequence[Expr]) -> list[Expr]:
    """Transposes each block of four lanes of four vectors."""
    count = lane_count(four[0])

    def mixed(pair: Sequence[Expr], *block: int) -> Expr:
        places = [first + n % 4 + n // 4 * count for first in range(0, count, 4) for n in block]
        return T.Bind(tirx.Shuffle(list(pair), places))

    low = [mixed(pair, 0, 4, 1, 5) for pair in (four[:2], four[2:])]
    high = [mixed(pair, 2, 6, 3, 7) for pair in (four[:2], four[2:])]
    return [mixed(pair, *block) for pair in (low, high) for block in ((0, 1, 4, 5), (2, 3, 6, 7))]


def reduce_lanes(vector: Expr, combine: Callable[[Expr, Expr], Expr] = add) -> Expr:
    """Combines all the lanes of a vector into one value."""
    while half := lane_count(vector) // 2:
        vector = T.Bind(vector)
        vector = combine(_shuffle([vector], range(half)), _shuffle([vector], range(half, 2 * half)))
    return T.Bind(vector)


def horizontal_add(*vectors: Expr) -> Expr:
    """The sum of each two neighbouring lanes."""
    count = sum(map(lane_count, vectors))
    return T.Bind(_shuffle(vectors, range(0, count, 2)) + _shuffle(vectors, range(1, count, 2)))


def horizontal_sums(vectors: Sequence[Expr]) -> Expr:
    """One vector, with the sum of each of these in a lane."""
    level = [T.Bind(vector) for vector in vectors]
    while level[1:]:
        level = [horizontal_add(*pair) for pair in zip(level[::2], level[1::2], strict=True)]
    (result,) = level
    return result if lane_count(result) == len(vectors) else horizontal_add(result)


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


def prefetch(element: Expr) -> None:
    """Starts to load an element's cache line, which may lie past its buffer's end."""
    T.evaluate(T.call_intrin("void", "tirx.prefetch", T.address_of(element), 0, 3, 1))
