"""Prefilling attention on a GPU, for models with a window or a cap, which TVM's kernels lack.

A block takes a few neighbouring queries of one head through the keys that they see, a tile at a
time. Each thread first scores one key of the tile, and then mixes one column of the values.
"""

from typing import Any

from modelkiln.backends.native.ops.attention import NO_SCORE, Kind, Operands
from modelkiln.backends.native.ops.threads import WARP, barrier, launch, register, shared
from modelkiln.families.layer import Attention
from modelkiln.tir import Expr, Kernel, T, lanes, local, put, tirx, when

_QUERIES = 8
_SHARED = 4096
"""The most queries times threads. Two float32 arrays of that size fit in shared memory."""


def kernel(attention: Attention, dtype: str, kind: Kind) -> Any:
    with Kernel() as built:
        on = Operands(attention, dtype, kind)
        threads = -(-attention.head_dim // WARP) * WARP
        rows = min(_QUERIES, _SHARED // threads)
        # Each entry may end in a block that it does not fill.
        blocks = on.tokens // rows + on.entries
        with (
            launch("blockIdx.x", blocks) as block,
            launch("blockIdx.y", attention.heads) as head,
            launch("threadIdx.x", threads) as thread,
        ):
            _Block(on, rows, threads, block, head, thread).emit()
    return built.function


def _share_of(on: Operands, rows: int, block: Expr) -> tuple[Expr, Expr, Expr]:
    """A block's entry, its first query and how many it has. A spare block has none."""
    found, left = local(3, "int32"), local(1, "int32")
    for i in range(3):
        put(found, i, T.int32(0))
    put(left, 0, block)
    with T.serial(on.entries.astype("int32")) as entry:
        count = T.Bind(on.first_query(entry + 1) - on.first_query(entry))
        with when(tirx.all(left[0] >= 0, left[0] * rows < count)):
            put(found, 0, entry)
            put(found, 1, on.first_query(entry) + left[0] * rows)
            put(found, 2, T.min(count - left[0] * rows, rows))
        put(left, 0, left[0] - (count + rows - 1) // rows)
    return found[0], found[1], found[2]


class _Block:
    def __init__(
        self, on: Operands, rows: int, threads: int, block: Expr, head: Expr, thread: Expr
    ) -> None:
        self.on, self.rows, self.threads, self.head, self.thread = on, rows, threads, head, thread
        self.width = on.attention.head_dim
        self.entry, self.first, self.count = _share_of(on, rows, block)
        self.queries, self.weights = shared(rows, self.width), shared(rows, threads)
        self.places = shared(threads, dtype="int32")
        # The first threads each keep one query's top score and total weight, and tell the others.
        self.top, self.mass = local(1, "float32"), local(1, "float32")
        self.tops, self.masses, self.kept = shared(rows), shared(rows), shared(rows)
        self.mixed, self.scores = local(rows, "float32"), local(rows, "float32")
        tokens = (register(self._token(row)) for row in range(rows))
        self.seen = [tuple(map(register, on.seen(self.entry, token))) for token in tokens]

    def _token(self, row: Expr) -> Expr:
        """Rows past the last query repeat it, and are not written."""
        return self.first + T.max(T.min(row, self.count - 1), 0)

    def emit(self) -> None:
        on, thread, head = self.on, self.thread, self.head
        with T.unroll(self.rows) as row:
            put(self.mixed, row, T.float32(0))
            with when(thread < self.width):
                query = on.queries[self._token(row), head, thread]
                put(self.queries, (row, thread), query.astype("float32"))
        put(self.top, 0, T.float32(NO_SCORE))
        put(self.mass, 0, T.float32(1))
        barrier()
        # Queries of one entry may belong to different sequences, and so be in any order.
        first, stop = self.seen[0]
        for low, high in self.seen[1:]:
            first, stop = register(T.min(first, low)), register(T.max(stop, high))
        keys = register(tirx.Select(self.count > 0, stop - first, 0))
        with T.serial((keys + self.threads - 1) // self.threads) as tile:
            length = register(T.min(keys - tile * self.threads, self.threads))
            self._score(first + tile * self.threads, length)
            self._weigh(length)
            self._mix(length)
        with when(thread < self.rows):
            put(self.masses, thread, self.mass[0])
        barrier()
        with T.unroll(self.rows) as row, when(tirx.all(row < self.count, thread < self.width)):
            value = self.mixed[row] / self.masses[row]
            put(on.out, (self.first + row, head, thread), value.astype(on.dtype))
        with when(thread < self.count):
            weight = self.top[0] + tirx.log2(self.mass[0])
            put(on.log_weights, (self.first + thread, head), weight)

    def _score(self, start: Expr, length: Expr) -> None:
        on, thread = self.on, self.thread
        step = 8 if on.dtype == "float16" else 4
        part, key = local(step, on.dtype), start + thread
        with when(thread < length):
            place = register(on.place(self.entry, key, self.head))
            put(self.places, thread, place)
            with T.unroll(self.rows) as row:
                put(self.scores, row, T.float32(0))
            with T.serial(self.width // step) as at:
                put(part, lanes(0, step), on.load(0, place, at * step, step))
                with T.unroll(step) as i, T.unroll(self.rows) as row:
                    product = self.queries[row, at * step + i] * part[i].astype("float32")
                    put(self.scores, row, self.scores[row] + product)
            for row, (low, high) in enumerate(self.seen):
                # Below NO_SCORE, so that it weighs nothing even where no other key is seen.
                hidden, is_seen = T.float32(2 * NO_SCORE), tirx.all(low <= key, key < high)
                put(self.scores, row, tirx.Select(is_seen, on.score(self.scores[row]), hidden))
                put(self.weights, (row, thread), self.scores[row])
        barrier()

    def _weigh(self, length: Expr) -> None:
        """Turns the tile's scores into weights, relative to each query's top score so far."""
        thread, before = self.thread, local(1, "float32")
        with when(thread < self.rows):
            put(before, 0, self.top[0])
            with T.serial(length) as key:
                put(self.top, 0, T.max(self.top[0], self.weights[thread, key]))
            put(self.kept, thread, tirx.exp2(before[0] - self.top[0]))
            put(self.tops, thread, self.top[0])
        barrier()
        with when(thread < length):
            for row in range(self.rows):
                put(self.weights, (row, thread), tirx.exp2(self.scores[row] - self.tops[row]))
        barrier()
        with when(thread < self.rows):
            put(self.mass, 0, self.mass[0] * self.kept[thread])
            with T.serial(length) as key:
                put(self.mass, 0, self.mass[0] + self.weights[thread, key])

    def _mix(self, length: Expr) -> None:
        with when(self.thread < self.width):
            with T.unroll(self.rows) as row:
                put(self.mixed, row, self.mixed[row] * self.kept[row])
            with T.serial(length) as key:
                loaded = self.on.load(1, self.places[key], self.thread)
                value = T.Bind(loaded.astype("float32"))
                with T.unroll(self.rows) as row:
                    put(self.mixed, row, self.mixed[row] + self.weights[row, key] * value)
        barrier()
