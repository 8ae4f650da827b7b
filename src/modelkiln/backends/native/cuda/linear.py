"""A linear layer on a GPU. The number of tokens picks one of three kernels at run time.

dlight's schedules cannot follow the `ft` layout, and importing its tensor core rule alone takes
longer than compiling all of this.
"""

from typing import Any

from modelkiln.backends.native.cuda import gemm
from modelkiln.backends.native.cuda.dequantize import Dequantizer
from modelkiln.backends.native.ops import norms
from modelkiln.backends.native.ops.linear import Linear, Operands
from modelkiln.backends.native.ops.threads import (
    WARP,
    all_reduce,
    barrier,
    launch,
    register,
    shared,
    strided,
)
from modelkiln.tir import Buffer, Expr, Kernel, T, lanes, local, put, tirx, when, wide

_FEW_TOKENS = 8


def kernel(layer: Linear) -> Any:
    with Kernel() as built:
        on = Operands(layer)
        if layer.norm:
            _gemv(on, 1)
        else:
            _any_tokens(on)
    return built.function


def _any_tokens(on: Operands) -> None:
    layer = on.layer
    has_tensor_cores = layer.form.dtype == "float16"
    few = (2 * layer.experts or _FEW_TOKENS) if has_tensor_cores else 2**31
    if layer.experts:  # tokens that go to different experts have no weights to share
        with when(on.tokens <= few):
            _gemv(on, 1)
    else:
        with when(tirx.EQ(on.tokens, wide(1))):
            _gemv(on, 1)
        with when(tirx.all(on.tokens > 1, on.tokens <= few)):
            _gemv(on, 4)
    if has_tensor_cores:
        with when(on.tokens > few):
            gemm.emit(on)


def _gemv(on: Operands, tokens: int) -> None:
    """A GEMV in which threads share rows, so that a warp reads neighbouring words."""
    layer = on.layer
    by_lane = layer.form.layout == "columns"
    warps = norms.WARPS if by_lane or layer.norm else 4
    own = 1 if by_lane else (4 if tokens == 1 else 2) // layer.sides
    teams, shares = (WARP, warps) if by_lane else (warps, WARP)
    groups = (on.tokens + tokens - 1) // tokens if tokens > 1 or layer.experts else 1
    across, down = "yx" if layer.experts else "xy"  # only x may have more than 65,535 blocks
    with (
        launch(f"blockIdx.{across}", -(-layer.outputs // (teams * own))) as block,
        launch(f"blockIdx.{down}", groups) as group,
        launch("threadIdx.y", warps) as y,
        launch("threadIdx.x", WARP) as x,
    ):
        first = group * tokens
        if layer.experts:
            on, first = on.of_expert(register(on.chosen[group]), group, 1), T.int32(0)
        team, share = (x, y) if by_lane else (y, x)
        thread = _Thread(on, first, tokens, (block * teams + team) * own, own)
        normed = _normed(on, x, y) if layer.norm else None
        with strided(layer.runs, share, shares) as run:
            thread.add(run, normed)
        thread.finish(share)


def _normed(on: Operands, lane: Expr, warp: Expr) -> Buffer:
    """Each block norms the token for itself, which takes less than another launch would.

    The runs' first eights lie together, and so on, so that a warp reads neighbouring ones.
    """
    layer, dtype = on.layer, on.layer.form.dtype
    normed = shared(layer.runs * layer.run, dtype=dtype)

    def store(column: Expr, values: Expr, count: int) -> None:
        at = (column % layer.run // 8 * layer.runs + column // layer.run) * 8 + column % 8
        put(normed, lanes(at, count), values.astype(f"{dtype}x{count}"))

    on.norm.emit(0, store, lane, warp)
    barrier()
    return normed


class _Thread:
    """One thread's share of the dot products of some tokens with some outputs' rows."""

    def __init__(self, on: Operands, token: Expr, tokens: int, output: Expr, outputs: int) -> None:
        self.on, self.layer = on, on.layer
        self.token, self.tokens, self.output, self.outputs = token, tokens, output, outputs
        self.rows = outputs * on.layer.sides
        self.sums = self._zeros()

    def _zeros(self) -> Buffer:
        values = local(self.tokens * self.rows, "float32")
        with T.unroll(self.tokens * self.rows) as i:
            put(values, i, T.float32(0))
        return values

    def add(self, run: Expr, normed: Buffer | None) -> None:
        """Adds one run's products. All the rows' loads come first, so that they overlap."""
        on, layer, rows = self.on, self.layer, self.rows
        runs, inputs = Dequantizer(on, rows), local(8 * self.tokens, layer.form.dtype)
        with T.unroll(rows) as r:
            runs.load(r, layer.row_of(self.output + r // layer.sides, r % layer.sides), run)
        parts = self._zeros()
        with T.unroll(layer.run // 8) as eight, when(run * layer.run + eight * 8 < layer.columns):
            if normed is None:
                with T.unroll(self.tokens) as t:
                    start = on.token(self.token + t) * layer.columns + run * layer.run + eight * 8
                    runs.arrange(inputs, t * 8, on.x, start)
            else:
                runs.arrange(inputs, 0, normed, (eight * layer.runs + run) * 8)
            with T.unroll(rows) as r:
                runs.unpack(r, eight)
                with T.unroll(self.tokens) as t:
                    runs.add_product(parts, t * rows + r, inputs, t * 8)
        with T.unroll(self.tokens * rows) as i:
            put(self.sums, i, self.sums[i] + parts[i] * runs.factor(i % rows))

    def finish(self, share: Expr) -> None:
        layer, sums = self.layer, self.sums
        with T.unroll(self.tokens * self.rows) as i:
            put(sums, i, all_reduce(sums[i], share))
        with T.unroll(self.tokens) as t, T.unroll(self.outputs) as n:
            token, output = self.token + t, self.output + n
            with when(tirx.all(tirx.EQ(share, 0), output < layer.outputs, token < self.on.tokens)):
                first = t * self.rows + n * layer.sides
                self.on.finish(token, output, [sums[first + side] for side in range(layer.sides)])
