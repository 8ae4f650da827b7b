"""A linear layer on the CPU in float32, for the formats and sizes that `gemm` does not cover.

Tokens are first laid out so that every value lies in the lane where its weight is unpacked. Every
tile adds up in the same order, so a token's result does not depend on the others.
"""

from functools import partial
from typing import NamedTuple

from modelkiln.backends.native.cpu import lora
from modelkiln.backends.native.cpu.simd import FLOATS, LANES, exp2, horizontal_sums, prefetch
from modelkiln.backends.native.ops.linear import Operands
from modelkiln.tir import Buffer, Expr, T, lanes, on_stack, put, splat, tirx, when
from modelkiln.weights.formats import WORDS

_ROWS = 2 * LANES
"""The rows of one task. In a gated layer, the second half are the partners of the first."""
_BLOCK = 16
"""The runs that all of a task's rows take in turn, while those inputs are in the fastest cache."""
_PREFETCH_ROWS = 8
"""How many rows ahead weights are prefetched. The CPU's own prefetcher misses short rows."""


class _Tile(NamedTuple):
    """A block of dot products that is held in registers."""

    rows: int
    tokens: int
    fewest: int
    """The fewest tokens for which this tile is chosen."""


_TILES = (_Tile(1, 8, 6), _Tile(1, 4, 3), _Tile(4, 1, 1))


class Gemv:
    """Lays the tokens out, and then gives each task its rows' products with them."""

    def __init__(self, on: Operands) -> None:
        layer, form = on.layer, on.layer.form
        self.tasks = -(-layer.rows // _ROWS)
        self.width = width = 16 if form.bits == 3 else LANES
        self.vectors = vectors = WORDS if form.bits else 1
        self.inputs = T.alloc_buffer((on.tokens * layer.runs * vectors * width,), "float32")
        with T.serial(on.tokens) as token, T.serial(layer.runs) as run:
            for vector in range(vectors):
                with T.serial(width) as lane:
                    column = run * layer.run + (form.position(vector, lane) if form.bits else lane)
                    real = tirx.all(column < layer.columns, lane < layer.run // vectors)
                    value = on.x[token * layer.columns + column].astype("float32")
                    at = ((token * layer.runs + run) * vectors + vector) * width + lane
                    put(self.inputs, at, T.if_then_else(real, value, tirx.const(0, "float32")))

    def emit(self, on: Operands, task: Expr) -> None:
        sums, done = on_stack(_TILES[0].tokens * _ROWS * self.width), on_stack(1, "int64")
        put(done, 0, T.int64(0))
        with T.While(done[0] < on.tokens):
            first, most = T.Bind(done[0]), 2**31
            rows, left = _Rows(self, on, task, first, sums), T.Bind(on.tokens - first)
            for tile in _TILES:
                with when(T.And(left >= tile.fewest, left < most)):
                    put(done, 0, first + T.min(left, tile.tokens))
                    rows.fill(tile)
                most = tile.fewest
            with T.serial(done[0] - first) as token:
                rows.finish(token)


class _Rows:
    """A task's rows by the tokens from `token` on. Each sum is a vector until it is finished."""

    def __init__(self, gemv: Gemv, on: Operands, task: Expr, token: Expr, sums: Buffer) -> None:
        self.gemv, self.on, self.layer, self.token, self.sums = gemv, on, on.layer, token, sums
        self.outputs, self.width = _ROWS // on.layer.sides, gemv.width
        self.first = task * self.outputs

    def _at(self, token: Expr, row: Expr) -> Expr:
        return lanes((token * _ROWS + row) * self.width, self.width)

    def fill(self, tile: _Tile) -> None:
        with T.serial(tile.tokens * _ROWS) as i:
            put(self.sums, self._at(0, i), splat(0, self.width, "float32"))
        # One token waits for memory, so it reads the weights in the order in which they lie.
        order = -1 if tile.tokens == 1 else 1
        counts = (-(-self.layer.runs // _BLOCK), _ROWS // tile.rows)[::order]
        with T.serial(counts[0]) as outer, T.serial(counts[1]) as inner:
            block, group = (outer, inner)[::order]
            self._add(group * tile.rows, tile.rows, tile.tokens, block * _BLOCK)

    def _add(self, row: Expr, rows: int, tokens: int, first: Expr) -> None:
        layer, gemv, width = self.layer, self.gemv, self.width
        registers = on_stack(rows * tokens * width)
        starts, sources = on_stack(tokens, "int64"), on_stack(rows, "int64")
        with T.unroll(tokens) as t:
            put(starts, t, self.on.token(self.token + t) * layer.runs + first)
        with T.unroll(rows) as r:
            source = layer.row_of(self.first + (row + r) % self.outputs, (row + r) // self.outputs)
            put(sources, r, source.astype("int64"))
        with T.unroll(rows * tokens) as i:
            put(registers, lanes(i * width, width), splat(0, width, "float32"))
        with T.serial(T.min(layer.runs - first, _BLOCK)) as step, T.unroll(rows) as r:
            weights = self._weights(sources[r], first + step)
            with T.unroll(tokens) as t:
                own = lanes((r * tokens + t) * width, width)
                total = registers[own]
                for vector, weight in enumerate(weights):
                    at = lanes(((starts[t] + step) * gemv.vectors + vector) * width, width)
                    total = weight * gemv.inputs[at] + total
                put(registers, own, total)
        with T.unroll(rows) as r, T.unroll(tokens) as t:
            at = self._at(t, row + r)
            put(self.sums, at, self.sums[at] + registers[lanes((r * tokens + t) * width, width)])

    def _weights(self, row: Expr, run: Expr) -> list[Expr]:
        """A run in float32, with a vector for each packed word."""
        on, form, width = self.on, self.layer.form, self.width
        if not form.bits:
            start = on.row(row) * on.layer.columns + run * width
            prefetch(on.weights[start + _PREFETCH_ROWS * on.layer.columns])
            return [T.Bind(on.weights[lanes(start, width)].astype(FLOATS))]
        scale = T.Bind(on.scale(row, run))
        offset = T.Bind(scale * -form.zero)
        shifts = tirx.Ramp(tirx.const(0, "int32"), tirx.const(form.bits, "int32"), width)
        shifts = T.min(shifts, splat(31, width, "int32"))
        vectors = []
        for word in range(WORDS):
            packed = T.reinterpret("int32", on.weights[on.word_index(row, run, word)])
            codes = (splat(packed, width) >> shifts) & splat(2**form.bits - 1, width, "int32")
            vectors.append(T.Bind(codes.astype(f"float32x{width}") * scale + offset))
        return vectors

    def finish(self, token: Expr) -> None:
        layer, results = self.layer, on_stack(_ROWS)
        with T.serial(_ROWS // LANES) as group:
            sums = [self.sums[self._at(token, group * LANES + i)] for i in range(LANES)]
            put(results, lanes(group * LANES, LANES), horizontal_sums(sums))
        with T.serial(self.outputs // LANES) as group:
            first = self.first + group * LANES
            with when(first < layer.outputs):
                finish = partial(self._finish_group, self.token + token, group, results)
                lora.with_terms(self.on, self.token + token, first, finish)

    def _finish_group(self, token: Expr, group: Expr, results: Buffer, terms: Buffer) -> None:
        layer, first = self.layer, self.first + group * LANES
        if layer.outputs % LANES or layer.activation == "gelu":  # erf has no vector form
            loop = T.serial(T.min(layer.outputs - first, LANES))
        else:
            loop = T.vectorized(LANES)
        with loop as i:
            totals = [results[(side + group) * LANES + i] for side in range(layer.sides)]
            self.on.finish(token, first + i, lora.plus_terms(totals, terms, i), exp2)
