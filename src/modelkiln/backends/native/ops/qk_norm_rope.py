"""QK-norm and RoPE in one kernel, for models that the KV cache's own RoPE cannot serve."""

from dataclasses import dataclass
from typing import Any

from modelkiln.backends.native.ops.threads import WARP, all_reduce, launch, strided
from modelkiln.tir import (
    Buffer,
    Expr,
    Kernel,
    T,
    argument,
    local,
    on_stack,
    put,
    size,
    tirx,
    when,
)


@dataclass(frozen=True)
class QkNormRope:
    counts: tuple[int, int, int]
    """The numbers of query, key and value heads."""
    width: int
    dtype: str
    fused: bool
    """Whether queries, keys and values come as one tensor."""
    epsilon: float | None
    """The epsilon of the query and key norms, or None without them."""
    pairs: int
    gain: float


def rope_factors(
    angles: Buffer, position: Expr, i: Expr, pairs: int, gain: float
) -> tuple[Expr, ...]:
    """The cosine and signed sine for a head's column `i`, and the column that it pairs with."""
    turns = i < 2 * pairs
    angle = T.Bind(position.astype("float32") * angles[i % max(pairs, 1)])
    cos = T.Bind(tirx.Select(turns, tirx.cos(angle) * gain, T.float32(1)))
    sin = tirx.Select(i < pairs, T.float32(-gain), T.float32(gain)) * tirx.sin(angle)
    sin = T.Bind(tirx.Select(turns, sin, T.float32(0)))
    return cos, sin, T.Bind(tirx.Select(i < pairs, i + pairs, i - pairs))


def kernel(heads: QkNormRope, *, gpu: bool) -> Any:
    """The kernel from heads, norm gains, positions and angles to one fused QKV tensor."""
    tokens, width, every = size("tokens"), heads.width, sum(heads.counts)
    with Kernel() as built:
        if heads.fused:
            inputs = [argument("qkv", (tokens, every * width), heads.dtype)] * 3
        else:
            inputs = [
                argument(name, (tokens, count * width), heads.dtype)
                for name, count in zip("qkv", heads.counts, strict=True)
            ]
        gains = [argument(f"{n}_gains", (width,), heads.dtype) for n in "qk" if heads.epsilon]
        positions = argument("positions", (tokens,), "int32", sliced=True)
        angles = argument("angles", (max(heads.pairs, 1),), "float32")
        out = argument("out", (tokens, every * width), heads.dtype)

        def one_head(token: Expr, head: Expr, lane: Expr, part: int, first: int) -> None:
            start, lanes = (head if heads.fused else head - first) * width, WARP if gpu else 1

            def read(i: Expr) -> Expr:
                value = inputs[part][token, start + i].astype("float32")
                return value * gains[part][i].astype("float32") if gains else value

            spread = T.float32(1)
            if gains and part < 2:
                squares = local(1, "float32") if gpu else on_stack(1)
                put(squares, 0, T.float32(0))
                with strided(width, lane, lanes) as i:
                    value = T.Bind(inputs[part][token, start + i].astype("float32"))
                    put(squares, 0, squares[0] + value * value)
                whole = all_reduce(squares[0], lane) if gpu else squares[0]
                spread = T.Bind(tirx.rsqrt(whole / width + heads.epsilon))
            with strided(width, lane, lanes) as i:
                value = inputs[part][token, start + i]
                if part < 2:
                    cos, sin, partner = rope_factors(
                        angles, positions[token], i, heads.pairs, heads.gain
                    )
                    value = ((read(i) * cos + read(partner) * sin) * spread).astype(heads.dtype)
                put(out, (token, head * width + i), value)

        def any_head(token: Expr, head: Expr, lane: Expr) -> None:
            for part, count in enumerate(heads.counts):
                first = sum(heads.counts[:part])
                with when(tirx.all(head >= first, head < first + count)):
                    one_head(token, head, lane, part, first)

        if gpu:
            with (
                launch("blockIdx.x", tokens) as token,
                launch("blockIdx.y", every) as head,
                launch("threadIdx.x", WARP) as lane,
            ):
                any_head(token, head, lane)
        else:
            with T.parallel(tokens * every) as task:
                any_head(task // every, task % every, 0)
    return built.function
