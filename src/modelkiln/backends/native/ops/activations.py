"""An MLP's activation, in float32."""

import math
from collections.abc import Callable

from modelkiln.families.layer import Activation
from modelkiln.tir import Expr, T, tirx

Exp2 = Callable[[Expr], Expr]


def _exp(x: Expr, exp2: Exp2) -> Expr:
    return exp2(x * math.log2(math.e))


def tanh(x: Expr, exp2: Exp2 = tirx.exp2) -> Expr:
    """tanh by way of exp, in a form that cannot overflow into NaN."""
    return 1 - 2 / (_exp(2 * x, exp2) + 1)


def polynomial_erf(x: Expr, exp2: Exp2) -> Expr:
    """erf to 1.5e-7, in a form that has vectors: 7.1.26 in Abramowitz and Stegun."""
    x = T.Bind(x)
    t, series = T.Bind(1 / (1 + 0.3275911 * tirx.abs(x))), T.float32(1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = series * t + coefficient
    magnitude = T.Bind(1 - series * t * _exp(-x * x, exp2))
    return tirx.Select(x < 0, -magnitude, magnitude)


def activate(
    activation: Activation, x: Expr, exp2: Exp2 = tirx.exp2, erf: Callable[[Expr], Expr] = tirx.erf
) -> Expr:
    if activation == "silu":
        return x / (1 + _exp(-x, exp2))
    if activation == "gelu":
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x), exp2))
