"""GPTQ's Hessian of a matrix's inputs, summed a batch at a time."""

import math

import torch

from modelkiln.reference.layerwise import times

_DAMPING = 0.5
"""The damping, times sqrt(columns / tokens). GPTQ's usual 0.01 overfits a few thousand tokens."""


class Hessian:
    def __init__(self, width: int, misses: int, device: torch.device) -> None:
        """`misses` is the width of the errors whose products with the inputs are summed too."""
        self.count = 0
        self.peaks = torch.zeros(width, device=device)
        self.products = torch.zeros(misses, width, device=device)
        self._lower = torch.zeros(width, width, device=device)

    def add(
        self, inputs: torch.Tensor, miss: torch.Tensor, sizes: torch.Tensor | None = None
    ) -> None:
        """Add a batch of inputs and errors, with each token divided by its entry in `sizes`."""
        self.peaks = torch.maximum(self.peaks, inputs.abs().amax((0, 1)))
        if sizes is not None:
            inputs, miss = inputs / sizes, miss / sizes
        across = inputs.flatten(0, 1).T.contiguous()
        self.count += across.shape[1]
        self.products += times(miss.flatten(0, 1).T, across)
        step = max(len(across) // 8, 192)
        for start in range(0, len(across), step):
            stop = start + step
            self._lower[start:stop, :stop] += times(across[start:stop], across[:stop])

    def matrix(self) -> torch.Tensor:
        """The Hessian, inputs.T @ inputs. It is made in place, so it can be taken once."""
        lower = self.__dict__.pop("_lower").tril_()
        whole: torch.Tensor = lower.add_(lower.tril(-1).T)
        return whole

    def damped(self) -> torch.Tensor:
        """The `matrix`, with more on its diagonal the fewer tokens it has seen."""
        whole = self.matrix()
        energies, damping = whole.diagonal(), _DAMPING * math.sqrt(len(whole) / max(self.count, 1))
        energies += damping * (energies + energies.median()) + 1e-6 * energies.mean() + 1e-20
        return whole
