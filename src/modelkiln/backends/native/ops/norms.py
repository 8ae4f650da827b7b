"""RMS and layer norms of the float32 residual stream: a kernel, or the start of another one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from modelkiln.backends.native.ops.threads import WARP, all_reduce, barrier, launch, shared, strided
from modelkiln.tir import (
    Buffer,
    Expr,
    Kernel,
    T,
    argument,
    lanes,
    local,
    on_stack,
    put,
    size,
    splat,
    tirx,
)

WARPS = 8
"""The warps that norm one token. Their number decides the order of the sums."""


@dataclass(frozen=True)
class Norm:
    width: int
    centred: bool
    epsilon: float
    weight_dtype: str
    bias: bool
    out_dtype: str
    residual: bool = False


class Operands:
    """Declares the arguments: the state, the gains and the bias."""

    def __init__(self, norm: Norm, tokens: Expr) -> None:
        self.norm = norm
        self._state = argument("state", (tokens, norm.width), "float32")
        self._gains = argument("gains", (norm.width,), norm.weight_dtype)
        self._bias = argument("shift", (norm.width,), norm.weight_dtype) if norm.bias else None

    def emit(self, token: Expr, store: Callable[[Expr, Expr, int], None], *threads: Expr) -> None:
        """Norms one token, and gives `store` each column, its float32 vector and its length.

        `threads` are the lane and the warp, on a GPU.
        """
        norm = self.norm
        count, share = (
            (4, (threads[1] * WARP + threads[0], WARPS * WARP)) if threads else (8, (0, 1))
        )
        own = lanes(0, count)

        def values(source: Buffer, i: Expr, *row: Expr) -> Expr:
            return source[(*row, lanes(i * count, count))].astype(f"float32x{count}")

        def mean(term: Callable[[Expr], Expr]) -> Expr:
            sums = (local if threads else on_stack)(count, "float32")
            put(sums, own, splat(0, count, "float32"))
            with strided(norm.width // count, *share) as i:
                value = T.Bind(values(self._state, i, token))
                put(sums, own, sums[own] + term(value))
            whole = reduce(add, (sums[i] for i in range(count)))
            return T.Bind((all_reduce(whole, *threads) if threads else whole) / norm.width)

        centre = mean(lambda value: value) if norm.centred else None

        def centred(value: Expr) -> Expr:
            return value if centre is None else value - centre

        spread = T.Bind(tirx.rsqrt(mean(lambda v: centred(v) * centred(v)) + norm.epsilon))
        with strided(norm.width // count, *share) as i:
            value = centred(values(self._state, i, token))
            value = value * spread * values(self._gains, i)
            if self._bias is not None:
                value += values(self._bias, i)
            store(i * count, value, count)

    def in_shared_memory(self, lane: Expr, warp: Expr) -> Buffer:
        """The only token, normed by a GPU's block. That takes less than another launch would."""
        dtype = self.norm.out_dtype
        normed = shared(self.norm.width, dtype=dtype)

        def store(column: Expr, values: Expr, count: int) -> None:
            put(normed, lanes(column, count), values.astype(f"{dtype}x{count}"))

        self.emit(0, store, lane, warp)
        barrier()
        return normed


def kernel(norm: Norm, *, gpu: bool) -> Any:
    tokens = size("tokens")
    with Kernel() as built:
        on, shape = Operands(norm, tokens), (tokens, norm.width)
        residual = argument("residual", shape, "float32") if norm.residual else None
        out = argument("out", shape, norm.out_dtype)

        def one_token(token: Expr, *threads: Expr) -> None:
            def store(column: Expr, value: Expr, count: int) -> None:
                at = (token, lanes(column, count))
                value = value if residual is None else value + residual[at]
                put(out, at, value.astype(f"{norm.out_dtype}x{count}"))

            on.emit(token, store, *threads)

        if gpu:
            with (
                launch("blockIdx.x", tokens) as token,
                launch("threadIdx.y", WARPS) as warp,
                launch("threadIdx.x", WARP) as lane,
            ):
                one_token(token, lane, warp)
        else:
            with T.serial(tokens) as token:
                one_token(token)
    return built.function
