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
    gated: bool = False
    """Whether each head's queries are followed by as many gates, which are passed over."""
    value_norm: bool = False
    query_growth: tuple[float, int] | None = None
    shares_keys: bool = False
    """Whether the keys and values are copied from another layer's output of this kernel."""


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


def _sources(heads: QkNormRope, tokens: Expr) -> list[tuple[Buffer, int]]:
    """Declares the inputs. Gives those of queries, keys and values, and the heads before each."""

    def declare(name: str, count: int) -> Buffer:
        return argument(name, (tokens, count * heads.width), heads.dtype)

    queries, keys = heads.counts[0] * (1 + heads.gated), heads.counts[1]
    if not (heads.fused or heads.shares_keys):
        return [(declare(name, n), 0) for name, n in zip("qkv", (queries, keys, keys), strict=True)]
    own = declare("q", queries) if heads.shares_keys else None
    fused = declare("qkv", queries + 2 * keys)
    return [(fused if own is None else own, 0), (fused, queries), (fused, queries + keys)]


def kernel(heads: QkNormRope, *, gpu: bool) -> Any:
    """The kernel from heads, norm gains, positions and angles to one fused QKV tensor."""
    tokens, width, every = size("tokens"), heads.width, sum(heads.counts)
    with Kernel() as built:
        sources = _sources(heads, tokens)
        normed = "q" if heads.shares_keys else "qk"
        gains = [argument(f"{n}_gains", (width,), heads.dtype) for n in normed if heads.epsilon]
        positions = argument("positions", (tokens,), "int32", sliced=True)
        angles = argument("angles", (max(heads.pairs, 1),), "float32")
        out = argument("out", (tokens, every * width), heads.dtype)

        def one_head(token: Expr, head: Expr, lane: Expr, part: int, first: int) -> None:
            source, before = sources[part]
            own = (head - first) * 2 if heads.gated and part == 0 else head + (before - first)
            start, lanes = own * width, WARP if gpu else 1
            turns = part < len(normed)
            norms_values = part == 2 and heads.value_norm and not heads.shares_keys

            def read(i: Expr) -> Expr:
                value = source[token, start + i].astype("float32")
                return value * gains[part][i].astype("float32") if gains and turns else value

            spread = T.float32(1)
            if (gains and turns) or norms_values:
                squares = local(1, "float32") if gpu else on_stack(1)
                put(squares, 0, T.float32(0))
                with strided(width, lane, lanes) as i:
                    value = T.Bind(source[token, start + i].astype("float32"))
                    put(squares, 0, squares[0] + value * value)
                whole = all_reduce(squares[0], lane) if gpu else squares[0]
                spread = T.Bind(tirx.rsqrt(whole / width + heads.epsilon))
            if heads.query_growth and part == 0:
                beta, period = heads.query_growth
                periods = (positions[token] // period).astype("float32")
                spread = T.Bind(spread * (1 + beta * tirx.log(1 + periods)))
            with strided(width, lane, lanes) as i:
                value = source[token, start + i]
                if turns:
                    cos, sin, partner = rope_factors(
                        angles, positions[token], i, heads.pairs, heads.gain
                    )
                    value = ((read(i) * cos + read(partner) * sin) * spread).astype(heads.dtype)
                elif norms_values:
                    value = (read(i) * spread).astype(heads.dtype)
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
