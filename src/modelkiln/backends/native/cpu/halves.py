"""How a CPU's matrix products share a layer's rows out among tasks.

A task has two halves of neighbouring rows. In a gated layer, they are partners.
"""

from modelkiln.backends.native.ops.linear import Linear
from modelkiln.tir import Expr, T, wide

HALF = 16


def task_count(layer: Linear) -> int:
    return -(-layer.outputs // (2 * HALF // layer.sides))


def task_rows(layer: Linear, task: Expr) -> tuple[list[Expr], Expr]:
    """The first of each run of a task's outputs, and how many rows apart its halves begin.

    A half that would pass the last row begins earlier, and repeats some outputs.
    """
    halves = 2 // layer.sides
    firsts = [
        T.Bind(wide(T.min((task * halves + half) * HALF, layer.outputs + layer.padding - HALF)))
        for half in range(halves)
    ]
    return firsts, layer.outputs if layer.gated else firsts[1] - firsts[0]
