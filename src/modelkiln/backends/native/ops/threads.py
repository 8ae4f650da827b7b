"""Loops that run on a GPU's threads, or serially on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from modelkiln.tir import Buffer, Expr, T, local, put, tirx, when, wide

BLOCK = 256
WARP = 32


def launch(axis: str, extent: Expr) -> Expr:
    return T.launch_thread(axis, extent if isinstance(extent, int) else extent.astype("int32"))


@contextmanager
def each(count: Expr, *, gpu: bool) -> Iterator[Expr]:
    """Every index below `count`, in no particular order."""
    if not gpu:
        with T.serial(count) as index:
            yield index
        return
    with (
        when(count > 0),
        launch("blockIdx.x", (count + BLOCK - 1) // BLOCK) as block,
        launch("threadIdx.x", BLOCK) as thread,
    ):
        index = wide(block) * BLOCK + thread
        with when(index < count):
            yield index


@contextmanager
def strided(count: Expr, thread: Expr, threads: int) -> Iterator[Expr]:
    """One thread's share of the indices below `count`."""
    with T.serial((count + threads - 1) // threads) as step:
        index = step * threads + thread
        with when(index < count):
            yield index


def all_reduce(value: Expr, *threads: Expr) -> Expr:
    """The sum of a float32 over some axes of a block's threads. Each of them gets it."""
    result = local(1, "float32")
    reducer = T.comm_reducer(lambda a, b: a + b, [tirx.const(0, "float32")])
    with T.attr(reducer, "reduce_scope", T.int32(0)):
        T.evaluate(T.tvm_thread_allreduce(T.uint32(1), value, True, result[0], *threads))
    return result[0]


def register(value: Expr, room: Callable[[int, str], Buffer] = local) -> Expr:
    """Keeps an int32 in a register, or TVM would take hours to simplify each use of it."""
    variable = room(1, "int32")
    put(variable, 0, value.astype("int32"))
    return variable[0]


def shared(*shape: int, dtype: str = "float32") -> Buffer:
    return T.alloc_buffer(shape, dtype, scope="shared")


def barrier() -> None:
    T.evaluate(T.tvm_storage_sync("shared"))
