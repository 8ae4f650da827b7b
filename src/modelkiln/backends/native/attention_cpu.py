"""Attention for one new token of each sequence, on the CPU.

TVM's kernel uses one core and no vectors, which makes it half of the work of a batch.
"""

import math
from functools import reduce
from operator import add
from typing import Any

from modelkiln.families.layer import Attention
from modelkiln.weights.ir import Expr, Kernel, T, argument, lanes, on_stack, put, size, splat, tirx

_LANES = 8
NO_SCORE = -1e30
"""What stands for minus infinity. TVM has -50,000, and Pythia's real scores go below -200,000."""


def decode(attention: Attention, dtype: str, page: int) -> Any:
    """Its arguments are those that TVM's paged KV cache gives. Keys are already rotated."""
    heads, width, batch = attention.heads, attention.head_dim, size("batch")
    vectors = range(0, width, _LANES)
    with Kernel() as kernel:
        queries = argument("queries", (batch, heads, width), dtype)
        pages = argument("pages", (size("pages"), 2, attention.kv_heads, page, width), dtype)
        starts = argument("starts", (batch + 1,), "int32", sliced=True)
        table = argument("table", (size("used"),), "int32", sliced=True)
        last_lengths = argument("last_lengths", (batch,), "int32", sliced=True)
        for name in ("key_positions", "query_positions"):
            argument(name, (batch,), "int32", sliced=True)
        out = argument("out", (batch, heads, width), dtype)
        log_weights = argument("log_weights", (batch, heads), "float32")
        T.arg("rotates", T.int32())
        *_, scale = (T.arg(name, T.float32()) for name in ("rope_scale", "rope_theta", "scale"))

        with T.parallel(batch * heads) as task:
            sequence, head = task // heads, task % heads
            count = starts[sequence + 1] - starts[sequence]
            length = T.Bind(tirx.Select(count > 0, (count - 1) * page + last_lengths[sequence], 0))
            query, mixed = on_stack(width), on_stack(width)
            top, mass = on_stack(1), on_stack(1)

            def cached(position: Expr, which: int, at: int) -> Expr:
                where = (table[starts[sequence] + position // page], which)
                row = (head // (heads // attention.kv_heads), position % page, lanes(at, _LANES))
                return pages[(*where, *row)].astype(f"float32x{_LANES}")

            for at in vectors:
                part = queries[sequence, head, lanes(at, _LANES)].astype(f"float32x{_LANES}")
                put(query, lanes(at, _LANES), part * (scale * math.log2(math.e)))
                put(mixed, lanes(at, _LANES), splat(0, _LANES, "float32"))
            # With no token to attend to, these give the weight that the other kernels mean by none.
            put(top, 0, T.float32(NO_SCORE))
            put(mass, 0, T.float32(1))
            with T.serial(length) as position:
                products = (query[lanes(at, _LANES)] * cached(position, 0, at) for at in vectors)
                sums = T.Bind(reduce(add, products))
                score = T.Bind(reduce(add, (tirx.Shuffle([sums], [i]) for i in range(_LANES))))
                # Of the old top and this score, the greater has the weight 1.
                lesser = T.Bind(tirx.exp2(-tirx.abs(score - top[0])))
                kept = T.Bind(tirx.Select(score > top[0], lesser, T.float32(1)))
                weight = T.Bind(tirx.Select(score > top[0], T.float32(1), lesser))
                put(top, 0, T.max(top[0], score))
                put(mass, 0, mass[0] * kept + weight)
                for at in vectors:
                    value = mixed[lanes(at, _LANES)] * kept + cached(position, 1, at) * weight
                    put(mixed, lanes(at, _LANES), value)
            for at in vectors:
                value = (mixed[lanes(at, _LANES)] / mass[0]).astype(f"{dtype}x{_LANES}")
                put(out, (sequence, head, lanes(at, _LANES)), value)
            put(log_weights, (sequence, head), top[0] + tirx.log2(mass[0]))
    return kernel.function
