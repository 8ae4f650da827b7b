"""An adapter's low-rank term on the CPU. A token's arithmetic does not depend on the others."""

from collections.abc import Callable
from functools import reduce

from modelkiln.backends.native.cpu.dispatch import InnerLoop
from modelkiln.backends.native.cpu.isa import Isa
from modelkiln.backends.native.cpu.simd import FLOATS, LANES, horizontal_sums, prefetch
from modelkiln.backends.native.ops import linear, lora
from modelkiln.tir import (
    Buffer,
    Expr,
    T,
    address,
    c_arguments,
    lanes,
    on_stack,
    put,
    splat,
    tirx,
    when,
    wide,
)

_SHARES = 2
"""The tasks that share one module's ranks."""
_SERIAL_COLUMNS = 3072
"""Up to this many, of all tokens and modules, waking the other cores costs more than it saves."""
_AHEAD = 2048
"""How many values ahead B is prefetched. It is read in short pieces, between the weights."""


def _find(table: Buffer, module: Expr) -> tuple[Expr, Expr]:
    """Where a module's matrices begin in its adapter, and their rank."""
    return T.Bind(wide(table[2 * module]) * LANES), T.Bind(wide(table[2 * module + 1]))


@InnerLoop
def _shrink(_: Isa, dtype: str, columns: int) -> None:
    """Multiplies a token by its `share` of the rows of A, eight at a time."""
    dtypes, counts = ("int32", "float16", dtype, "float32"), ("module", "rows", "share")
    table, values, x, shrunk, module, rows, share = c_arguments(dtypes, counts)
    start, rank = _find(table, module)
    count, eights = 16 if columns % 16 == 0 else LANES, rank >> wide(3)
    sums, floats = on_stack(LANES * count), f"float32x{count}"
    accumulators = [lanes(row * count, count) for row in range(LANES)]
    with T.serial((eights + 1 - share) >> wide(1)) as turn:
        first = T.Bind((_SHARES * turn + share) * LANES)
        at = T.Bind(start + first * columns)
        for own in accumulators:
            put(sums, own, splat(0, count, "float32"))
        with T.serial(wide(columns // count)) as step:
            inputs = T.Bind(x[lanes(step * count, count)].astype(floats))
            for line in range(0, LANES * count, 32):
                prefetch(values[at + LANES * (columns + step * count) + line])
            for row, own in enumerate(accumulators):
                weights = values[lanes(at + row * columns + step * count, count)].astype(floats)
                put(sums, own, weights * inputs + sums[own])
        bias = values[lanes(start + rank * (columns + rows) + first, LANES)].astype(FLOATS)
        put(
            shrunk, lanes(first, LANES), horizontal_sums([sums[own] for own in accumulators]) + bias
        )


@InnerLoop
def _expand(_: Isa) -> None:
    """Multiplies a token's results of A by eight rows of B."""
    dtypes, counts = ("int32", "float16", "float32", "float32"), ("module", "columns", "row")
    table, values, shrunk, terms, module, columns, row = c_arguments(dtypes, counts)
    start, rank = _find(table, module)
    first = T.Bind(start + rank * (columns + row))
    total, every = on_stack(LANES), lanes(0, LANES)
    put(total, every, splat(0, LANES, "float32"))
    with T.serial(rank >> wide(3)) as step:
        at = T.Bind(first + step * LANES**2)
        for line in (0, 32):
            prefetch(values[at + _AHEAD + line])
        columns_of_b = [values[lanes(at + n * LANES, LANES)].astype(FLOATS) for n in range(LANES)]
        products = [b * splat(shrunk[step * LANES + n], LANES) for n, b in enumerate(columns_of_b)]
        halves = (
            reduce(lambda done, one: one + done, part) for part in (products[:4], products[4:])
        )
        put(total, every, total[every] + (next(halves) + next(halves)))
    put(terms, every, total[every])


def _pointers(on: lora.Operands, token: Expr, *elements: Expr) -> list[Expr]:
    """A token's adapter, as its table and as its values, and then some buffers' elements."""
    return [T.reinterpret("handle", on.adapters[token])] * 2 + list(map(address, elements))


def _choose(values: list[int], number: Expr) -> Expr:
    return sum(wide(tirx.EQ(number, wide(n))) * value for n, value in enumerate(values))


def shrink(on: linear.Operands) -> None:
    """Emits the products of each token with its adapter's A, in a layer that takes adapters."""
    if (own := on.lora) is None:
        return
    layer, modules = on.layer, len(on.layer.lora_rows)
    own.shrunk = T.alloc_buffer(own.shape, "float32")

    def task(number: Expr) -> None:
        token, module = T.Bind(number // (modules * _SHARES)), T.Bind(number // _SHARES % modules)
        with when(tirx.NE(own.adapters[token], wide(0))):
            rows = _choose([-(-rows // LANES) * LANES for rows in layer.lora_rows], module)
            elements = on.x[token * layer.columns], own.shrunk[token, module, 0]
            counts = own.module[0] + module, rows, number % _SHARES
            constants = layer.form.dtype, layer.columns
            _shrink.call_with(constants, _pointers(own, token, *elements), counts)

    with T.If(on.tokens * modules * layer.columns <= _SERIAL_COLUMNS):
        with T.Then(), T.serial(on.tokens * modules * _SHARES) as number:
            task(number)
        with T.Else(), T.parallel(on.tokens * modules * _SHARES) as number:
            task(number)


def _emit_terms(on: linear.Operands, token: Expr, row: Expr, into: Expr) -> None:
    """Stores the terms of the eight rows from `row`, a multiple of eight, from an element on."""
    assert on.lora
    own, firsts = on.lora, lora.first_rows(on.layer.lora_rows)
    module = T.Bind(sum((wide(row >= start) for start in firsts[1:]), wide(0)))
    counts = own.module[0] + module, on.layer.columns, row - _choose(firsts, module)
    _expand.call_with([], _pointers(own, token, own.shrunk[token, module, 0], into), counts)


def _terms(on: linear.Operands, token: Expr, output: Expr) -> Buffer:
    layer, terms = on.layer, on_stack(2 * LANES)
    if layer.outputs % LANES == 0:
        for side in range(layer.sides):
            _emit_terms(on, token, T.Bind(wide(output) + side * layer.outputs), terms[side * LANES])
        return terms
    # Only a vocabulary has such a size. Its last outputs then begin between two multiples.
    for n, row in enumerate([wide(output), wide(T.min(output + LANES, layer.outputs) - 1)]):
        _emit_terms(on, token, T.Bind(row // LANES * LANES), terms[n * LANES])
    put(terms, lanes(0, LANES), T.Bind(terms[lanes(output % LANES, LANES)]))
    return terms


def with_terms(
    on: linear.Operands, token: Expr, output: Expr, finish: Callable[[Buffer], None]
) -> None:
    """Emits `finish`, with the terms of eight outputs on each side, or None if there are none.

    Adding zeros would round a token that has no adapter otherwise than the base's own kernel does.
    """
    if on.lora is None:
        finish(None)
        return
    with T.If(tirx.NE(on.lora.adapters[token], wide(0))):
        with T.Then():
            finish(_terms(on, token, output))
        with T.Else():
            finish(None)


def plus_terms(totals: list[Expr], terms: Buffer, lane: Expr) -> list[Expr]:
    """One output's sum on each side, with its terms if there are any."""
    if terms is None:
        return totals
    return [total + terms[side * LANES + lane] for side, total in enumerate(totals)]
