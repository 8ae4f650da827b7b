"""Attention on the CPU, a query at a time. TVM's kernels use one core and no vectors."""

from functools import reduce
from operator import add
from typing import Any

from modelkiln.backends.native.attention import NO_SCORE, Kind, Operands
from modelkiln.families.layer import Attention
from modelkiln.weights.ir import Expr, Kernel, T, lanes, on_stack, put, splat, tirx

_LANES = 8
_VECTOR = f"float32x{_LANES}"


def kernel(attention: Attention, dtype: str, kind: Kind) -> Any:
    with Kernel() as built:
        on = Operands(attention, dtype, kind)
        # Each core gets neighbouring tasks, so whole heads share out late tokens' longer work.
        with T.parallel(attention.heads * on.tokens) as task:
            _attend(on, T.Bind(task % on.tokens), T.Bind(task // on.tokens))
    return built.function


def _entry_of(on: Operands, token: Expr) -> Expr:
    if on.kind == "decode":
        return token
    later = on_stack(1, "int32")
    put(later, 0, T.int32(0))
    with T.serial(on.entries) as entry:
        put(later, 0, later[0] + tirx.Select(on.first_query(entry + 1) <= token, 1, 0))
    return later[0]


def _attend(on: Operands, token: Expr, head: Expr) -> None:
    width, entry = on.attention.head_dim, _entry_of(on, token)
    vectors = [lanes(at, _LANES) for at in range(0, width, _LANES)]
    query, mixed, top, mass = on_stack(width), on_stack(width), on_stack(1), on_stack(1)
    place = on_stack(1, "int32")

    def stored(which: int, at: Expr) -> Expr:
        return on.load(which, place[0], at.base, _LANES).astype(_VECTOR)

    for at in vectors:
        put(query, at, on.queries[token, head, at].astype(_VECTOR))
        put(mixed, at, splat(0, _LANES, "float32"))
    # With no token to attend to, these give the weight that the cache's merging means by none.
    put(top, 0, T.float32(NO_SCORE))
    put(mass, 0, T.float32(1))
    first, stop = on.seen(entry, token)
    with T.serial(stop - first) as step:
        # TVM would take minutes to simplify it again wherever it is used.
        put(place, 0, on.place(entry, first + step, head).astype("int32"))
        products = (query[at] * stored(0, at) for at in vectors)
        sums = T.Bind(reduce(add, products))
        score = T.Bind(on.score(reduce(add, (tirx.Shuffle([sums], [i]) for i in range(_LANES)))))
        # Of the old top and this score, the greater has the weight 1.
        lesser = T.Bind(tirx.exp2(-tirx.abs(score - top[0])))
        kept = T.Bind(tirx.Select(score > top[0], lesser, T.float32(1)))
        weight = T.Bind(tirx.Select(score > top[0], T.float32(1), lesser))
        put(top, 0, T.max(top[0], score))
        put(mass, 0, mass[0] * kept + weight)
        for at in vectors:
            put(mixed, at, mixed[at] * kept + stored(1, at) * weight)
    for at in vectors:
        put(on.out, (token, head, at), (mixed[at] / mass[0]).astype(f"{on.dtype}x{_LANES}"))
    put(on.log_weights, (token, head), top[0] + tirx.log2(mass[0]))
