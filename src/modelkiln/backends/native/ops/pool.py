"""Puts a step's keys and values into a layer's pages, in one of the engine's own pools."""

from dataclasses import dataclass
from typing import Any

from modelkiln.backends.native.ops.threads import each
from modelkiln.runtime.engine.cache_sizes import PAGE
from modelkiln.tir import Kernel, T, argument, lanes, put, size, when


@dataclass(frozen=True)
class Append:
    heads: int
    kv_heads: int
    width: int
    dtype: str


def append(kind: Append, *, gpu: bool) -> Any:
    """The kernel that stores each token's keys and values at its place, and gives its queries.

    Attention reads the queries, and so cannot be moved before the pages are written.
    """
    tokens, count = size("tokens"), 1 if gpu else 8
    every, steps = kind.heads + 2 * kind.kv_heads, kind.width // count
    with Kernel() as built:
        qkv = argument("qkv", (tokens, every * kind.width), kind.dtype)
        places = argument("places", (tokens,), "int32", sliced=True)
        pages = argument("pages", (size("pages"), 2, kind.kv_heads, PAGE, kind.width), kind.dtype)
        queries = argument("queries", (tokens, kind.heads, kind.width), kind.dtype)
        with each(tokens * every * steps, gpu=gpu) as index:
            token, head = index // (every * steps), index // steps % every
            column = index % steps * count if gpu else lanes(index % steps * count, count)
            value = T.Bind(qkv[token, head * kind.width + column])
            with when(head < kind.heads):
                put(queries, (token, head, column), value)
            with when(head >= kind.heads):
                place, own = T.Bind(places[token].astype("int64")), head - kind.heads
                at = (place // PAGE, own // kind.kv_heads, own % kind.kv_heads, place % PAGE)
                put(pages, (*at, column), value)
    return built.function
