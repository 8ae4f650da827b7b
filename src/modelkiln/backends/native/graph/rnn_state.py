"""The recurrent layers' states as MLC's engine holds them: in TVM's RNN state.

Its getter would copy a sequence's state out, and its setter back in. Ours gives the state's
address, so the kernels work in place as they do in modelkiln's engine.
"""

from typing import Any

from modelkiln.backends.native.cpu.dispatch import InnerLoop
from modelkiln.backends.native.cpu.isa import Isa
from modelkiln.backends.native.ops.threads import each
from modelkiln.runtime.engine.layer_cache import Span
from modelkiln.tir import (
    Expr,
    Kernel,
    T,
    address,
    argument,
    c_arguments,
    put,
    relax,
    size,
    te,
    tirx,
    wide,
)


@InnerLoop
def _store_address(_: Isa) -> None:
    """Stores a pointer as a number. One of TVM's passes would fail on that in a kernel."""
    source, out = c_arguments(("float32", "int64"), ())
    put(out, 0, wide(T.reinterpret("uint64", source.data)))


def _getter(floats: int, gpu: bool) -> Any:
    batch = size("batch")
    with Kernel() as kernel:
        states = argument("states", (size("slots"), 1, floats), "float32")
        slots, _ = (argument(name, (batch,), "int32", sliced=True) for name in ("slots", "ages"))
        out = argument("out", (batch,), "int64")
        with each(batch, gpu=gpu) as n:
            own = states[wide(slots[n]), 0, 0]
            if gpu:
                put(
                    out, n, T.call_pure_extern("int64", "reinterpret_cast<long long>", address(own))
                )
            else:
                _store_address.call([], [own, out[n]], [])
    return kernel.function


def add_creator(builder: Any, state_bytes: int, *, gpu: bool) -> None:
    """Adds `create_rnn_state`. The state keeps no history, whatever is asked for."""
    sizes = [size("sequences"), size("history")]
    params = [relax.Var(f"{s.name}_", relax.ShapeType([s])) for s in sizes]
    getters = relax.Tuple([builder.add_func(_getter(state_bytes // 4, gpu), "state_addresses")])
    with builder.function("create_rnn_state", params):
        empty = relax.op.builtin.alloc_tensor(relax.ShapeExpr([state_bytes // 4]), "float32", 0)
        counts = map(relax.prim_value, (1, sizes[0], 1))
        arguments = *counts, getters, getters, relax.Tuple([builder.emit(empty)])
        created = relax.call_pure_packed(
            "vm.builtin.rnn_state_create", *arguments, ty_args=relax.AnyType()
        )
        builder.emit_func_output(created)


def addresses(state: Expr, batch: Expr) -> Expr:
    """Where the states of the step's sequences lie."""
    arguments = [state, relax.prim_value(0), relax.prim_value(0)]
    kind = relax.TensorType((batch,), "int64")
    return relax.call_dps_packed("vm.builtin.rnn_state_get", arguments, kind)


def spans(states: Expr, positions: Expr, lasts: Expr = None) -> Expr:
    """Each sequence's `Span`, from the row of its last token. Without `lasts`, each has one."""

    def last(sequence: Expr) -> Expr:
        return wide(sequence if lasts is None else lasts[sequence])

    def field(sequence: Expr, number: Expr) -> Expr:
        row = tirx.if_then_else(sequence > 0, last(sequence - 1) + 1, wide(0))
        start, stop = wide(positions[row]), wide(positions[last(sequence)]) + 1
        found, *others = Span(states[sequence], row, start, stop, start, stop)
        for place, value in enumerate(others, 1):
            found = tirx.Select(number >= place, value, found)
        return found

    return te.compute((states.shape[0], len(Span._fields)), field, name="spans")
