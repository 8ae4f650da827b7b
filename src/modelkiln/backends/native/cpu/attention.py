"""Attention on the CPU. TVM's uses one core and no vectors.

A task takes a few queries that share their keys through the pages, each of which it widens to
float32 once. A query's arithmetic depends only on the keys that it sees, and so is the same in any
task and for any kind of kernel.
"""

import math
from functools import reduce
from typing import Any

from modelkiln.backends.native.cpu.dispatch import InnerLoop
from modelkiln.backends.native.cpu.isa import Isa
from modelkiln.backends.native.cpu.simd import (
    FLOATS,
    LANES,
    concat,
    exp2,
    horizontal_add,
    prefetch,
    reduce_lanes,
)
from modelkiln.backends.native.ops.attention import IMAGE, NO_SCORE, Kind, Operands
from modelkiln.backends.native.ops.threads import register
from modelkiln.families.layer import Attention
from modelkiln.runtime.engine.cache_sizes import PAGE
from modelkiln.tir import (
    Buffer,
    Expr,
    Kernel,
    T,
    c_arguments,
    flat,
    lanes,
    on_stack,
    put,
    splat,
    tirx,
    when,
    wide,
)

_LOG2_E = math.log2(math.e)
_QUERIES = 32
"""The most queries of a task, unless more heads than that share their keys."""
_ENOUGH_HEADS = 4
"""With fewer key heads, each query head is a task, or decoding would leave cores idle."""


def _padded(width: int) -> int:
    return -(-width // PAGE) * PAGE


@InnerLoop
def _attend_page(_: Isa, dtype: str, width: int) -> None:
    """Adds the `length` keys from `at` on to the online softmax of some queries.

    A vector is always 16 floats. A query's mass has a lane for each key of a page.
    """
    dtypes = ("float32",) * 5 + ("int32", dtype, dtype)
    *buffers, pitch, at, length, count = c_arguments(dtypes, ("pitch", "at", "length", "count"))
    queries, mixed, masses, tops, cap, spans, *stored = buffers
    padded, every = _padded(width), lanes(0, PAGE)
    columns = range(0, padded, PAGE)
    keys, values = page = [on_stack(PAGE * padded) for _ in stored]
    for source, target in zip(stored, page, strict=True):
        with T.serial(wide(PAGE)) as key:
            start = T.Bind(T.min(key, length - 1) * pitch)
            for column in columns:
                real = min(width - column, PAGE)
                part = source[lanes(start + column, real)].astype(f"float32x{real}")
                whole = part if real == PAGE else concat(part, splat(0, real, "float32"))
                put(target, lanes(key * padded + column, PAGE), whole)

    def products(query: list[Expr], key: Expr) -> Expr:
        own = [keys[lanes(key * padded + column, PAGE)] for column in columns]
        pairs = zip(query[1:], own[1:], strict=True)
        return T.Bind(reduce(lambda total, p: p[0] * p[1] + total, pairs, query[0] * own[0]))

    # Values pass through the stack, or TVM would take minutes to simplify each use of them.
    sums, weights, most, own = map(on_stack, (4 * PAGE, PAGE, 1, padded))
    with T.serial(count) as row:
        first = T.Bind(T.max(spans[2 * row] - at.astype("int32"), 0))
        stop = T.Bind(T.min(spans[2 * row + 1] - at.astype("int32"), PAGE))
        with when(first < stop):
            query = [T.Bind(queries[lanes(row * padded + column, PAGE)]) for column in columns]
            with T.serial(4) as quartet:
                four = [products(query, 4 * quartet + n) for n in range(4)]
                put(sums, lanes(quartet * PAGE, PAGE), _quarter_sums(four))
            put(weights, every, _quarter_sums([sums[lanes(n * PAGE, PAGE)] for n in range(4)]))
            with when(cap[0] > 0):
                put(weights, every, cap[0] - 2 * cap[0] / (exp2(weights[every]) + 1))
            key = tirx.Ramp(0, 1, PAGE)
            seen = tirx.And(key >= splat(first, PAGE), key < splat(stop, PAGE))
            put(weights, every, tirx.Select(seen, weights[every], splat(NO_SCORE, PAGE, "float32")))
            put(most, 0, reduce_lanes(weights[every], T.max))
            top, mass = most[0], lanes(row * PAGE, PAGE)
            for column in columns:
                put(own, lanes(column, PAGE), mixed[lanes(row * padded + column, PAGE)])
            with when(top > tops[row]):
                kept = T.Bind(exp2(tops[row] - top))
                put(tops, row, top)
                put(masses, mass, masses[mass] * kept)
                for column in columns:
                    put(own, lanes(column, PAGE), own[lanes(column, PAGE)] * kept)
            shares = exp2(weights[every] - tops[row])
            put(weights, every, tirx.Select(seen, shares, splat(0, PAGE, "float32")))
            put(masses, mass, masses[mass] + weights[every])
            with T.serial(first, stop) as key:
                for column in columns:
                    value, vector = values[lanes(key * padded + column, PAGE)], lanes(column, PAGE)
                    put(own, vector, value * weights[key] + own[vector])
            for column in columns:
                put(mixed, lanes(row * padded + column, PAGE), own[lanes(column, PAGE)])


def _quarter_sums(four: list[Expr]) -> Expr:
    """One vector, with the sum of each four neighbouring lanes of these."""
    return horizontal_add(horizontal_add(*four[:2]), horizontal_add(*four[2:]))


def kernel(attention: Attention, dtype: str, kind: Kind) -> Any:
    group = attention.heads // attention.kv_heads
    heads = group if attention.kv_heads >= _ENOUGH_HEADS else 1
    most = 1 if kind == "decode" else max(_QUERIES // heads, 1)
    with Kernel() as built:
        on = Operands(attention, dtype, kind)
        tiles = (on.tokens + most - 1) // most
        # Each core gets neighbouring tasks, so whole heads share out late tokens' longer work.
        with T.parallel(attention.heads // heads * tiles) as number:
            first, head = (register(n, on_stack) for n in (number % tiles * most, number // tiles))
            task = _Task(on, head * heads, heads, most * heads)
            if kind == "decode":
                task.emit(first, first, 1)
            else:
                with T.serial(on.entries) as entry:
                    start = register(T.max(on.query_starts[entry], first), on_stack)
                    stop = register(T.min(on.query_starts[entry + 1], first + most), on_stack)
                    with when(start < stop):
                        task.emit(entry, start, stop - start)
    return built.function


class _Task:
    """The softmax of some tokens' queries, for `heads` heads from `head` on."""

    def __init__(self, on: Operands, head: Expr, heads: int, rows: int) -> None:
        self.on, self.head, self.heads = on, head, heads
        self.width, self.padded = on.attention.head_dim, _padded(on.attention.head_dim)
        self.queries, self.mixed = (on_stack(rows * self.padded) for _ in range(2))
        self.masses, self.tops = on_stack(rows * PAGE), on_stack(rows)
        self.spans, self.seen_by_any = on_stack(2 * rows, "int32"), on_stack(2, "int32")

    def emit(self, entry: Expr, first: Expr, tokens: Expr) -> None:
        on, rows = self.on, tokens * self.heads
        put(self.seen_by_any, 0, T.int32(2**31 - 1))
        put(self.seen_by_any, 1, T.int32(0))
        with T.serial(rows) as row:
            self._begin(entry, row, first + row // self.heads, self.head + row % self.heads)
        cap = on_stack(1)
        put(cap, 0, T.float32((on.attention.cap or 0) * _LOG2_E))
        stop = self.seen_by_any[1]
        with T.serial(self.seen_by_any[0] // PAGE, (stop + PAGE - 1) // PAGE) as page:
            at = page * PAGE
            stored, pitch = self._page(entry, page, T.min(page + 1, (stop - 1) // PAGE))
            state = (self.queries, self.mixed, self.masses, self.tops, cap, self.spans)
            firsts = [*(buffer[0] for buffer in state), *stored]
            counts = [pitch, at, T.min(stop - at, PAGE), rows]
            _attend_page.call([on.dtype, self.width], firsts, counts)
        with T.serial(rows) as row:
            self._finish(row, first + row // self.heads, self.head + row % self.heads)

    @property
    def _is_image(self) -> Expr:
        return tirx.abs(self.on.scale) > math.sqrt(IMAGE)

    def _seen(self, entry: Expr, token: Expr) -> tuple[Expr, Expr]:
        """The first of the entry's keys that a query sees, and one past the last."""
        on, window = self.on, self.on.attention.window
        if on.kind == "fresh":
            after = stop = register(token + 1 - on.query_starts[entry], on_stack)
            if on.attention.mask != "causal":
                length = on.query_starts[entry + 1] - on.query_starts[entry]
                stop = register(tirx.Select(self._is_image, length, after), on_stack)
        else:
            after = register(on.positions[token] + 1 - on.offsets[entry], on_stack)
            pages = on.page_starts[entry + 1] - on.page_starts[entry]
            length = tirx.Select(pages > 0, (pages - 1) * PAGE + on.last_lengths[entry], 0)
            both_ways = on.attention.mask == "bidirectional"
            stop = register(length if both_ways else T.min(after, length), on_stack)
        if window is None:
            return T.int32(0), stop
        return tirx.Select(on.scale < 0, T.max(after - window, 0), 0), stop

    def _begin(self, entry: Expr, row: Expr, token: Expr, head: Expr) -> None:
        """Scales a query, so that its products are base 2 scores or, with a cap, tanh's powers."""
        on, cap, start = self.on, self.on.attention.cap, row * self.padded
        first, stop = self._seen(entry, token)
        put(self.spans, 2 * row, first)
        put(self.spans, 2 * row + 1, stop)
        put(self.seen_by_any, 0, T.min(self.seen_by_any[0], T.min(self.spans[2 * row], stop)))
        put(self.seen_by_any, 1, T.max(self.seen_by_any[1], stop))
        scale = tirx.abs(on.scale)
        if on.attention.mask != "causal":
            scale = tirx.Select(self._is_image, scale / IMAGE, scale)
        factor = T.Bind(scale * (_LOG2_E * (2 / cap if cap else 1)))
        with T.serial(self.padded // PAGE) as n:
            for buffer in (self.queries, self.mixed):
                put(buffer, lanes(start + n * PAGE, PAGE), splat(0, PAGE, "float32"))
        with T.serial(self.width // LANES) as n:
            query = on.queries[token, head, lanes(n * LANES, LANES)].astype(FLOATS)
            put(self.queries, lanes(start + n * LANES, LANES), query * factor)
        put(self.masses, lanes(row * PAGE, PAGE), splat(0, PAGE, "float32"))
        put(self.tops, row, T.float32(NO_SCORE))

    def _page(self, entry: Expr, page: Expr, following: Expr) -> tuple[list[Expr], int]:
        """The first of a page's keys and of its values, and the distance between two of them."""
        on, width, kv_heads = self.on, self.width, self.on.attention.kv_heads
        shared = wide(self.head // (on.attention.heads // kv_heads))
        keys: Buffer = flat(on.keys, math.prod(on.keys.shape))
        if on.kind == "fresh":
            at = T.Bind((wide(on.query_starts[entry] + page * PAGE) * kv_heads + shared) * width)
            return [keys[at], flat(on.values, math.prod(on.keys.shape))[at]], kv_heads * width

        def starts(number: Expr) -> list[Expr]:
            stored = T.Bind(wide(on.table[on.page_starts[entry] + number]))
            return [((2 * stored + n) * kv_heads + shared) * PAGE * width for n in range(2)]

        for start in starts(following):
            with T.serial(PAGE * width // 32) as line:
                prefetch(keys[start + 32 * line])
        return [keys[start] for start in starts(page)], width

    def _finish(self, row: Expr, token: Expr, head: Expr) -> None:
        """A query that saw no key gets the weight that the cache's merging means by none."""
        on, total = self.on, reduce_lanes(self.masses[lanes(row * PAGE, PAGE)])
        mass = T.Bind(tirx.Select(total <= 0, T.float32(1), total))
        with T.serial(self.width // LANES) as n:
            mean = self.mixed[lanes(row * self.padded + n * LANES, LANES)] / mass
            put(on.out, (token, head, lanes(n * LANES, LANES)), mean.astype(f"{on.dtype}x{LANES}"))
        put(on.log_weights, (token, head), self.tops[row] + tirx.log2(mass))
