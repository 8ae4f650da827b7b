"""TVM, and a few words for writing kernels with its IR builder."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelkiln.errors import InputError


@contextmanager
def importing_tvm() -> Iterator[None]:
    """Hides torch while TVM is imported, which saves seconds and hundreds of megabytes."""
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs TVM ({error}). Install modelkiln with its `build` extra, or run "
            "`make setup`."
        ) from error
    finally:
        if hide_torch:
            del sys.modules["torch"]


with importing_tvm():
    import tvm
    from tvm import relax, te, tirx
    from tvm.script.ir_builder import IRBuilder
    from tvm.tirx.script import builder as T  # noqa: N812

__all__ = ["T", "relax", "te", "tirx", "tvm"]

Expr = Any
Buffer = Any


def cpu_target(cpu: str, *more: str) -> Any:
    """LLVM's target: x86-64 with AVX2, FMA and F16C (2013 and later), or baseline aarch64."""
    features: dict[str, object] = {"mcpu": "x86-64-v3"} if cpu == "x86_64" else {}
    if named := more if cpu == "x86_64" else ("neon", *more):
        features["mattr"] = [f"+{name}" for name in named]
    return tvm.target.Target({"kind": "llvm", "mtriple": f"{cpu}-linux-gnu", **features})


class Kernel:
    """`with Kernel() as kernel:` records one function, which is then `kernel.function`."""

    def __init__(self, attributes: dict[str, object] | None = None) -> None:
        self._builder = IRBuilder()
        self._attributes = {"tirx.noalias": True, "tirx.is_scheduled": True, **(attributes or {})}

    def __enter__(self) -> "Kernel":
        self._builder.__enter__()
        self._frame = T.prim_func(private=True, s_tir=True)
        self._frame.__enter__()
        T.func_attr(self._attributes)
        return self

    def __exit__(self, *failure: object) -> None:
        self._frame.__exit__(*failure)
        self._builder.__exit__(*failure)

    @property
    def function(self) -> Any:
        return self._builder.get()


def write_c_functions(bodies: Mapping[str, Callable[[], None]], target: Any, output: Path) -> None:
    """An object file of plain C functions, which need nothing of TVM's runtime."""
    module = tvm.IRModule()
    for name, body in bodies.items():
        with Kernel() as kernel:
            body()
        module[name] = kernel.function.with_attr("global_symbol", name)
    # No simplifier runs: it would turn a division into a multiplication, and change the bits.
    passes = tirx.transform
    steps = [passes.BindTarget(target), passes.FlattenBuffer(), passes.UnrollLoop()]
    module = tvm.transform.Sequential([*steps, passes.LowerIntrin()])(module)
    tvm.get_global_func("target.build.llvm")(module, target).write_to_file(str(output))


def c_arguments(dtypes: Sequence[str], counts: Sequence[str]) -> list[Any]:
    """Declares a C function's arguments: a pointer for each dtype, and then 64-bit integers."""
    pointers = [T.arg(f"pointer{i}", T.handle(dtype)) for i, dtype in enumerate(dtypes)]
    integers = [T.arg(name, T.int64()) for name in counts]
    buffers = [
        T.decl_buffer((wide(2**40),), dtype, data=pointer, align=2)
        for pointer, dtype in zip(pointers, dtypes, strict=True)
    ]
    return buffers + integers


def size(name: str) -> Expr:
    return tirx.Var(name, "int64")


def wide(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def argument(name: str, shape: Sequence[Expr], dtype: str, *, sliced: bool = False) -> Buffer:
    """A tensor argument. A `sliced` one may start part of the way into its memory."""
    handle = T.arg(name, T.handle())
    offset = {"elem_offset": size(f"{name}_offset")} if sliced else {}
    return T.match_buffer(handle, [wide(extent) for extent in shape], dtype, **offset)


def flat(buffer: Buffer, count: Expr, dtype: str | None = None) -> Buffer:
    """A buffer's memory as `count` values in a row."""
    return T.decl_buffer((wide(count),), dtype or str(buffer.dtype), data=buffer.data)


def address(element: Expr) -> Expr:
    """A pointer to a buffer's element. With `address_of`, TVM would shrink the buffer to it."""
    offset: Expr = 0
    for index, extent in zip(element.indices, element.buffer.shape, strict=True):
        offset = offset * wide(extent) + wide(index)
    return element.buffer.access_ptr("rw", offset=offset)


def local(count: int, dtype: str) -> Buffer:
    return T.alloc_buffer((count,), dtype, scope="local")


def on_stack(count: int, dtype: str = "float32") -> Buffer:
    """A buffer on a CPU's stack. TVM would take a `local` one from the heap."""
    return T.alloc_buffer((count,), dtype, annotations={"disable_lower_builtin": True})


def lanes(start: Expr, count: int) -> Expr:
    """The index of `count` neighbouring values."""
    return tirx.Ramp(wide(start), wide(1), count)


def splat(value: Expr, count: int, dtype: str | None = None) -> Expr:
    return tirx.Broadcast(tirx.const(value, dtype) if dtype else value, count)


def put(buffer: Buffer, index: Expr, value: Expr) -> None:
    T.buffer_store(buffer, value, list(index) if isinstance(index, tuple) else [index])


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield
