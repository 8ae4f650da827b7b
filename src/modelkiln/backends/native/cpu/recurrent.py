"""What the CPU's recurrent kernels share: a sequence's span, and its ring of inputs."""

from collections.abc import Iterator
from contextlib import contextmanager

from modelkiln._util.tensors import width
from modelkiln.backends.native.cpu.dispatch import InnerLoop
from modelkiln.backends.native.cpu.isa import Isa
from modelkiln.backends.native.ops.recurrent import Operands
from modelkiln.runtime.engine.layer_cache import Span
from modelkiln.tir import (
    Buffer,
    Expr,
    T,
    address,
    c_arguments,
    put,
    when,
    wide,
)
from modelkiln.weights.cache_layout import matrix_bytes, ring_rows


@contextmanager
def each_span(on: Operands) -> Iterator[Span]:
    """Each sequence in turn. The address is that of this layer's part of its state."""
    with T.serial(on.sequences) as sequence:
        start, *others = (T.Bind(on.spans[sequence, n]) for n in range(len(Span._fields)))
        yield Span(T.Bind(start + on.offset[0]), *others)


def pointer(at: Expr) -> Expr:
    return T.reinterpret("handle", at)


def _in_ring(on: Operands, span: Span, position: Expr, tensor: int, column: Expr) -> Expr:
    mixer, before = on.kind.mixer, sum(int(own.shape[1]) for own in on.inputs[:tensor])
    place = position % ring_rows(mixer) * mixer.inputs + before + wide(column)
    return pointer(span.address + matrix_bytes(mixer) + place * width(on.kind.dtype))


def _in_step(on: Operands, span: Span, position: Expr, tensor: int, column: Expr) -> Expr:
    return address(on.inputs[tensor][span.row + position - span.start, wide(column)])


@InnerLoop
def _widen(_: Isa, dtype: str) -> None:
    """Copies values into float32, or writes zeros if they are not `real`."""
    source, target, count, real = c_arguments((dtype, "float32"), ("count", "real"))
    with T.If(real > 0):
        with T.Then(), T.serial(count) as i:
            put(target, i, source[i].astype("float32"))
        with T.Else(), T.serial(count) as i:
            put(target, i, T.float32(0))


def read(on: Operands, span: Span, at: tuple[Expr, int, Expr], into: Expr, count: int) -> None:
    """Widens inputs from `at` on: a position, a tensor and a column. Before 0 they are zeros."""
    position = T.Bind(at[0])
    for place, is_there in ((_in_ring, position < span.start), (_in_step, position >= span.start)):
        with when(is_there):
            pointers = [place(on, span, position, *at[1:]), address(into)]
            _widen.call_with([on.kind.dtype], pointers, [count, position + 1])


def copy(target: Expr, source: Expr, size: Expr) -> None:
    T.evaluate(T.call_extern("handle", "memcpy", target, source, wide(size)))


def remember(on: Operands) -> None:
    """Copies each sequence's last inputs into its ring, once nothing reads the ring any more."""
    with (
        each_span(on) as span,
        T.serial(T.max(span.start, span.stop - ring_rows(on.kind.mixer)), span.stop) as position,
    ):
        for tensor, own in enumerate(on.inputs):
            target, source = (at(on, span, position, tensor, 0) for at in (_in_ring, _in_step))
            copy(target, source, int(own.shape[1]) * width(on.kind.dtype))


def transposed_taps(
    on: Operands, into: Buffer, pitch: int, at: int, first: Expr, count: int
) -> None:
    """Widens the taps of `count` channels from `first` on, into column `at` of a row for each."""
    with T.serial(count) as channel:
        for tap in range(on.kind.mixer.taps):
            put(
                into, tap * pitch + at + channel, on.taps[first + channel, 0, tap].astype("float32")
            )
