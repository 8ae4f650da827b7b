"""A linear layer on the CPU: one vector of weights for each packed word, on every core."""

from functools import reduce
from operator import add
from typing import Any

from modelkiln.backends.native.linear import Linear, Operands
from modelkiln.weights.formats import WORDS
from modelkiln.weights.ir import Buffer, Expr, Kernel, T, lanes, local, put, splat, tirx, when, wide

_ROWS_A_TASK = 16
_TOKENS_A_TILE = 4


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
        tokens = self.on.tokens
        tiles = tokens // _TOKENS_A_TILE
        with T.parallel(-(-self.layer.rows // _ROWS_A_TASK)) as task:
            first = task * _ROWS_A_TASK
            with T.serial(tiles) as tile, T.serial(_ROWS_A_TASK // 2) as pair:
                self._tile(inputs, first + pair * 2, 2, tile * _TOKENS_A_TILE, _TOKENS_A_TILE)
            with T.serial(tokens % _TOKENS_A_TILE) as rest, T.serial(_ROWS_A_TASK // 4) as four:
                self._tile(inputs, first + four * 4, 4, tiles * _TOKENS_A_TILE + rest, 1)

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
            start = wide(row) * self.layer.columns + run * width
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
        width, last = self.width, self.layer.rows - 1
        sums = {(r, t): local(width, "float32") for r in range(rows) for t in range(tokens)}
        everything = lanes(0, width)
        for total in sums.values():
            put(total, everything, splat(0, width, "float32"))
        with T.serial(self.layer.runs) as run:
            weights = [self._weights(T.min(row + r, last), run) for r in range(rows)]
            for vector in range(self.vectors):
                for r in range(rows):
                    weight = T.Bind(weights[r][vector])
                    for t in range(tokens):
                        at = (token + t) * self.stride + (run * self.vectors + vector) * width
                        total = sums[r, t]
                        put(
                            total, everything, weight * inputs[lanes(at, width)] + total[everything]
                        )
        for (r, t), total in sums.items():
            with when(row + r <= last):
                vector = T.Bind(total[everything])
                parts = [tirx.Shuffle([vector], [lane]) for lane in range(width)]
                self.on.finish(token + t, row + r, reduce(add, parts))
