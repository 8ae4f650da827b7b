"""An encoder's attention on the CPU: flash attention, with two matrix products a block of keys.

A query's arithmetic depends only on its own sequence, so a batch changes no bit of a result.
"""

import math
from typing import Any

from modelkiln.backends.native.cpu.dispatch import InnerLoop
from modelkiln.backends.native.cpu.isa import Isa
from modelkiln.backends.native.cpu.microkernel import PANEL, TILE, Rows, multiply, pack
from modelkiln.backends.native.cpu.simd import FLOATS, LANES, exp2, reduce_lanes
from modelkiln.backends.native.ops.attention import NO_SCORE, PackedOperands
from modelkiln.backends.native.ops.threads import register
from modelkiln.families.layer import Attention
from modelkiln.tir import (
    Expr,
    Kernel,
    T,
    c_arguments,
    lanes,
    on_stack,
    put,
    splat,
    tirx,
    when,
    wide,
)

_QUERIES, _KEYS = 22 * TILE, 8 * PANEL
"""The most queries of a task, and the keys of a block."""
_WIDE = 16
_EVERY_KEY = 2**30


@InnerLoop
def _attend_packed(isa: Isa, dtype: str, width: int, pitch: int, out_pitch: int) -> None:
    """Attends `count` queries of one head, from position `first` on, to a sequence's keys.

    A query sees the keys from `behind` before it to `ahead` after it. `factors` has the scale that
    makes its products base 2 scores or, with a cap, tanh's powers, and then that cap or 0.
    """
    counts = ("first", "count", "length", "behind", "ahead")
    *buffers, first, count, length, behind, ahead = c_arguments((dtype,) * 4 + ("float32",), counts)
    queries, keys, values, out, factors = buffers
    padded, tiles = -(-width // PANEL) * PANEL, T.Bind((count + TILE - 1) // TILE)
    scaled, mixed = on_stack(_QUERIES * width), on_stack(_QUERIES * padded)
    key_panels, wide_values = on_stack(_KEYS * width), on_stack(_KEYS * padded)
    scores, tops, masses = on_stack(TILE * _KEYS), on_stack(_QUERIES), on_stack(_QUERIES * _WIDE)
    own, every, zeros = on_stack(_WIDE), lanes(0, _WIDE), splat(0, _WIDE, "float32")
    hidden = splat(NO_SCORE, _WIDE, "float32")

    def weigh(row: Expr, slot: Expr, at: Expr, present: Expr) -> None:
        """Turns a query's scores into weights, and scales what it has mixed so far to match."""
        position, vectors = T.Bind(first + row - at), T.Bind((present + _WIDE - 1) // _WIDE)
        low = T.Bind((position - behind).astype("int32"))
        high = T.Bind(T.min(position + ahead + 1, present).astype("int32"))
        put(own, every, splat(tops[row], _WIDE))
        with T.serial(vectors) as n:
            here = lanes(slot * _KEYS + n * _WIDE, _WIDE)
            with when(factors[1] > 0):
                put(scores, here, factors[1] - 2 * factors[1] / (exp2(scores[here]) + 1))
            key = tirx.Ramp((n * _WIDE).astype("int32"), 1, _WIDE)
            seen = tirx.And(key >= splat(low, _WIDE), key < splat(high, _WIDE))
            put(scores, here, tirx.Select(seen, scores[here], hidden))
            put(own, every, T.max(own[every], scores[here]))
        top = reduce_lanes(own[every], T.max)
        kept = T.Bind(exp2(tops[row] - top))
        put(tops, row, top)
        put(own, every, masses[lanes(row * _WIDE, _WIDE)] * kept)
        with T.serial(vectors) as n:
            here = lanes(slot * _KEYS + n * _WIDE, _WIDE)
            put(scores, here, tirx.Select(scores[here] <= hidden, zeros, exp2(scores[here] - top)))
            put(own, every, own[every] + scores[here])
        put(masses, lanes(row * _WIDE, _WIDE), own[every])
        for column in range(0, padded, _WIDE):
            here = lanes(row * padded + column, _WIDE)
            put(mixed, here, mixed[here] * kept)

    with T.serial(tiles * TILE) as row:
        with T.serial(width // LANES) as n:
            query = queries[lanes(T.min(row, count - 1) * pitch + n * LANES, LANES)].astype(FLOATS)
            put(scaled, lanes(row * width + n * LANES, LANES), query * factors[0])
        for column in range(0, padded, _WIDE):
            put(mixed, lanes(row * padded + column, _WIDE), zeros)
        put(masses, lanes(row * _WIDE, _WIDE), zeros)
        put(tops, row, T.float32(NO_SCORE))
    stop = T.Bind(T.min(first + count + ahead, length))
    with T.serial(T.max(first - behind, 0) // _KEYS, (stop + _KEYS - 1) // _KEYS) as block:
        at, present = T.Bind(block * _KEYS), T.Bind(T.min(stop - block * _KEYS, _KEYS))
        panels = T.Bind((present + PANEL - 1) // PANEL)
        with T.serial(panels) as n:

            def key_start(row: Expr) -> Expr:
                return T.min(at + n * PANEL + row, stop - 1) * pitch

            pack(key_panels, n * PANEL * width, keys, key_start, width)
        with T.serial(present) as key:
            for column in range(0, padded, LANES):
                value = values[lanes((at + key) * pitch + min(column, width - LANES), LANES)]
                put(wide_values, lanes(key * padded + column, LANES), value.astype(FLOATS))
        with T.serial(tiles) as tile:
            with T.serial(panels) as n:
                sums, inputs = (
                    Rows(scores, n * PANEL, _KEYS),
                    Rows(scaled, tile * TILE * width, width),
                )
                panel = Rows(key_panels, n * PANEL * width, PANEL)
                multiply(isa, sums, inputs, panel, width, add=False)
            with T.serial(wide(TILE)) as slot:
                weigh(T.Bind(tile * TILE + slot), slot, at, present)
            with T.serial(wide(padded // PANEL)) as n:
                sums, inputs = (
                    Rows(mixed, tile * TILE * padded + n * PANEL, padded),
                    Rows(scores, 0, _KEYS),
                )
                multiply(isa, sums, inputs, Rows(wide_values, n * PANEL, padded), present, add=True)
    with T.serial(count) as row:
        share = T.Bind(1 / reduce_lanes(masses[lanes(row * _WIDE, _WIDE)]))
        with T.serial(width // LANES) as n:
            mean = mixed[lanes(row * padded + n * LANES, LANES)] * share
            put(out, lanes(row * out_pitch + n * LANES, LANES), mean.astype(f"{dtype}x{LANES}"))


def kernel(attention: Attention, dtype: str) -> Any:
    width, cap, group = (
        attention.head_dim,
        attention.cap or 0,
        attention.heads // attention.kv_heads,
    )
    behind = attention.window - 1 if attention.window else _EVERY_KEY
    ahead = _EVERY_KEY if attention.mask == "bidirectional" else 0
    with Kernel() as built:
        on = PackedOperands(attention, dtype)
        tiles = (on.tokens + _QUERIES - 1) // _QUERIES
        with T.parallel(attention.heads * tiles) as number:
            first, head = (
                register(n, on_stack) for n in (number % tiles * _QUERIES, number // tiles)
            )
            factors, key = on_stack(2), attention.query_width + head // group * width
            put(factors, 0, tirx.abs(on.scale) * (math.log2(math.e) * (2 / cap if cap else 1)))
            put(factors, 1, T.float32(cap * math.log2(math.e)))
            with T.serial(on.entries) as entry:
                begin, end = on.query_starts[entry], on.query_starts[entry + 1]
                start = register(T.max(begin, first), on_stack)
                stop = register(T.min(end, first + _QUERIES), on_stack)
                with when(start < stop):
                    firsts = [
                        on.queries[start, head * width],
                        on.keys[begin, key],
                        on.values[begin, key + attention.key_width],
                        on.out[start, head * width],
                        factors[0],
                    ]
                    counts = [start - begin, stop - start, end - begin, behind, ahead]
                    _attend_packed.call(
                        [dtype, width, on.pitch, attention.query_width], firsts, counts
                    )
    return built.function
