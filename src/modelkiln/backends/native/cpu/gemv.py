"""Two ways for a CPU to multiply a row of weights by a token: in floats, and in integers.

Each first lays the tokens out so that every value lies in the lane where its weight is unpacked.
"""

from abc import ABC, abstractmethod
from functools import reduce
from operator import add

from modelkiln.backends.native.cpu.simd import (
    FLOATS,
    LANES,
    ROUNDER,
    lane_count,
    like,
    pair_products,
    prefetch,
    reduce_lanes,
)
from modelkiln.backends.native.ops.linear import Operands
from modelkiln.tir import Expr, T, lanes, on_stack, put, splat, tirx
from modelkiln.weights.formats import WORDS

PAIR = 64
"""The weights of two 4-bit runs, which fill a vector."""
PREFETCH_ROWS = 8
"""How many rows ahead weights are prefetched. The CPU's own prefetcher misses short rows."""
_LARGEST = 2**15 - 1


class Gemv(ABC):
    """A row's dot product, in `steps` steps, whose sum has `width` lanes of `dtype`."""

    steps: int
    width = LANES
    dtype = "float32"

    @abstractmethod
    def weights(self, on: Operands, row: Expr, step: Expr) -> list[Expr]:
        """One step's unpacked weights, which all the tokens of a tile share."""

    @abstractmethod
    def added(self, total: Expr, weights: list[Expr], step: Expr) -> Expr:
        """`total` plus one step's products. Steps are counted across all the tokens."""

    def scaled(self, on: Operands, token: Expr, row: Expr, total: Expr) -> Expr:
        return total


def choose(on: Operands) -> Gemv:
    layer, form = on.layer, on.layer.form
    fits = form.bits == 4 and form.layout != "columns" and layer.columns % PAIR == 0
    return IntegerGemv(on) if fits and form.dtype == "float16" else FloatGemv(on)


class FloatGemv(Gemv):
    """Dequantizes each packed word into a vector of float32."""

    def __init__(self, on: Operands) -> None:
        layer, form = on.layer, on.layer.form
        self.steps, self.width = layer.runs, 16 if form.bits == 3 else LANES
        self._vectors = vectors = WORDS if form.bits else 1
        self._inputs = T.alloc_buffer((on.tokens * self.steps * vectors * self.width,), "float32")
        with T.serial(on.tokens) as token, T.serial(self.steps) as run:
            for vector in range(vectors):
                with T.serial(self.width) as lane:
                    column = run * layer.run + (form.position(vector, lane) if form.bits else lane)
                    real = tirx.all(column < layer.columns, lane < layer.run // vectors)
                    value = on.x[token * layer.columns + column].astype("float32")
                    at = ((token * self.steps + run) * vectors + vector) * self.width + lane
                    put(self._inputs, at, T.if_then_else(real, value, tirx.const(0, "float32")))

    def weights(self, on: Operands, row: Expr, step: Expr) -> list[Expr]:
        form, width = on.layer.form, self.width
        if not form.bits:
            start = on.row(row) * on.layer.columns + step * width
            prefetch(on.weights[start + PREFETCH_ROWS * on.layer.columns])
            return [T.Bind(on.weights[lanes(start, width)].astype(FLOATS))]
        scale = T.Bind(on.scale(row, step))
        offset = T.Bind(scale * -form.zero)
        shifts = tirx.Ramp(tirx.const(0, "int32"), tirx.const(form.bits, "int32"), width)
        shifts = T.min(shifts, splat(31, width, "int32"))
        vectors = []
        for word in range(WORDS):
            packed = T.reinterpret("int32", on.weights[on.word_index(row, step, word)])
            codes = (splat(packed, width) >> shifts) & splat(2**form.bits - 1, width, "int32")
            vectors.append(T.Bind(codes.astype(f"float32x{width}") * scale + offset))
        return vectors

    def added(self, total: Expr, weights: list[Expr], step: Expr) -> Expr:
        for vector, weight in enumerate(weights):
            at = lanes((step * self._vectors + vector) * self.width, self.width)
            total = weight * self._inputs[at] + total
        return total


class IntegerGemv(Gemv):
    """4-bit codes times 16-bit inputs. A token's largest value gets the largest integer.

    8-bit inputs would be faster, and would cost far more accuracy than float16 does.
    """

    def __init__(self, on: Operands) -> None:
        form, columns = on.layer.form, on.layer.columns
        self.steps, self._grouped = columns // PAIR, form.layout != "ft"
        self.dtype = "float32" if self._grouped else "int32"
        self.inputs = T.alloc_buffer((on.tokens * columns,), "int16")
        self._units = T.alloc_buffer((on.tokens,), "float32")
        order = [
            half // 8 * form.run + form.position(half // 2 % WORDS, half % 2 * 4 + nibble)
            for nibble in range(4)
            for half in range(16)
        ]
        with T.serial(on.tokens) as token:
            # A float's bits are in the order of its size, and put NaN above all.
            top = on_stack(16, "int16")
            put(top, lanes(0, 16), splat(1, 16, "int16"))
            with T.serial(columns // 16) as at:
                bits = T.reinterpret("int16x16", on.x[lanes(token * columns + at * 16, 16)])
                size = bits & splat(_LARGEST, 16, "int16")
                put(top, lanes(0, 16), T.max(top[lanes(0, 16)], size))
            top_bits = reduce_lanes(top[lanes(0, 16)], T.max)
            largest = T.reinterpret("float16", top_bits).astype("float32")
            put(self._units, token, largest / _LARGEST)
            factor = T.Bind(_LARGEST / largest)
            with T.serial(self.steps) as step:
                at = lanes(token * columns + step * PAIR, PAIR)
                values = tirx.Shuffle([on.x[at]], order).astype(f"float32x{PAIR}")
                rounded = T.reinterpret(f"int32x{PAIR}", values * factor + ROUNDER)
                put(self.inputs, at, rounded.astype(f"int16x{PAIR}"))

    def weights(self, on: Operands, row: Expr, step: Expr) -> list[Expr]:
        words = on.weights[lanes(on.word_index(row, 2 * step), 2 * WORDS)]
        prefetch(on.weights[on.word_index(row + PREFETCH_ROWS, 2 * step)])
        if self._grouped:
            prefetch(on.scales(row + PREFETCH_ROWS, 2 * step))
        scales = T.Bind(on.scales(row, 2 * step, 2)) if self._grouped else None
        return unpack_int4(words, scales, on.layer.form.zero)

    def added(self, total: Expr, weights: list[Expr], step: Expr) -> Expr:
        inputs = [self.inputs[lanes(step * PAIR + 16 * n, 16)] for n in range(4)]
        return integer_sum(total, weights, inputs)

    def scaled(self, on: Operands, token: Expr, row: Expr, total: Expr) -> Expr:
        total *= self._units[on.token(token)]
        return total if self._grouped else total * on.scale(row, 0)


def unpack_int4(words: Expr, scales: Expr | None, zero: int) -> list[Expr]:
    """Four vectors of the 4-bit codes in some runs' words, and one of their scales, if given."""
    count = 2 * lane_count(words)
    halves, vectors = T.Bind(T.reinterpret(f"uint16x{count}", words)), []
    for nibble in range(4):
        codes = (halves >> splat(4 * nibble, count, "uint16")) & splat(15, count, "uint16")
        vectors.append(T.Bind(T.reinterpret(f"int16x{count}", codes) - splat(zero, count, "int16")))
    if scales is not None:
        spread = tirx.Shuffle([scales] * WORDS, [word // WORDS for word in range(count // 2)])
        vectors.append(T.Bind(spread.astype(like(spread, "float32"))))
    return vectors


def integer_sum(total: Expr, weights: list[Expr], inputs: list[Expr]) -> Expr:
    """`total` plus what `unpack_int4` gave, times four vectors of inputs."""
    products, scales = map(pair_products, weights, inputs), weights[len(inputs) :]
    if not scales:
        return reduce(add, products, total)
    return reduce(add, products).astype(like(total, "float32")) * scales[0] + total
