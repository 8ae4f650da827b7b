"""Attention on the CPU, a query and eight keys at a time. TVM's uses one core and no vectors."""

from functools import reduce
from operator import add
from typing import Any

from modelkiln.backends.native.cpu.simd import FLOATS, LANES, exp2, horizontal_sums, reduce_lanes
from modelkiln.backends.native.ops.attention import NO_SCORE, Kind, Operands
from modelkiln.backends.native.ops.threads import register
from modelkiln.families.layer import Attention
from modelkiln.tir import Expr, Kernel, T, lanes, on_stack, put, splat, tirx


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
    width, entry, every = on.attention.head_dim, _entry_of(on, token), lanes(0, LANES)
    vectors = [lanes(at, LANES) for at in range(0, width, LANES)]
    query, mixed, top, mass = on_stack(width), on_stack(width), on_stack(1), on_stack(1)
    # TVM would take minutes to simplify a key's place or its score again wherever it is used.
    places, products, weights = on_stack(LANES, "int32"), on_stack(LANES**2), on_stack(LANES)

    def stored(which: int, key: Expr, at: Expr) -> Expr:
        return on.load(which, places[key], at.base, LANES).astype(FLOATS)

    for at in vectors:
        put(query, at, on.queries[token, head, at].astype(FLOATS))
        put(mixed, at, splat(0, LANES, "float32"))
    # With no token to attend to, these give the weight that the cache's merging means by none.
    put(top, 0, T.float32(NO_SCORE))
    put(mass, 0, T.float32(1))
    first, stop = (register(end, on_stack) for end in on.seen(entry, token))
    with T.serial((stop - first + LANES - 1) // LANES) as step:
        start = register(first + step * LANES, on_stack)
        with T.serial(LANES) as key:
            put(places, key, on.place(entry, T.min(start + key, stop - 1), head).astype("int32"))
            terms = (query[at] * stored(0, key, at) for at in vectors)
            put(products, lanes(key * LANES, LANES), reduce(add, terms))
        sums = horizontal_sums([products[lanes(n * LANES, LANES)] for n in range(LANES)])
        scores = on.score(sums)
        real = tirx.Ramp(start, 1, LANES) < stop
        put(weights, every, tirx.Select(real, scores, splat(2 * NO_SCORE, LANES, "float32")))
        before = T.Bind(top[0])
        put(top, 0, T.max(before, reduce_lanes(weights[every], T.max)))
        kept = T.Bind(exp2(before - top[0]))
        put(weights, every, exp2(weights[every] - top[0]))
        put(mass, 0, mass[0] * kept + reduce_lanes(weights[every]))
        for at in vectors:
            put(mixed, at, mixed[at] * kept)
        with T.serial(T.min(stop - start, LANES)) as key:
            for at in vectors:
                put(mixed, at, stored(1, key, at) * weights[key] + mixed[at])
    for at in vectors:
        put(on.out, (token, head, at), (mixed[at] / mass[0]).astype(f"{on.dtype}x{LANES}"))
    put(on.log_weights, (token, head), top[0] + tirx.log2(mass[0]))
