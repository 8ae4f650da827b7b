"""A linear layer of many tokens on a GPU's tensor cores.

Four warps unpack a tile of weights into shared memory, and each multiplies a quarter of it. The
next tile is on its way to their registers meanwhile.
"""

from modelkiln.backends.native.cuda.dequantize import Dequantizer, copy_eight
from modelkiln.backends.native.ops.linear import Operands
from modelkiln.backends.native.ops.threads import WARP, barrier, launch, register, shared, strided
from modelkiln.tir import Expr, T, lanes, local, put, splat, tirx, when

_TILE = 64
"""A block makes this many tokens by this many rows."""
_FRAGMENT = (16, 16, 16)
_THREADS = 4 * WARP


def emit(on: Operands) -> None:
    """A block takes one tile of tokens, or in turn all those of one expert."""
    layer = on.layer
    with (
        launch("blockIdx.x", layer.experts or (on.tokens + _TILE - 1) // _TILE) as block,
        launch("blockIdx.y", -(-layer.rows // _TILE)) as row_tile,
        launch("threadIdx.y", _THREADS // WARP) as warp,
        launch("threadIdx.x", WARP) as lane,
    ):
        if not layer.experts:
            _Tile(on, block * _TILE, row_tile, warp, lane).emit()
            return
        first = register(on.starts[block])
        count = register(on.starts[block + 1] - first)
        with T.serial((count + _TILE - 1) // _TILE) as tile:
            _Tile(on.of_expert(block, first, count), tile * _TILE, row_tile, warp, lane).emit()


class _Tile:
    """One block's tile. In a gated layer, the second half of its rows partner the first."""

    def __init__(self, on: Operands, token: Expr, number: Expr, warp: Expr, lane: Expr) -> None:
        self.on, self.layer, self.token, self.thread = on, on.layer, token, warp * WARP + lane
        layer = on.layer
        self.outputs = _TILE // layer.sides
        self.output = number * self.outputs
        self.top, self.side = warp // 2 * 32, warp % 2 * 32
        self.depth = 2 * layer.run if layer.form.bits else _TILE
        self.pitch = self.depth + 8  # keeps a fragment's rows in different memory banks
        self.inputs, self.weights = (shared(_TILE * self.pitch, dtype="float16") for _ in "ab")
        self.sums = T.alloc_buffer((4 * 256,), "float32", scope="wmma.accumulator")
        self.eights, self.runs = (_TILE * self.depth // n // _THREADS for n in (8, layer.run))
        self.next_inputs = local(8 * self.eights, "float16")
        self.next_weights = Dequantizer(on, self.runs)

    def emit(self) -> None:
        steps = -(-self.layer.columns // self.depth)
        for i in range(4):
            T.evaluate(T.tvm_fill_fragment(self.sums.data, *_FRAGMENT, i, T.float32(0)))
        self._load(0)
        with T.serial(steps) as step:
            barrier()
            self._stage()
            barrier()
            with when(step + 1 < steps):
                self._load((step + 1) * self.depth)
            self._multiply()
        self._finish()

    def _piece(self, n: Expr, length: int) -> tuple[Expr, Expr]:
        """The row and column in the tile of this thread's nth piece of that length."""
        index, across = n * _THREADS + self.thread, self.depth // length
        return index // across, index % across * length

    def _load(self, first: Expr) -> None:
        """Loads the next tile into registers, with inputs of zero past the last column."""
        on, layer = self.on, self.layer
        with T.unroll(self.eights) as n:
            token, column = self._piece(n, 8)
            put(self.next_inputs, lanes(n * 8, 8), splat(0, 8, "float16"))
            with when(first + column < layer.columns):
                start = on.token(self.token + token) * layer.columns + first + column
                copy_eight(self.next_inputs, n * 8, on.x, start)
        with T.unroll(self.runs) as n:
            row, column = self._piece(n, layer.run)
            source = layer.row_of(self.output + row % self.outputs, row // self.outputs)
            self.next_weights.load(n, source, T.min((first + column) // layer.run, layer.runs - 1))

    def _stage(self) -> None:
        with T.unroll(self.eights) as n:
            token, column = self._piece(n, 8)
            copy_eight(self.inputs, token * self.pitch + column, self.next_inputs, n * 8)
        with T.unroll(self.runs) as n:
            row, column = self._piece(n, self.layer.run)
            self.next_weights.store(n, self.weights, row * self.pitch + column)

    def _multiply(self) -> None:
        pitch, sums = self.pitch, self.sums.data
        left = T.alloc_buffer((2 * 256,), "float16", scope="wmma.matrix_a")
        right = T.alloc_buffer((2 * 256,), "float16", scope="wmma.matrix_b")
        with T.unroll(self.depth // 16) as k:
            for i in range(2):
                for fragment, tile, first, order in (
                    (left, self.inputs, self.top, "row_major"),
                    (right, self.weights, self.side, "col_major"),
                ):
                    corner = (first + i * 16) * pitch + k * 16
                    at = tile.access_ptr("r", offset=corner, extent=16 * pitch)
                    T.evaluate(
                        T.tvm_load_matrix_sync(fragment.data, *_FRAGMENT, i, at, pitch, order)
                    )
            for i in range(4):
                T.evaluate(T.tvm_mma_sync(sums, i, left.data, i // 2, right.data, i % 2, sums, i))

    def _finish(self) -> None:
        layer, results = self.layer, shared(_TILE * _TILE)
        for i in range(4):
            corner = (self.top + i // 2 * 16) * _TILE + self.side + i % 2 * 16
            at = results.access_ptr("w", offset=corner, extent=16 * _TILE)
            T.evaluate(
                T.tvm_store_matrix_sync(self.sums.data, *_FRAGMENT, i, at, _TILE, "row_major")
            )
        barrier()
        with strided(_TILE * self.outputs, self.thread, _THREADS) as i:
            t, n = i // self.outputs, i % self.outputs
            token, output = self.token + t, self.output + n
            with when(tirx.all(token < self.on.tokens, output < layer.outputs)):
                places = (t * _TILE + side * self.outputs + n for side in range(layer.sides))
                self.on.finish(token, output, [results[at] for at in places])
