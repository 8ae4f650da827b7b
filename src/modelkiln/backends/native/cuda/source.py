"""Launches the CUDA C++ of `kernels/` from a TIR function, which checks shapes and sizes grids."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from modelkiln._util.text import digest
from modelkiln.backends.native.ops.threads import WARP, launch
from modelkiln.tir import Buffer, Expr, T, address, tirx

C_TYPES = {"float16": "half", "float32": "float"}


@contextmanager
def grid(blocks: Sequence[Expr], warps: int, resident: int = 1) -> Iterator[tuple[Expr, Expr]]:
    """A launch of up to three axes of blocks, each of some warps. Yields the lane and the warp.

    `resident` blocks are to fit on a core at once. Told nothing, ptxas would spill a few registers
    to fit one more.
    """
    with ExitStack() as axes:
        for axis, extent in zip("xyz", blocks, strict=False):
            axes.enter_context(launch(f"blockIdx.{axis}", extent))
        with (
            launch("threadIdx.y", warps) as warp,
            launch("threadIdx.x", WARP) as lane,
            T.attr(T.int32(0), "tirx.launch_bounds_min_blocks_per_sm", resident),
        ):
            yield lane, warp


def pointer(buffer: Buffer | None) -> Expr:
    """The address of a buffer's first value, or null."""
    if buffer is None:
        return T.reinterpret("handle", T.uint64(0))
    return address(buffer[(0,) * len(buffer.shape)])


def _member(name: str, value: object) -> str:
    if name[0].isupper():
        return f"using {name} = {value};"
    literal = f"{value!r}f" if isinstance(value, float) else str(value)
    return f"static constexpr auto {name} = {literal.lower() if type(value) is bool else literal};"


def call(header: str, function: str, constants: Mapping[str, object], *arguments: Expr) -> None:
    """Calls `function<Constants>({arguments})` of a header.

    A constant with a capital is a type, in which `Self` is the struct of them all.
    """
    members = " ".join(_member(*constant) for constant in constants.items())
    name = f"{function}_{digest(members)[:12]}"
    source = (
        f"\n#include <{header}.cuh>\n"
        f"namespace kiln {{ namespace {name} {{ struct Self {{ {members} }}; "
        f"template <class... A> __device__ inline void run(A... a) {{ {function}<Self>({{a...}}); "
        "} } }\n"
    )
    symbol = f"kiln::{name}::run"
    T.evaluate(tirx.call_intrin("void", "tirx.cuda.func_call", symbol, *arguments, source))
