"""Stored weights with a stored adapter, and the checks that hold that adapter to PEFT's."""

from dataclasses import dataclass

import numpy as np
import torch

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.families import Param, Transformer
from modelkiln.reference.layerwise import TABLE_ROWS, Loaded, final_logits, times
from modelkiln.reference.original import Original
from modelkiln.runtime.engine.lora import LowRank
from modelkiln.weights.adapter import in_stored_basis
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.lora import Module, lora_modules

Terms = list[LowRank | None]
"""An adapter's term for each module."""
_ROUNDING = 0.01
"""How far a product may move in being stored. float16 gives a twentieth of it."""
_LEAST_COSINE, _MOST_RATIO = 0.5, 1.4
"""How unlike PEFT's an adapter's effect may be. docs/adapters.md has what real ones give."""
_REPORT = "If PEFT runs it well, the fault is modelkiln's: merge the adapter, and report it."


@dataclass(frozen=True)
class Adapted(Loaded):
    """A network whose weights have an adapter's terms added as they are read."""

    terms: list[tuple[Module, LowRank]]

    @classmethod
    def of(cls, stored: Loaded, terms: Terms) -> "Adapted":
        pairs = zip(lora_modules(stored.network.transformer), terms, strict=True)
        return cls(stored.network, stored.reader, [(m, term) for m, term in pairs if term])

    def _floats(self, values: Array) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.network.device)

    def read(self, param: Param, start: int = 0, stop: int | None = None) -> torch.Tensor:
        values = super().read(param, start, stop)
        for module, term in self.terms if param.layer is not None else ():
            if module.param.module == param.module:  # a layer's parameters are read whole
                inner = self._floats(term.a if param.kind == "weight" else term.bias)
                values[module.first_row :][: module.rows] += self._floats(term.b) @ inner
        return values

    def logits(self, states: torch.Tensor, start: int) -> torch.Tensor:
        rows = self.read(self.network.head, start, start + TABLE_ROWS)
        module, term = self.terms[-1]
        if module.param.layer is None:
            rows += self._floats(term.b[start : start + TABLE_ROWS]) @ self._floats(term.a)
        return final_logits(times(states, rows), self.network.model.config)


def require_pefts_matrices(
    transformer: Transformer, terms: Terms, original: Original, basis: ChangeOfBasis
) -> None:
    """Check each stored term against PEFT's reading of the adapter, with PEFT's own scale."""
    theirs, random = (
        in_stored_basis(transformer, original.lora_pairs(), basis),
        np.random.default_rng(0),
    )
    for module, *pair in zip(lora_modules(transformer), terms, theirs, strict=True):
        x = random.standard_normal((module.shape[1], 8))
        ours, wanted = (t.b @ (t.a @ x + t.bias[:, None]) if t else np.zeros(1) for t in pair)
        error, size = np.linalg.norm(ours - wanted), np.linalg.norm(wanted)
        if not error <= _ROUNDING * size + 1e-6 * module.rows**0.5:
            raise CheckError(
                f"what it adds to {module.name} is not what PEFT adds: their sizes are "
                f"{np.linalg.norm(ours):.3g} and {size:.3g}, and they are {error:.3g} apart. "
                f"{_REPORT}"
            )


def require_pefts_effect(ours: Array, theirs: Array) -> None:
    """Check that an adapter moves the stored weights' logits as it moves the source's.

    Rounding the weights moves both alike, so this sees a fault in an adapter of any strength.
    """
    ours, theirs = (moved - moved.mean(1, keepdims=True) for moved in (ours, theirs))
    own, other = (np.linalg.norm(moved, axis=1) + 1e-30 for moved in (ours, theirs))
    cosine, ratio = np.median((ours * theirs).sum(1) / own / other), np.median(own / other)
    if not (cosine >= _LEAST_COSINE and 1 / _MOST_RATIO <= ratio <= _MOST_RATIO):
        raise CheckError(
            f"its effect on the calibrated weights is {ratio:.2f} times its effect on the source, "
            f"with a cosine of {cosine:.2f}. {_REPORT}"
        )
