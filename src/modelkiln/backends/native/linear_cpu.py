"""A linear layer on the CPU. Each core takes some rows, and tokens share their unpacking."""

from typing import Any

from modelkiln.backends.native import dots_cpu
from modelkiln.backends.native.dots_cpu import Dots
from modelkiln.backends.native.linear import Linear, Operands
from modelkiln.backends.native.vectors import LANES, exp2, totals
from modelkiln.weights.ir import Expr, Kernel, T, lanes, on_stack, put, splat, when

_ROWS = 2 * LANES
"""Of a task. In a gated layer, the second half are the partners of the first."""
_TILES = ((1, 8, 6), (1, 4, 3), (4, 1, 1))
"""Rows, tokens, and the fewest tokens that are worth the tile.

Every tile adds up in the same order, so a token's result does not depend on the others.
"""
_BLOCK = 16
"""The steps that all of a task's rows take in turn, while those inputs are in the fastest cache."""


def kernel(layer: Linear) -> Any:
    with Kernel() as built:
        on = Operands(layer)
        dots = dots_cpu.choose(on)
        with T.parallel(-(-layer.rows // _ROWS)) as task:
            if layer.experts:
                with T.serial(layer.experts) as expert:
                    first, stop = on.starts[expert], on.starts[expert + 1]
                    _Task(on.of_expert(expert, first, stop - first), dots, task).emit()
            else:
                _Task(on, dots, task).emit()
    return built.function


class _Task:
    def __init__(self, on: Operands, dots: Dots, number: Expr) -> None:
        self.on, self.layer, self.dots = on, on.layer, dots
        self.outputs = _ROWS // on.layer.sides
        self.first = number * self.outputs
        self.sums = on_stack(_TILES[0][1] * _ROWS * dots.width)

    def _sum(self, token: Expr, row: Expr) -> Expr:
        return lanes((token * _ROWS + row) * self.dots.width, self.dots.width)

    def emit(self) -> None:
        done = on_stack(1, "int64")
        put(done, 0, T.int64(0))
        with T.While(done[0] < self.on.tokens):
            token, taken = T.Bind(done[0]), on_stack(1, "int64")
            left, most = T.Bind(self.on.tokens - token), 2**31
            for rows, tokens, fewest in _TILES:
                with when(T.And(left >= fewest, left < most)):
                    put(taken, 0, T.min(left, tokens))
                    self._tiles(rows, token, tokens)
                most = fewest
            with T.serial(taken[0]) as t:
                self._finish(token + t, t)
            put(done, 0, token + taken[0])

    def _tiles(self, rows: int, token: Expr, tokens: int) -> None:
        with T.serial(tokens * _ROWS) as i:
            put(self.sums, self._sum(0, i), splat(0, self.dots.width, "float32"))
        # One token waits for memory, so it reads the weights in the order in which they lie.
        order = -1 if tokens == 1 else 1
        counts = (-(-self.dots.steps // _BLOCK), _ROWS // rows)[::order]
        with T.serial(counts[0]) as outer, T.serial(counts[1]) as inner:
            block, group = (outer, inner)[::order]
            self._tile(group * rows, rows, token, tokens, block * _BLOCK)

    def _tile(self, row: Expr, rows: int, token: Expr, tokens: int, first: Expr) -> None:
        """A block of `rows` by `tokens` dot products, held in registers."""
        on, dots, width = self.on, self.dots, self.dots.width
        held = on_stack(rows * tokens * width, dots.dtype)
        starts, sources = on_stack(tokens, "int64"), on_stack(rows, "int64")
        with T.unroll(tokens) as t:
            put(starts, t, on.token(token + t) * dots.steps + first)
        with T.unroll(rows) as r:
            place = row + r
            output, side = self.first + place % self.outputs, place // self.outputs
            put(sources, r, self.layer.row_of(output, side).astype("int64"))
        with T.unroll(rows * tokens) as i:
            put(held, lanes(i * width, width), splat(0, width, dots.dtype))
        with T.serial(T.min(dots.steps - first, _BLOCK)) as step, T.unroll(rows) as r:
            weights = dots.weights(on, sources[r], first + step)
            with T.unroll(tokens) as t:
                own = lanes((r * tokens + t) * width, width)
                put(held, own, dots.added(held[own], weights, starts[t] + step))
        with T.unroll(rows) as r, T.unroll(tokens) as t:
            part = held[lanes((r * tokens + t) * width, width)].astype(f"float32x{width}")
            put(self.sums, self._sum(t, row + r), self.sums[self._sum(t, row + r)] + part)

    def _finish(self, token: Expr, t: Expr) -> None:
        layer, results = self.layer, on_stack(_ROWS)
        with T.serial(_ROWS // LANES) as group:
            sums = [self.sums[self._sum(t, group * LANES + i)] for i in range(LANES)]
            put(results, lanes(group * LANES, LANES), totals(sums))
        with T.serial(self.outputs // LANES) as group:
            first = self.first + group * LANES
            if layer.outputs % LANES or layer.activation == "gelu":  # erf has no vector form
                loop = T.serial(T.min(layer.outputs - first, LANES))
            else:
                loop = T.vectorized(LANES)
            with when(first < layer.outputs), loop as i:
                scaled = [
                    self.dots.scaled(
                        self.on,
                        token,
                        first + i + side * layer.outputs,
                        results[(side + group) * LANES + i],
                    )
                    for side in range(layer.sides)
                ]
                self.on.finish(token, first + i, scaled, exp2)
