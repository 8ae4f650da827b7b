"""A linear layer's low-rank term: its arguments. `runtime/engine/lora` has an adapter's layout.

As in Punica (Chen et al., 2023), each token is first *shrunk* by its adapter's A. The linear
kernel then *expands* that by B, in its epilogue.
"""

from itertools import accumulate

from modelkiln.targets import MAX_RANK
from modelkiln.tir import Buffer, Expr, argument, size


def first_rows(rows: tuple[int, ...]) -> list[int]:
    """Where each of the stacked modules begins."""
    return [0, *accumulate(rows[:-1])]


class Operands:
    """Declares the arguments: each token's adapter, and the number of the first stacked module.

    On a GPU, shrinking is a kernel of its own, so its results are an argument too.
    """

    def __init__(self, rows: tuple[int, ...], tokens: Expr, *, gpu: bool) -> None:
        self.adapters = argument("adapters", (size("room"),), "int64")
        self.module = argument("module", (1,), "int32")
        self.shape = (tokens, len(rows), MAX_RANK)
        self.shrunk: Buffer = argument("shrunk", self.shape, "float32") if gpu else None
