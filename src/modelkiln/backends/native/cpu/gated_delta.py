"""The gated delta rule on the CPU. A task takes one value head through all the tokens.

It goes a chunk at a time, and one token is a chunk too. With D[t, s] the decay from token s to t,
and D[t] that from before the chunk, token t adds outer(k[t], u[t]) to the matrix S, where

    u[t] = beta[t] * (v[t] - D[t] * k[t] @ S - sum over s < t of D[t, s] * (k[t] @ k[s]) * u[s])
    out[t] = D[t] * q[t] @ S + sum over s <= t of D[t, s] * (q[t] @ k[s]) * u[s]

So S is read twice and written once a chunk. It is stored as blocks of 16 columns.
"""

import math
from typing import Any

from modelkiln.backends.native.cpu import recurrent
from modelkiln.backends.native.cpu.dispatch import InnerLoop
from modelkiln.backends.native.cpu.isa import Isa
from modelkiln.backends.native.cpu.simd import exp2, reduce_lanes
from modelkiln.backends.native.ops.activations import activate
from modelkiln.backends.native.ops.recurrent import CHUNK, KEY_EPSILON, Mixing, Operands
from modelkiln.families.layer import GatedDelta
from modelkiln.runtime.engine.layer_cache import Span
from modelkiln.tir import (
    Buffer,
    Expr,
    Kernel,
    T,
    address,
    c_arguments,
    lanes,
    on_stack,
    put,
    splat,
    tirx,
    when,
    wide,
)

_LANES = 16
_VECTOR = f"float32x{_LANES}"
_LEAST_LOG_DECAY = -100
"""Past this a decay leaves nothing, and would only cost the sums of a chunk their precision."""


def _vector(buffer: Buffer, start: Expr) -> Expr:
    return buffer[lanes(start, _LANES)]


def _dot(rows: Buffer, first: Expr, second: Expr, count: int) -> Expr:
    total = splat(0, _LANES, "float32")
    for i in range(0, count, _LANES):
        total = _vector(rows, first + i) * _vector(rows, second + i) + total
    return reduce_lanes(total)


@InnerLoop
def _convolve(_: Isa, taps: int, keys: int, values: int) -> None:
    """Makes tokens' queries, keys and values from their inputs, and norms the first two."""
    inputs, weights, rows, count = c_arguments(("float32",) * 3, ("count",))
    pitch = 2 * keys + values
    with T.serial(count) as token:
        with T.serial(pitch // _LANES) as n:
            total, column = splat(0, _LANES, "float32"), n * _LANES
            for tap in range(taps):
                own = _vector(weights, tap * pitch + column)
                total = _vector(inputs, (token + tap) * pitch + column) * own + total
            put(rows, lanes(token * pitch + column, _LANES), activate("silu", T.Bind(total), exp2))
        for start, scale in ((token * pitch, keys**-0.5), (token * pitch + keys, 1.0)):
            factor = T.Bind(scale / tirx.sqrt(_dot(rows, start, start, keys) + KEY_EPSILON))
            with T.serial(keys // _LANES) as n:
                at = lanes(start + n * _LANES, _LANES)
                put(rows, at, rows[at] * factor)


@InnerLoop
def _delta_chunk(isa: Isa, count: int, keys: int, values: int) -> None:
    """Takes S through `count` tokens, whose values become their outputs.

    `gates` has each token's beta, and the base 2 logarithm of its D[t].
    """
    matrix, rows, gates = c_arguments(("float32",) * 3, ())
    pitch, together = 2 * keys + values, min(2 * count, 8 if isa.lanes == _LANES else 4)

    def row(token: Expr, part: Expr) -> Expr:
        return wide(token) * pitch + wide(part) * keys

    def decay(token: Expr, since: Expr = None) -> Expr:
        return exp2(gates[2 * token + 1] - (0 if since is None else gates[2 * since + 1]))

    # Each has a token's query and then its key: their products with earlier keys, and with S.
    grams, products = on_stack(2 * count * count), on_stack(2 * count, _VECTOR)
    decays, sums, updates = (
        on_stack(2 * count),
        on_stack(together, _VECTOR),
        on_stack(count, _VECTOR),
    )
    with T.serial(count) as t:
        put(decays, 2 * t, decay(t))
        put(decays, 2 * t + 1, decay(count - 1, t))
        with T.serial(t + 1) as s:
            between = T.Bind(decay(t, s))
            for part in range(2):
                product = _dot(rows, row(t, part), row(s, 1), keys)
                put(grams, (2 * t + part) * count + s, product * between)
    with T.serial(values // _LANES) as block:
        start = T.Bind(wide(block) * keys * _LANES)
        with T.serial(2 * count // together) as group:
            for n in range(together):
                put(sums, n, splat(0, _LANES, "float32"))
            with T.serial(wide(keys)) as i:
                state = T.Bind(_vector(matrix, start + i * _LANES))
                for n in range(together):
                    token = group * (together // 2) + n // 2
                    put(sums, n, state * rows[row(token, n % 2) + i] + sums[n])
            for n in range(together):
                put(products, group * together + n, sums[n])
        with T.serial(count) as t:
            for part in range(2):
                put(sums, part, products[2 * t + part] * decays[2 * t])
            with T.serial(t) as s:
                for part in range(2):
                    put(sums, part, updates[s] * grams[(2 * t + part) * count + s] + sums[part])
            own = lanes(row(t, 2) + block * _LANES, _LANES)
            put(updates, t, (rows[own] - sums[1]) * gates[2 * t])
            put(rows, own, updates[t] * grams[2 * t * count + t] + sums[0])
        lasting = [T.Bind(updates[t] * decays[2 * t + 1]) for t in range(count)]
        with T.serial(wide(keys)) as i:
            total = _vector(matrix, start + i * _LANES) * decays[2 * count - 2]
            for t in range(count):
                total = lasting[t] * rows[row(t, 1) + i] + total
            put(matrix, lanes(start + i * _LANES, _LANES), total)


@InnerLoop
def _clear(_: Isa) -> None:
    values, count = c_arguments(("float32",), ("count",))
    with T.serial(count) as i:
        put(values, i, T.float32(0))


class _Head:
    def __init__(self, on: Operands, mixer: GatedDelta, head: Expr) -> None:
        self.on, self.mixer, self.head = on, mixer, wide(head)
        keys, values = self.sizes = mixer.key_dim, mixer.value_dim
        self.pitch, key_head = 2 * keys + values, self.head // (mixer.heads // mixer.key_heads)
        self.parts = [
            (0, key_head * keys, keys),
            (keys, (mixer.key_heads + key_head) * keys, keys),
            (2 * keys, 2 * mixer.key_heads * keys + self.head * values, values),
        ]
        """The query's, key's and value's column here, their first channel, and their size."""
        counts = (mixer.taps, mixer.taps - 1 + CHUNK, CHUNK)
        self.taps, self.inputs, self.rows = (on_stack(n * self.pitch) for n in counts)
        self.gates, self.copy = on_stack(2 * CHUNK), on_stack(keys * values)
        for part in self.parts:
            recurrent.transposed_taps(on, self.taps, self.pitch, *part)

    def emit(self, span: Span) -> None:
        floats, copy = math.prod(self.sizes), address(self.copy[0])
        stored = recurrent.pointer(span.address + self.head * floats * 4)
        with when(tirx.EQ(span.settled, wide(0))):
            _clear.call_with([], [stored], [floats])
        at = on_stack(1, "int64")
        put(at, 0, span.settled)
        with T.While(at[0] < span.stop):
            position = T.Bind(at[0])
            is_chunk = tirx.all(position >= span.start, position + CHUNK <= span.settles)
            count = T.Bind(tirx.Select(is_chunk, wide(CHUNK), wide(1)))
            self._read(span, position, count)
            with when(tirx.EQ(position, span.settles)):
                recurrent.copy(copy, stored, 4 * floats)
            for condition, size, matrix in (
                (is_chunk, CHUNK, stored),
                (tirx.all(tirx.Not(is_chunk), position < span.settles), 1, stored),
                (position >= span.settles, 1, copy),
            ):
                with when(condition):
                    pointers = [matrix, address(self.rows[0]), address(self.gates[0])]
                    _delta_chunk.call_with([size, *self.sizes], pointers, [])
            with when(position >= span.start), T.serial(count) as token:
                self._finish(token, span.row + position - span.start + token)
            put(at, 0, position + count)

    def _read(self, span: Span, position: Expr, count: Expr) -> None:
        """Fills `rows` and `gates` for some tokens."""
        on, taps, gates = self.on, self.mixer.taps, self.gates
        with T.serial(count + taps - 1) as n:
            for column, channel, size in self.parts:
                into = self.inputs[n * self.pitch + column]
                recurrent.read(on, span, (position + n - taps + 1, 0, channel), into, size)
        _convolve.call([taps, *self.sizes], [self.inputs[0], self.taps[0], self.rows[0]], [count])
        rate = T.Bind(tirx.exp(on.rates[self.head]) * -math.log2(math.e))
        with T.serial(count) as n:
            for tensor, place in ((2, 2 * n), (1, 2 * n + 1)):
                recurrent.read(on, span, (position + n, tensor, self.head), gates[place], 1)
            put(gates, 2 * n, 1 / (1 + tirx.exp(-gates[2 * n])))
            x = T.Bind(gates[2 * n + 1] + on.shifts[self.head])
            softplus = T.max(x, 0) + T.call_pure_extern("float32", "log1pf", tirx.exp(-tirx.abs(x)))
            so_far = tirx.if_then_else(n > 0, gates[2 * n - 1], T.float32(0))
            put(gates, 2 * n + 1, T.max(rate * softplus, _LEAST_LOG_DECAY) + so_far)

    def _finish(self, token: Expr, row: Expr) -> None:
        """Norms a token's output, and multiplies it by its gate."""
        on, (keys, values) = self.on, self.sizes
        start = T.Bind(token * self.pitch + 2 * keys)
        spread = T.Bind(
            tirx.rsqrt(_dot(self.rows, start, start, values) / values + on.kind.epsilon)
        )
        with T.serial(values // _LANES) as n:
            columns = lanes(self.head * values + n * _LANES, _LANES)
            gate = activate("silu", T.Bind(on.gate[row, columns].astype(_VECTOR)), exp2)
            gains = _vector(on.gains, n * _LANES).astype(_VECTOR)
            value = _vector(self.rows, start + n * _LANES) * spread * gains * gate
            put(on.out, (row, columns), value.astype(f"{on.kind.dtype}x{_LANES}"))


def kernel(kind: Mixing) -> Any:
    assert isinstance(kind.mixer, GatedDelta)
    with Kernel() as built:
        on = Operands(kind)
        with T.parallel(kind.mixer.heads) as number:
            head = _Head(on, kind.mixer, number)
            with recurrent.each_span(on) as span:
                head.emit(span)
        recurrent.remember(on)
    return built.function
