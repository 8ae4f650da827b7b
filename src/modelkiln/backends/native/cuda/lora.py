"""An adapter's low-rank term on a GPU. `lora.cuh` has the kernels' bodies."""

from dataclasses import dataclass
from typing import Any

from modelkiln.backends.native.cuda import source
from modelkiln.backends.native.cuda.source import grid, pointer
from modelkiln.backends.native.ops import lora, norms
from modelkiln.targets import MAX_RANK
from modelkiln.tir import Expr, Kernel, argument, size, wide

_SHARES = 4
"""The blocks that share one module's ranks."""


@dataclass(frozen=True)
class Shrink:
    """shrunk = A @ x + bias, for each module that a linear layer stacks."""

    rows: tuple[int, ...]
    """The rows of each module."""
    columns: int
    dtype: str
    norm: norms.Norm | None
    """A fused norm that makes x from the residual stream, for one token."""


def constants(rows: tuple[int, ...]) -> dict[str, int]:
    """What `Lora` needs to know of the modules that a layer stacks."""
    _, second, third = [*lora.first_rows(rows), sum(rows), sum(rows)][:3]
    return {"modules": len(rows), "second": second, "third": third, "max_rank": MAX_RANK}


def pointers(on: lora.Operands) -> list[Expr]:
    return [pointer(buffer) for buffer in (on.adapters, on.module, on.shrunk)]


def shrink(kind: Shrink) -> Any:
    function, together = ("shrink", 8) if kind.dtype == "float16" else ("shrink_float32", 1)
    sizes = {"rows": sum(kind.rows), "columns": kind.columns, **constants(kind.rows)}
    tokens = wide(1) if kind.norm else size("tokens")
    with Kernel() as built:
        norm = norms.Operands(kind.norm, tokens) if kind.norm else None
        x = None if norm else argument("x", (tokens, kind.columns), kind.dtype)
        on = lora.Operands(kind.rows, tokens, gpu=True)
        blocks = [(tokens + together - 1) // together, len(kind.rows), _SHARES]
        with grid(blocks, norms.WARPS) as threads:
            inputs = pointer(norm.in_shared_memory(*threads) if norm else x)
            tiling = {"warps": norms.WARPS, "shares": _SHARES}
            source.call(
                "lora", function, sizes | tiling, inputs, *pointers(on), tokens.astype("int32")
            )
    return built.function
