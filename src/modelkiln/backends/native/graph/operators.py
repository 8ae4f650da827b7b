"""A model's small operators, as tensor expressions. On a GPU, dlight schedules them.

All of them compute in float32, whatever they read and write. Their names are symbols in a library.
"""

import math
from functools import reduce
from operator import add

from modelkiln.backends.native.ops.activations import activate, tanh
from modelkiln.families.layer import Activation
from modelkiln.families.transformer import PER_LAYER_HEADROOM
from modelkiln.runtime.engine.sampling import GREEDY
from modelkiln.tir import Expr, te, tirx
from modelkiln.weights.formats import TILE, Format


def _f32(value: Expr) -> Expr:
    return value.astype("float32")


def _in_tiles(table: Expr, row: Expr, column: Expr) -> Expr:
    """An element of a matrix whose rows take turns in tiles."""
    at, width = column * TILE + row % TILE, table.shape[1]
    return table[row // TILE * TILE + at // width, at % width]


def _tiled_code(table: Expr, row: Expr, column: Expr, form: Format) -> Expr:
    four, code = column % form.run // 4, tirx.const(0, "uint32")
    for first_word, _, count, start in form.pieces(0):
        word = _in_tiles(table, row, column // form.run * form.words + first_word + four % count)
        shift = (column % 4 * 8 + four // count * count).astype("uint32")
        code += ((word >> shift) & tirx.const(2**count - 1, "uint32")) * (1 << start)
    return code


def lookup(ids: Expr, table: Expr, scales: Expr = None, *, form: Format, width: int) -> Expr:
    def value(token: Expr, column: Expr) -> Expr:
        row = ids[token]
        if not form.bits:
            return table[row, column]
        if form.layout == "tiles":
            steps = _f32(_tiled_code(table, row, column, form)) - form.zero
            return (steps * _f32(_in_tiles(scales, row, column // form.group))).astype(form.dtype)
        shift = (column % form.per_word * form.bits).astype("uint32")
        mask = tirx.const(2**form.bits - 1, "uint32")
        code = (table[row, column // form.per_word] >> shift) & mask
        return ((_f32(code) - form.zero) * _f32(scales[row, column // form.run])).astype(form.dtype)

    return te.compute((ids.shape[0], width), value, name="lookup")


def widen(x: Expr, positions: Expr = None, *, scale: float) -> Expr:
    """Starts the residual stream. It stays in float32: some models outgrow float16 in it."""

    def value(token: Expr, column: Expr) -> Expr:
        scaled = _f32(x[token, column]) * scale
        return scaled if positions is None else scaled + _f32(positions[token, column])

    return te.compute(x.shape, value, name="widen")


def cast(x: Expr, *, dtype: str, scale: float = 1.0) -> Expr:
    return te.compute(x.shape, lambda token, i: (x[token, i] * scale).astype(dtype), name="cast")


def join(left: Expr, right: Expr) -> Expr:
    """Two matrices side by side."""
    count = left.shape[1]

    def value(token: Expr, i: Expr) -> Expr:
        return tirx.if_then_else(i < count, left[token, i], right[token, i - count])

    return te.compute((left.shape[0], count + right.shape[1]), value, name="join")


def first_columns(x: Expr, *, count: int) -> Expr:
    return te.compute((x.shape[0], count), lambda token, i: x[token, i], name="first_columns")


def rescale(x: Expr, factor: Expr) -> Expr:
    return te.compute(x.shape, lambda token, i: x[token, i] * _f32(factor[0]), name="rescale")


def gate_heads(mixed: Expr, gates: Expr, *, width: int, by_column: bool) -> Expr:
    """Attention's output times a sigmoid: of its head's gate, or of those after its queries."""

    def value(token: Expr, i: Expr) -> Expr:
        gate = gates[token, i + (i // width + 1) * width if by_column else i // width]
        return (_f32(mixed[token, i]) / (1 + tirx.exp(-_f32(gate)))).astype(mixed.dtype)

    return te.compute(mixed.shape, value, name="gate_heads")


def group_squares(x: Expr, *, width: int) -> Expr:
    """The sum of the squares of each `width` neighbouring columns."""
    k = te.reduce_axis((0, width), "k")

    def total(token: Expr, group: Expr) -> Expr:
        return te.sum(x[token, group * width + k] * x[token, group * width + k], axis=k)

    return te.compute((x.shape[0], x.shape[1] // width), total, name="group_squares")


def per_layer_inputs(
    projected: Expr, squares: Expr, gains: Expr, embeddings: Expr, *, epsilon: float
) -> Expr:
    """Each layer's normed projection of a token, mixed with that layer's embedding of it."""
    width, first = int(gains.shape[0]), embeddings.shape[1] - projected.shape[1]

    def value(token: Expr, i: Expr) -> Expr:
        spread = tirx.rsqrt(squares[token, i // width] / width + epsilon)
        normed = projected[token, i] * spread * _f32(gains[i % width])
        looked_up = _f32(embeddings[token, first + i]) * math.sqrt(width)
        return ((normed + looked_up) * math.sqrt(0.5)).astype(embeddings.dtype)

    return te.compute(projected.shape, value, name="per_layer_inputs")


def gate_layer_input(gates: Expr, inputs: Expr, layer: Expr, *, activation: Activation) -> Expr:
    """One layer's part of `per_layer_inputs`, times its activated gates."""

    def value(token: Expr, i: Expr) -> Expr:
        own = _f32(inputs[token, layer[0] * gates.shape[1] + i]) / PER_LAYER_HEADROOM
        return (activate(activation, gates[token, i]) * own).astype(inputs.dtype)

    return te.compute(gates.shape, value, name="gate_layer_input")


def mean_of_rows(x: Expr, *, group: int) -> Expr:
    """The mean of each `group` neighbouring rows."""

    def value(row: Expr, column: Expr) -> Expr:
        return reduce(add, (x[row * group + n, column] for n in range(group))) / group

    return te.compute((x.shape[0] // group, x.shape[1]), value, name="mean_of_rows")


def places(mask: Expr, *, step: int, offset: int) -> Expr:
    """`offset`, plus `step` for each token before it in its row, for all of a padded batch."""
    batch, length = mask.shape
    return te.compute(
        (batch * length,), lambda i: (i % length * step + offset).astype("int32"), name="places"
    )


def padded_starts(mask: Expr) -> Expr:
    """Where each row of a batch begins, and where its padding does. Last is the batch's end."""
    batch, length = mask.shape
    k = te.reduce_axis((0, length), "k")

    def start(i: Expr) -> Expr:
        real = mask[tirx.min(i // 2, batch - 1), k]
        return te.sum((i // 2 + i % 2 * real).astype("int32"), axis=k)

    return te.compute((2 * batch + 1,), start, name="padded_starts")


def take_rows(x: Expr, rows: Expr) -> Expr:
    return te.compute((rows.shape[0], x.shape[1]), lambda i, j: x[rows[i], j], name="take_rows")


def last_row(x: Expr) -> Expr:
    return te.compute((1, x.shape[1]), lambda _, j: x[x.shape[0] - 1, j], name="last_row")


def cap(logits: Expr, *, limit: float) -> Expr:
    return te.compute(logits.shape, lambda t, i: tanh(logits[t, i] / limit) * limit, name="cap")


def softmax(logits: Expr, temperature: Expr, *, active: int) -> Expr:
    """Softmax with temperature. Tokens from `active` on are padding, and get probability 0."""
    batch, _, vocab = logits.shape
    zero, one = tirx.const(0, "float32"), tirx.const(1, "float32")
    j, k = te.reduce_axis((0, vocab), "j"), te.reduce_axis((0, vocab), "k")
    lowest = tirx.min_value("float32")
    top = te.compute(
        (batch,), lambda b: te.max(tirx.Select(j < active, logits[b, 0, j], lowest), axis=j), "top"
    )

    def weight(b: Expr, i: Expr) -> Expr:
        greedy = tirx.Select(logits[b, 0, i] >= top[b], one, zero)
        warm = tirx.exp((logits[b, 0, i] - top[b]) / tirx.max(temperature[b], GREEDY))
        return tirx.Select(i < active, tirx.Select(temperature[b] > GREEDY, warm, greedy), zero)

    mass = te.compute((batch,), lambda b: te.sum(weight(b, k), axis=k), name="mass")
    return te.compute(logits.shape, lambda b, _, i: weight(b, i) / mass[b], name="softmax")
