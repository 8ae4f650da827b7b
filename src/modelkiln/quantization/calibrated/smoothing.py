"""Smoothing: scales a matrix's columns, and folds the inverse into what gives it its inputs."""

from collections.abc import Callable

import torch

from modelkiln.weights.formats import Format

_RANGE = 16
_SAFE_INPUT = 4096
"""The largest input after smoothing, which leaves float16 room for text that was not seen."""
_FAVOUR = 0.5
"""In a group, columns with large inputs get finer steps, as in AWQ (Lin et al., 2023).

With one scale a row, that would only clip them.
"""


def smoothing_scales(
    weights: torch.Tensor,
    energies: torch.Tensor,
    peaks: torch.Tensor,
    form: Format,
    shared: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """The divisors of a matrix's columns. `shared` averages those that must have the same."""
    squares, factors = weights.square(), torch.ones_like(energies)
    for _ in range(3):
        rows = (squares @ factors**-2).clamp(min=1e-20)
        factors = shared((1 / rows) @ squares).clamp(min=1e-20).sqrt()
        factors = (factors / factors.median()).clamp(1 / _RANGE, _RANGE)
    if form.layout != "ft":
        factors *= shared(energies * factors**2).clamp(min=1e-20) ** (-_FAVOUR / 2)
    factors = (factors / factors.median()).clamp(1 / _RANGE, _RANGE)
    return torch.minimum(factors, (_SAFE_INPUT / shared(peaks)).clamp(min=1))
