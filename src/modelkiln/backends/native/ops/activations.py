"""An MLP's activation, in float32."""

import math
from collections.abc import Callable

from modelkiln.families.layer import Activation
from modelkiln.tir import Expr, tirx

Exp2 = Callable[[Expr], Expr]


def _exp(x: Expr, exp2: Exp2) -> Expr:
    return exp2(x * math.log2(math.e))


def tanh(x: Expr, exp2: Exp2 = tirx.exp2) -> Expr:
    """tanh by way of exp, in a form that cannot overflow into NaN."""
    return 1 - 2 / (_exp(2 * x, exp2) + 1)


def activate(activation: Activation, x: Expr, exp2: Exp2 = tirx.exp2) -> Expr:
    if activation == "silu":
        return x / (1 + _exp(-x, exp2))
    if activation == "gelu":
        return 0.5 * x * (1 + tirx.erf(x * math.sqrt(0.5)))
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x), exp2))
