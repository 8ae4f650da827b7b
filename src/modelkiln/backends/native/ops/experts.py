"""Sends tokens to their experts, and adds up what comes back.

Each of a token's choices gets a slot. Slots are in the order of the experts, so that an expert's
weights are read once for all its tokens.
"""

from functools import reduce
from operator import add
from typing import Any

from modelkiln.backends.native.ops.threads import each
from modelkiln.families.layer import Experts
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
    te,
    tirx,
    when,
)


def _zero(dtype: str, *, gpu: bool) -> Buffer:
    variable = (local if gpu else on_stack)(1, dtype)
    put(variable, 0, tirx.const(0, dtype))
    return variable


def _ordered(score: Expr) -> Expr:
    """A score with NaN ranked last, so that every choice names an expert."""
    return T.Bind(tirx.Select(tirx.isnan(score), tirx.min_value("float32"), score))


def top_k(experts: Experts, *, gpu: bool) -> Any:
    """The routing kernel: each token's top-k experts, best first, and their softmax weights."""
    tokens, count = size("tokens"), experts.count
    with Kernel() as kernel:
        scores = argument("scores", (tokens, count), "float32")
        ids = argument("ids", (tokens, experts.chosen), "int32")
        shares = argument("shares", (tokens, experts.chosen), "float32")
        with each(tokens * count, gpu=gpu) as index:
            token, expert = index // count, (index % count).astype("int32")
            own, ahead = _ordered(scores[token, expert]), _zero("int32", gpu=gpu)
            with T.serial(count) as other:
                theirs = _ordered(scores[token, other])
                better = tirx.any(theirs > own, tirx.all(theirs >= own, other < expert))
                put(ahead, 0, ahead[0] + tirx.Select(better, 1, 0))
            with when(ahead[0] < experts.chosen):
                mass = _zero("float32", gpu=gpu)
                with T.serial(count) as other:
                    put(mass, 0, mass[0] + tirx.exp(scores[token, other] - own))
                put(ids, (token, ahead[0]), expert)
                put(shares, (token, ahead[0]), 1 / mass[0])
    return kernel.function


def sort(experts: Experts, *, gpu: bool) -> Any:
    """The kernel that sorts choices into slots by expert, and finds each expert's first slot."""
    tokens, slots, chosen = size("tokens"), size("slots"), experts.chosen
    with Kernel() as kernel:
        ids = argument("ids", (tokens, chosen), "int32")
        slot_of = argument("slot_of", (tokens, chosen), "int32")
        token_of, expert_of = (argument(name, (slots,), "int32") for name in ("token", "expert"))
        starts = argument("starts", (experts.count + 1,), "int32")
        with each(tirx.const(experts.count + 1, "int64"), gpu=gpu) as index:
            expert, slot = index.astype("int32"), _zero("int32", gpu=gpu)
            with T.serial(tokens) as token, T.serial(chosen) as choice:
                put(slot, 0, slot[0] + tirx.Select(ids[token, choice] < expert, 1, 0))
            put(starts, index, slot[0])
            with (
                T.serial(tokens) as token,
                T.serial(chosen) as choice,
                when(tirx.EQ(ids[token, choice], expert)),
            ):
                put(slot_of, (token, choice), slot[0])
                put(token_of, slot[0], token.astype("int32"))
                put(expert_of, slot[0], expert)
                put(slot, 0, slot[0] + 1)
    return kernel.function


def combine(state: Expr, outputs: Expr, slot_of: Expr, shares: Expr, *, experts: Experts) -> Expr:
    choices = range(experts.chosen)

    def value(token: Expr, column: Expr) -> Expr:
        mixed = reduce(
            add, (shares[token, n] * outputs[slot_of[token, n], column] for n in choices)
        )
        if experts.renormalized:
            mixed /= reduce(add, (shares[token, n] for n in choices))
        return state[token, column] + mixed

    return te.compute(state.shape, value, name="combine")
