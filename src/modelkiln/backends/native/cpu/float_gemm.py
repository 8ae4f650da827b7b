"""A linear layer of float weights on the CPU, for encoders, which only ever take many tokens."""

from modelkiln.backends.native.cpu.dispatch import InnerLoop
from modelkiln.backends.native.cpu.halves import HALF, task_count, task_rows
from modelkiln.backends.native.cpu.isa import Isa
from modelkiln.backends.native.cpu.microkernel import PANEL, TILE, Rows, multiply, pack
from modelkiln.backends.native.cpu.simd import FLOATS, LANES, exp2
from modelkiln.backends.native.ops.linear import Linear, Operands
from modelkiln.tir import Expr, T, c_arguments, lanes, on_stack, put, splat, wide

_PASS = 32 * TILE
"""The most tokens that share one packing of the weights."""
_DEPTH = 512
"""The most columns that are packed at once."""


def covers(layer: Linear) -> bool:
    return layer.of_encoder and not layer.form.bits and layer.outputs >= HALF


def _pitch(columns: int) -> int:
    """The floats from token to token. A power of two would put a tile in one set of the cache."""
    return columns + 16


@InnerLoop
def _float_multiply(isa: Isa, dtype: str, columns: int) -> None:
    """Fills the sums of some tiles. The second half of the rows begin `apart` after the first."""
    sums, x, weights, apart, tiles = c_arguments(("float32", "float32", dtype), ("apart", "tiles"))
    panel, pitch = on_stack(min(columns, _DEPTH) * PANEL), _pitch(columns)
    with T.serial(tiles * TILE) as token:
        put(sums, lanes(token * PANEL, PANEL), splat(0, PANEL, "float32"))
    with T.serial(wide(-(-columns // _DEPTH))) as block:
        done, depth = block * _DEPTH, T.Bind(T.min(columns - block * _DEPTH, _DEPTH))
        pack(panel, 0, weights, lambda n: (n // HALF * apart + n % HALF) * columns + done, depth)
        with T.serial(tiles) as tile:
            own = Rows(sums, tile * TILE * PANEL, PANEL), Rows(x, tile * TILE * pitch + done, pitch)
            multiply(isa, *own, Rows(panel, 0, PANEL), depth, add=True)


class FloatGemm:
    """Widens the tokens, and then gives each task its rows' products with them."""

    def __init__(self, on: Operands) -> None:
        layer = on.layer
        self.tasks = task_count(layer)
        self._pitch, padded = _pitch(layer.columns), (on.tokens + TILE - 1) // TILE * TILE
        self._x = T.alloc_buffer((padded * self._pitch,), "float32")
        with T.parallel(padded) as token, T.serial(layer.columns // LANES) as n:
            values = on.x[lanes(on.token(token) * layer.columns + n * LANES, LANES)]
            put(self._x, lanes(token * self._pitch + n * LANES, LANES), values.astype(FLOATS))

    def emit(self, on: Operands, task: Expr) -> None:
        layer, sums = on.layer, on_stack(_PASS * PANEL)
        firsts, apart = task_rows(layer, task)
        with T.serial((on.tokens + _PASS - 1) // _PASS) as number:
            done = T.Bind(number * _PASS)
            count = T.Bind(T.min(on.tokens - done, _PASS))
            pointers = sums[0], self._x[done * self._pitch], on.weights[firsts[0] * layer.columns]
            counts = apart, (count + TILE - 1) // TILE
            _float_multiply.call([layer.form.dtype, layer.columns], pointers, counts)
            with T.serial(count) as token:
                for half, first in enumerate(firsts):
                    with T.vectorized(HALF) as i:
                        at = token * PANEL + half * HALF + i
                        totals = [sums[at + side * HALF] for side in range(layer.sides)]
                        on.finish(done + token, first + i, totals, exp2)
