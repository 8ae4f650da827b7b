"""The core of a CPU's float32 matrix products: a tile of inputs times a panel of weights.

Outputs lie in a vector's lanes, and each adds its products in the order of the columns. So a sum
has the same bits in every instruction set, and whatever else is in its tile.
"""

from collections.abc import Callable
from typing import NamedTuple

from modelkiln.backends.native.cpu.isa import Isa
from modelkiln.backends.native.cpu.simd import concat
from modelkiln.tir import Buffer, Expr, T, lanes, on_stack, put, splat, tirx, wide

TILE, PANEL = 12, 32
"""The inputs of a tile, and the outputs of a panel."""
_BLOCK = 8
_IN_REGISTERS = {16: (12, 2), 8: (6, 2), 4: (6, 4)}
"""By the lanes of a vector, the inputs and the vectors of outputs whose sums fit the registers."""


def _interleaved(pair: list[Expr], half: int) -> Expr:
    """Takes turns between two vectors, through the low or the high half of each block's lanes."""
    places = [
        block + half * _BLOCK // 2 + n // 2 + n % 2 * 2 * _BLOCK
        for block in (0, _BLOCK)
        for n in range(_BLOCK)
    ]
    return T.Bind(tirx.Shuffle(pair, places))


def pack(
    panel: Buffer, at: Expr, source: Buffer, row_start: Callable[[Expr], Expr], depth: Expr
) -> None:
    """Transposes `depth` columns of a panel's rows into float32, from `at` on."""
    dtype, width = str(source.dtype), 2 * _BLOCK
    bits = dtype.replace("float", "int")
    with T.serial(PANEL // width) as half:
        starts = [T.Bind(wide(row_start(half * width + row))) for row in range(width)]
        with T.serial(depth // _BLOCK) as step:
            rows = [
                T.reinterpret(f"{bits}x{_BLOCK}", source[lanes(start + step * _BLOCK, _BLOCK)])
                for start in starts
            ]
            vectors = [concat(*rows[n::_BLOCK]) for n in range(_BLOCK)]
            for _ in range(3):
                vectors = [_interleaved(vectors[n // 2 :: 4], n % 2) for n in range(_BLOCK)]
            for n, vector in enumerate(vectors):
                column = T.reinterpret(f"{dtype}x{width}", vector).astype(f"float32x{width}")
                put(panel, lanes(at + (step * _BLOCK + n) * PANEL + half * width, width), column)


class Rows(NamedTuple):
    """Rows of float32 that begin at `at` in a buffer, `pitch` apart."""

    buffer: Buffer
    at: Expr
    pitch: int


def multiply(isa: Isa, sums: Rows, inputs: Rows, panel: Rows, depth: Expr, *, add: bool) -> None:
    """Stores a tile's products with a panel in `sums`, or adds them to those."""
    count, (tokens, vectors) = isa.lanes, _IN_REGISTERS[isa.lanes]
    own = on_stack(tokens * vectors, f"float32x{count}")
    places = [(token, vector) for token in range(tokens) for vector in range(vectors)]
    with T.serial(TILE // tokens) as part, T.serial(PANEL // (vectors * count)) as strip:
        first_sum = T.Bind(wide(sums.at + part * tokens * sums.pitch + strip * vectors * count))
        first_input = T.Bind(wide(inputs.at + part * tokens * inputs.pitch))
        first_weight = T.Bind(wide(panel.at + strip * vectors * count))
        stored = [lanes(first_sum + (t * sums.pitch + v * count), count) for t, v in places]
        for here, there in enumerate(stored):
            put(own, here, sums.buffer[there] if add else splat(0, count, "float32"))
        with T.serial(wide(depth)) as column:
            at = first_weight + column * panel.pitch
            weights = [T.Bind(panel.buffer[lanes(at + v * count, count)]) for v in range(vectors)]
            for here, (token, vector) in enumerate(places):
                value = splat(inputs.buffer[first_input + column + token * inputs.pitch], count)
                put(own, here, value * weights[vector] + own[here])
        for here, there in enumerate(stored):
            put(sums.buffer, there, own[here])
