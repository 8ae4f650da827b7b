"""A linear layer on the CPU. Each core takes some rows, and tokens share their unpacking."""

from typing import Any

from modelkiln.backends.native.cpu import avx512, gemv
from modelkiln.backends.native.cpu.gemv import Gemv
from modelkiln.backends.native.cpu.simd import LANES, exp2, horizontal_sums
from modelkiln.backends.native.cpu.tiles import ROWS, Accumulator, Tile, fitting
from modelkiln.backends.native.ops.linear import Linear, Operands
from modelkiln.tir import Buffer, Expr, Kernel, T, lanes, on_stack, put, when

_TILES = (Tile(1, 8, 6), Tile(1, 4, 3), Tile(4, 1, 1))


def kernel(layer: Linear) -> Any:
    with Kernel() as built:
        on = Operands(layer)
        dots = gemv.choose(on)
        with T.parallel(-(-layer.rows // ROWS)) as task:
            if layer.experts:
                with T.serial(layer.experts) as expert:
                    first, stop = on.starts[expert], on.starts[expert + 1]
                    _Task(on.of_expert(expert, first, stop - first), dots, task).emit()
            else:
                _Task(on, dots, task).emit()
    return built.function


class _Task(Accumulator):
    """One core's rows. In a gated layer, the second half are the partners of the first."""

    def __init__(self, on: Operands, dots: Gemv, number: Expr) -> None:
        self.on, self.layer, self.dots = on, on.layer, dots
        self.steps, self.width, self.dtype = dots.steps, dots.width, dots.dtype
        self.outputs = ROWS // on.layer.sides
        self.first = number * self.outputs
        self.sums = on_stack(max(tile.tokens for tile in _TILES + avx512.TILES) * ROWS * dots.width)

    def token(self, place: Expr) -> Expr:
        return self.on.token(self._done + place)

    def row(self, place: Expr) -> Expr:
        return self.layer.row_of(self.first + place % self.outputs, place // self.outputs)

    def weights(self, row: Expr, step: Expr) -> list[Expr]:
        return self.dots.weights(self.on, row, step)

    def added(self, total: Expr, weights: list[Expr], step: Expr) -> Expr:
        return self.dots.added(total, weights, step)

    def emit(self) -> None:
        done = on_stack(1, "int64")
        put(done, 0, T.int64(0))
        with T.While(done[0] < self.on.tokens):
            self._done, taken = T.Bind(done[0]), on_stack(1, "int64")
            left = T.Bind(self.on.tokens - self._done)
            if avx512.covers(self.dots):
                with T.If(avx512.present()):
                    with T.Then():
                        put(taken, 0, avx512.fill(self, self.on, self.dots, left))
                    with T.Else():
                        self._take(left, taken)
            else:
                self._take(left, taken)
            with T.serial(taken[0]) as t:
                self._finish(self._done + t, t)
            put(done, 0, self._done + taken[0])

    def _take(self, left: Expr, taken: Buffer) -> None:
        for tile in fitting(_TILES, left):
            put(taken, 0, T.min(left, tile.tokens))
            self.fill(tile)

    def _finish(self, token: Expr, t: Expr) -> None:
        layer, results = self.layer, on_stack(ROWS)
        with T.serial(ROWS // LANES) as group:
            sums = [self.sums[self.at(t, group * LANES + i)] for i in range(LANES)]
            put(results, lanes(group * LANES, LANES), horizontal_sums(sums))
        with T.serial(self.outputs // LANES) as group:
            first = self.first + group * LANES
            if layer.outputs % LANES or layer.activation == "gelu":  # erf has no vector form
                loop = T.serial(T.min(layer.outputs - first, LANES))
            else:
                loop = T.vectorized(LANES)
            with when(first < layer.outputs), loop as i:
                scaled = []
                for side in range(layer.sides):
                    row = first + i + side * layer.outputs
                    total = results[(side + group) * LANES + i]
                    scaled.append(self.dots.scaled(self.on, token, row, total))
                self.on.finish(token, first + i, scaled, exp2)
