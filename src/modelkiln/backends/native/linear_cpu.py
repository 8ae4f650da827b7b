"""A linear layer on the CPU: one vector of weights for each packed word, on every core."""

from functools import reduce
from operator import add
from typing import Any

from modelkiln.backends.native.linear import Linear, Operands
from modelkiln.weights.formats import WORDS
from modelkiln.weights.ir import (
    Buffer,
    Expr,
    Kernel,
    T,
    lanes,
    on_stack,
    put,
    splat,
    tirx,
    when,
)

_ROWS_A_TASK = 16
_TILES = ((1, 8, 5), (2, 4, 2), (4, 1, 1))
"""Rows, tokens, and the fewest tokens that are worth the tile. Tokens share the unpacking.

Every tile adds up in the same order, so a token's result does not depend on the others.
"""


def kernel(layer: Linear) -> Any:
    with Kernel() as built:
        _Body(Operands(layer)).emit()
    return built.function


class _Body:
    def __init__(self, operands: Operands) -> None:
        self.on = operands
        self.layer = layer = operands.layer
        self.form = layer.form
        self.width = 16 if self.form.bits == 3 else 8
        self.vectors = WORDS if self.form.bits else 1
        self.stride = layer.runs * self.vectors * self.width

    def emit(self) -> None:
        inputs = self._arranged_inputs()
        with T.parallel(-(-self.layer.rows // _ROWS_A_TASK)) as task:
            if not self.layer.experts:
                self._task(inputs, task)
                return
            with T.serial(self.layer.experts) as expert:
                first, stop = self.on.starts[expert], self.on.starts[expert + 1]
                _Body(self.on.of_expert(expert, first, stop - first))._task(inputs, task)

    def _task(self, inputs: Buffer, task: Expr) -> None:
        done = 0
        for rows, count, fewest in _TILES:
            tiles = T.Bind(T.max(self.on.tokens - done + count - fewest, 0) // count)
            with T.serial(tiles) as tile, T.serial(_ROWS_A_TASK // rows) as step:
                row = task * _ROWS_A_TASK + step * rows
                self._tile(inputs, row, rows, done + tile * count, count)
            done = T.Bind(done + tiles * count)

    def _arranged_inputs(self) -> Buffer:
        """x in float32, each value moved to the lane in which its weight will be unpacked."""
        layer, form = self.layer, self.form
        inputs = T.alloc_buffer((self.on.tokens * self.stride,), "float32")
        with T.serial(self.on.tokens) as token, T.serial(layer.runs) as run:
            for vector in range(self.vectors):
                with T.serial(self.width) as lane:
                    column = run * layer.run + (form.position(vector, lane) if form.bits else lane)
                    real = tirx.all(column < layer.columns, lane < layer.run // self.vectors)
                    value = self.on.x[token * layer.columns + column].astype("float32")
                    at = token * self.stride + (run * self.vectors + vector) * self.width + lane
                    put(inputs, at, T.if_then_else(real, value, tirx.const(0, "float32")))
        return inputs

    def _weights(self, row: Expr, run: Expr) -> list[Expr]:
        form, width = self.form, self.width
        if not form.bits:
            start = self.on.row(row) * self.layer.columns + run * width
            return [self.on.weights[lanes(start, width)].astype(f"float32x{width}")]
        scale = T.Bind(self.on.scale(row, run))
        offset = T.Bind(scale * -form.zero)
        shifts = tirx.Ramp(tirx.const(0, "int32"), tirx.const(form.bits, "int32"), width)
        shifts = T.min(shifts, splat(31, width, "int32"))
        vectors = []
        for word in range(WORDS):
            packed = T.reinterpret("int32", self.on.weights[self.on.word_index(row, run, word)])
            codes = (splat(packed, width) >> shifts) & splat(2**form.bits - 1, width, "int32")
            vectors.append(codes.astype(f"float32x{width}") * scale + offset)
        return vectors

    def _tile(self, inputs: Buffer, row: Expr, rows: int, token: Expr, tokens: int) -> None:
        """`rows` by `tokens` dot products, held in registers."""
        width, last, count = self.width, self.layer.rows - 1, rows * tokens
        sums, results = on_stack(count * width), on_stack(count * width)
        starts = on_stack(tokens, "int64")
        with T.unroll(tokens) as t:
            put(starts, t, self.on.token(token + t) * self.stride)
        with T.unroll(count) as i:
            put(sums, lanes(i * width, width), splat(0, width, "float32"))
        with T.serial(self.layer.runs) as run:
            weights = [self._weights(T.min(row + r, last), run) for r in range(rows)]
            for vector in range(self.vectors):
                for r in range(rows):
                    weight, at = T.Bind(weights[r][vector]), (run * self.vectors + vector) * width
                    with T.unroll(tokens) as t:
                        own = lanes((r * tokens + t) * width, width)
                        put(sums, own, weight * inputs[lanes(starts[t] + at, width)] + sums[own])
        # Only an array that every access names by a constant stays in registers.
        with T.unroll(count) as i:
            put(results, lanes(i * width, width), sums[lanes(i * width, width)])
        real = T.min(self.on.tokens - token, tokens)
        with T.serial(rows) as r, when(row + r <= last), T.serial(real) as t:
            parts = (results[(r * tokens + t) * width + lane] for lane in range(width))
            self.on.finish(token + t, row + r, reduce(add, parts))
