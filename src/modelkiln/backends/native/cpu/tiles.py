"""The order in which a CPU adds up a task's dot products.

It is the same for every tile and every CPU, so a token's result depends on neither.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from modelkiln.backends.native.cpu.simd import LANES
from modelkiln.tir import Buffer, Expr, T, lanes, on_stack, put, splat, when

ROWS = 2 * LANES
"""The rows of one task."""
_BLOCK = 16
"""The steps that all of a task's rows take in turn, while those inputs are in the fastest cache."""


class Tile(NamedTuple):
    """A block of dot products that is held in registers."""

    rows: int
    tokens: int
    fewest: int
    """The fewest tokens for which this tile is chosen."""


def fitting(tiles: Sequence[Tile], count: Expr) -> Iterator[Tile]:
    """Yields each tile inside a branch, which is taken if it is the first to suit `count`."""
    most = 2**31
    for tile in tiles:
        with when(T.And(count >= tile.fewest, count < most)):
            yield tile
        most = tile.fewest


class Accumulator(ABC):
    """For each token and row, `width` lanes of float32. A block adds up in `dtype`."""

    sums: Buffer
    steps: Expr
    width: int
    dtype: str
    rows = ROWS

    @abstractmethod
    def token(self, place: Expr) -> Expr:
        """Which of the inputs is at that place of a tile."""

    @abstractmethod
    def row(self, place: Expr) -> Expr:
        """What `weights` calls the row at that place of the task."""

    @abstractmethod
    def weights(self, row: Expr, step: Expr) -> list[Expr]:
        """One step's unpacked weights, which all the tokens of a tile share."""

    @abstractmethod
    def added(self, total: Expr, weights: list[Expr], step: Expr) -> Expr:
        """`total` plus one step's products. Steps are counted across all the tokens."""

    def at(self, token: Expr, row: Expr) -> Expr:
        return lanes((token * self.rows + row) * self.width, self.width)

    def fill(self, tile: Tile) -> None:
        with T.serial(tile.tokens * self.rows) as i:
            put(self.sums, self.at(0, i), splat(0, self.width, "float32"))
        # One token waits for memory, so it reads the weights in the order in which they lie.
        order = -1 if tile.tokens == 1 else 1
        counts = ((self.steps + _BLOCK - 1) // _BLOCK, self.rows // tile.rows)[::order]
        with T.serial(counts[0]) as outer, T.serial(counts[1]) as inner:
            block, group = (outer, inner)[::order]
            self._add(group * tile.rows, tile.rows, tile.tokens, block * _BLOCK)

    def _add(self, row: Expr, rows: int, tokens: int, first: Expr) -> None:
        width = self.width
        registers = on_stack(rows * tokens * width, self.dtype)
        starts, sources = on_stack(tokens, "int64"), on_stack(rows, "int64")
        with T.unroll(tokens) as t:
            put(starts, t, self.token(t) * self.steps + first)
        with T.unroll(rows) as r:
            put(sources, r, self.row(row + r).astype("int64"))
        with T.unroll(rows * tokens) as i:
            put(registers, lanes(i * width, width), splat(0, width, self.dtype))
        with T.serial(T.min(self.steps - first, _BLOCK)) as step, T.unroll(rows) as r:
            weights = self.weights(sources[r], first + step)
            with T.unroll(tokens) as t:
                own = lanes((r * tokens + t) * width, width)
                put(registers, own, self.added(registers[own], weights, starts[t] + step))
        with T.unroll(rows) as r, T.unroll(tokens) as t:
            part = registers[lanes((r * tokens + t) * width, width)].astype(f"float32x{width}")
            put(self.sums, self.at(t, row + r), self.sums[self.at(t, row + r)] + part)
