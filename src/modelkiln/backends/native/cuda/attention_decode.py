"""Attention on a GPU, for one new token of each sequence.

A block takes a few query heads that share their keys, and so reads those once. In it, each team of
lanes takes some of the keys. A long context is split over several blocks, and a second kernel
merges their results, as in Flash-Decoding.
"""

from typing import Any

from modelkiln.backends.native.ops.attention import NO_SCORE, PAGE, Operands
from modelkiln.backends.native.ops.threads import (
    BLOCK,
    WARP,
    all_reduce,
    barrier,
    each,
    launch,
    register,
    shared,
    strided,
)
from modelkiln.families.layer import Attention
from modelkiln.tir import Buffer, Expr, Kernel, T, lanes, local, put, tirx, when

SPLIT = 1024
"""The fewest keys that are worth a block of their own."""
_ENOUGH_BLOCKS = 256
_KEYS = 4
"""The keys that a team loads at once."""


def kernel(attention: Attention, dtype: str) -> Any:
    width, group = attention.head_dim, attention.heads // attention.kv_heads
    team = min(1 << (width // 8 - 1).bit_length(), WARP)
    heads = max(n for n in range(1, 5) if group % n == 0) if width <= 8 * WARP else 1
    with Kernel() as built:
        on = Operands(attention, dtype, "decode")
        blocks = on.entries * (attention.heads // heads)
        most = T.min(on.used_pages * PAGE // (on.entries * SPLIT), _ENOUGH_BLOCKS // blocks)
        splits = T.max(most, 1).astype("int32")
        # For each sequence, head and split: its values, and then their weight.
        parts = T.alloc_buffer((_ENOUGH_BLOCKS * heads, width + 1), "float32")
        with (
            launch("blockIdx.x", on.entries) as entry,
            launch("blockIdx.y", attention.heads // heads) as number,
            launch("blockIdx.z", splits) as part,
            launch("threadIdx.y", BLOCK // team) as y,
            launch("threadIdx.x", team) as x,
        ):
            count = register(splits)
            first, stop = map(register, on.seen(entry, entry))
            length = register((stop - first + count - 1) // count)
            block = _Block(on, entry, number * heads, heads, team, (x, y))
            start = register(first + part * length)
            block.attend(start, register(T.min(start + length, stop)))
            block.finish(parts, part, count)
        with when(splits > 1):
            _merge_splits(on, parts, splits)
    return built.function


def _merge_softmax(count: Expr, log_weight: Any, mass: Any, value: Any) -> tuple[Expr, Expr]:
    """Merges partial softmax sums into their weighted mean and its base 2 log-sum-exp."""
    top, whole, mixed = (local(1, "float32") for _ in range(3))
    for variable, start in ((top, NO_SCORE), (whole, 0), (mixed, 0)):
        put(variable, 0, T.float32(start))
    with T.serial(count) as n:
        put(top, 0, T.max(top[0], log_weight(n)))
    with T.serial(count) as n:
        share = T.Bind(tirx.exp2(log_weight(n) - top[0]))
        put(whole, 0, whole[0] + share * mass(n))
        put(mixed, 0, mixed[0] + share * value(n))
    return mixed[0] / whole[0], top[0] + tirx.log2(whole[0])


def _write(on: Operands, entry: Expr, head: Expr, column: Expr, value: Expr, weight: Expr) -> None:
    put(on.out, (entry, head, column), value.astype(on.dtype))
    with when(tirx.EQ(column.astype("int32"), 0)):
        put(on.log_weights, (entry, head), weight)


def _merge_splits(on: Operands, parts: Buffer, splits: Expr) -> None:
    heads, width = on.attention.heads, on.attention.head_dim
    with each(on.entries * heads * width, gpu=True) as index:
        row, column, count = register(index // width), register(index % width), register(splits)
        joined = _merge_softmax(
            count,
            lambda n: parts[row * count + n, width],
            lambda _: 1,
            lambda n: parts[row * count + n, column],
        )
        _write(on, row // heads, row % heads, column, *joined)


class _Block:
    """A block's online softmax. Each lane has `own` columns, and zeros past the last one."""

    def __init__(
        self, on: Operands, entry: Expr, head: Expr, heads: int, team: int, at: tuple[Expr, Expr]
    ) -> None:
        self.on, self.entry, self.head, self.heads, self.team = on, entry, head, heads, team
        self.x, self.y = at
        self.width, self.teams = on.attention.head_dim, BLOCK // team
        self.own = 8 * -(-self.width // (8 * team))
        self.queries, self.mixed = (local(heads * self.own, "float32") for _ in range(2))
        self.top, self.mass = (local(heads, "float32") for _ in range(2))
        with T.unroll(heads) as h:
            # With no token to attend to, these give the weight that merging means by none.
            put(self.top, h, T.float32(NO_SCORE))
            put(self.mass, h, T.float32(1))
            with T.unroll(self.own) as i:
                put(self.mixed, h * self.own + i, T.float32(0))
                put(self.queries, h * self.own + i, T.float32(0))
                with when(self._column(i) < self.width):
                    query = on.queries[entry, head + h, self._column(i)]
                    put(self.queries, h * self.own + i, query.astype("float32"))

    def _column(self, i: Expr) -> Expr:
        return (i // 8 * self.team + self.x) * 8 + i % 8

    def attend(self, first: Expr, stop: Expr) -> None:
        on, own, each_step = self.on, self.own, self.teams * _KEYS
        stored = keys, values = [local(_KEYS * own, on.dtype) for _ in range(2)]
        scores, wide = local(_KEYS, "float32"), 8 if on.dtype == "float16" else 4
        with T.serial((stop - first + each_step - 1) // each_step) as step:
            start = register(first + step * each_step + self.y * _KEYS)
            with T.unroll(_KEYS) as k:
                place = register(on.place(self.entry, T.min(start + k, stop - 1), self.head))
                with T.unroll(own // wide) as n:
                    column = T.min(self._column(n * wide), self.width - wide)
                    for which, target in enumerate(stored):
                        loaded = on.load(which, place, column // wide * wide, wide)
                        put(target, lanes(k * own + n * wide, wide), loaded)
            with T.unroll(self.heads) as h:
                before = local(1, "float32")
                put(before, 0, self.top[h])
                with T.unroll(_KEYS) as k:
                    put(scores, k, T.float32(0))
                    with T.unroll(own) as i:
                        product = self.queries[h * own + i] * keys[k * own + i].astype("float32")
                        put(scores, k, scores[k] + product)
                    # Below NO_SCORE, so that it weighs nothing even where no other key is seen.
                    score, hidden = on.score(all_reduce(scores[k], self.x)), T.float32(2 * NO_SCORE)
                    put(scores, k, tirx.Select(start + k < stop, score, hidden))
                    put(self.top, h, T.max(self.top[h], scores[k]))
                self._mix(h, T.Bind(tirx.exp2(before[0] - self.top[h])), scores, values)

    def _mix(self, h: Expr, kept: Expr, scores: Buffer, values: Buffer) -> None:
        own, mixed = self.own, self.mixed
        put(self.mass, h, self.mass[h] * kept)
        with T.unroll(own) as i:
            put(mixed, h * own + i, mixed[h * own + i] * kept)
        with T.unroll(_KEYS) as k:
            weight = T.Bind(tirx.exp2(scores[k] - self.top[h]))
            put(self.mass, h, self.mass[h] + weight)
            with T.unroll(own) as i:
                value = values[k * own + i].astype("float32")
                put(mixed, h * own + i, mixed[h * own + i] + weight * value)

    def finish(self, parts: Buffer, part: Expr, splits: Expr) -> None:
        """Joins the teams' results."""
        on, heads, width, teams = self.on, self.heads, self.width, self.teams
        mixed = shared(heads, teams, width)
        tops, masses = shared(heads, teams), shared(heads, teams)
        with T.unroll(heads) as h:
            with when(tirx.EQ(self.x, 0)):
                put(tops, (h, self.y), self.top[h])
                put(masses, (h, self.y), self.mass[h])
            with T.unroll(self.own) as i, when(self._column(i) < width):
                put(mixed, (h, self.y, self._column(i)), self.mixed[h * self.own + i])
        barrier()
        with strided(heads * width, self.y * self.team + self.x, BLOCK) as index:
            h, column = index // width, index % width
            value, weight = _merge_softmax(
                teams, lambda n: tops[h, n], lambda n: masses[h, n], lambda n: mixed[h, n, column]
            )
            with when(tirx.EQ(splits, 1)):
                _write(on, self.entry, self.head + h, column, value, weight)
            with when(splits > 1):
                row = (self.entry * on.attention.heads + self.head + h) * splits + part
                put(parts, (row, column), value)
                with when(tirx.EQ(column, 0)):
                    put(parts, (row, width), weight)
