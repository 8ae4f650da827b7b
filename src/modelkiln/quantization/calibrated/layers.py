"""Quantizes one layer, so that each matrix makes up for the errors before it.

Two copies of the text go through: one through the exact weights and one through the quantized
ones. Each matrix is first moved towards the one that would turn the second copy's inputs into the
first copy's outputs, and is then rounded with error feedback.
"""

import math
from dataclasses import dataclass

import torch

from modelkiln.quantization.calibrated.forward import POST_NORMS, Forward, Tensors
from modelkiln.quantization.calibrated.gptq import Rounded, Rounder
from modelkiln.quantization.calibrated.hessian import Moments
from modelkiln.quantization.calibrated.smoothing import column_factors
from modelkiln.reference.layerwise import times
from modelkiln.weights.formats import Format

States = list[torch.Tensor]
"""Batches of sequences."""
Both = tuple[States, States]
"""The exact ones and the rough ones."""
_DAMPING = 0.5
"""Times the root of columns over tokens. GPTQ's usual 0.01 overfits a few thousand tokens."""
_CORRECTION = 0.5
"""How far a matrix moves towards cancelling the errors before it. All the way overfits."""
_NORMS = {"qkv": "attention_norm", "up": "mlp_norm"}


@dataclass(frozen=True)
class Quantized:
    vectors: Tensors
    matrices: dict[str, Rounded]
    exact: States
    rough: States


class LayerRounding:
    def __init__(
        self, forward: Forward, number: int, tensors: Tensors, forms: dict[str, Format]
    ) -> None:
        self.forward, self.number, self.forms = forward, number, forms
        self.shape = forward.decoder.layers[number]
        self.tensors = tensors
        """Each matrix is replaced as it is rounded, with its columns as they were."""
        self.matrices: dict[str, Rounded] = {}
        self.factors: dict[str, torch.Tensor] = {}

    def run(self, exact: States, rough: States) -> Quantized:
        forward, number, tensors = self.forward, self.number, self.tensors
        steps = [forward.steps(number, tensors, x) for x in exact]
        outs, middles, downs, ends = (list(batches) for batches in zip(*steps, strict=True))
        # The next norm divides each token by its size, so its errors count relative to that.
        sizes = [x.norm(dim=2, keepdim=True).clamp(min=1e-6) for x in ends]

        self._reading("qkv", exact, rough)
        inputs = [forward.attend(number, tensors, x) for x in rough]
        after = self._writing("out", inputs, outs, exact, rough, sizes)
        after = self._mlp(middles, after, (exact, rough), downs, sizes)
        self._hand_back_factors()
        vectors = {name: tensor for name, tensor in tensors.items() if name not in self.matrices}
        return Quantized(vectors, self.matrices, ends, after)

    def _mlp(
        self, exact: States, rough: States, before: Both, downs: States, sizes: States
    ) -> States:
        """`before` are the states to which attention had not been added."""
        read = before if self.shape.parallel_residual else (exact, rough)
        self._reading("up", *read)
        normed = (self.forward.norm(self.tensors, "mlp_norm", x) for x in read[1])
        inputs = [self.forward.activate(self.number, self.tensors, x) for x in normed]
        return self._writing("down", inputs, downs, exact, rough, sizes)

    def _reading(self, role: str, exact: States, rough: States) -> None:
        """A matrix that reads the residual stream."""
        weights = self.tensors[role]
        moments = Moments(weights.shape[1], weights.shape[1], weights.device)
        for pair in zip(exact, rough, strict=True):
            wanted, given = (self.forward.norm(self.tensors, _NORMS[role], x) for x in pair)
            moments.add(given, wanted - given)
        self._round(role, moments, times(weights, moments.products.T))

    def _writing(
        self, role: str, inputs: States, wanted: States, exact: States, rough: States, sizes: States
    ) -> States:
        """A matrix that adds to the residual stream, and so can also undo its drift."""
        forward, tensors = self.forward, self.tensors
        rows, columns = tensors[role].shape
        moments = Moments(columns, rows, forward.device)
        for n, x in enumerate(inputs):
            miss = wanted[n] - forward.linear(tensors, role, x)
            if POST_NORMS[role] not in tensors:
                miss += exact[n] - rough[n]
            moments.add(x, miss, sizes[n])
        self._round(role, moments, moments.products)
        outputs = (forward.added(tensors, role, forward.linear(tensors, role, x)) for x in inputs)
        return [state + output for state, output in zip(rough, outputs, strict=True)]

    def _by_value_head(self, columns: torch.Tensor) -> torch.Tensor:
        return columns.view(self.shape.attention.kv_heads, -1, self.shape.attention.head_dim)

    def _shared(self, columns: torch.Tensor) -> torch.Tensor:
        """Query heads that share a value head must share its factors."""
        heads = self._by_value_head(columns)
        return heads.mean(1, keepdim=True).expand_as(heads).flatten()

    def _round(self, role: str, moments: Moments, products: torch.Tensor) -> None:
        rounded, factors = self._rounded(role, self.tensors[role], moments, products)
        self.matrices[role], self.factors[role] = rounded, factors
        self.tensors[role] = rounded.values().mul_(factors)

    def _rounded(
        self, role: str, weights: torch.Tensor, moments: Moments, products: torch.Tensor
    ) -> tuple[Rounded, torch.Tensor]:
        """Also returns what its columns were divided by."""
        form, second = self.forms[role], moments.second()
        energies = second.diagonal()
        damping = _DAMPING * math.sqrt(len(second) / max(moments.count, 1))
        energies += damping * (energies + energies.median()) + 1e-6 * energies.mean() + 1e-20
        factors = torch.ones_like(energies)
        if role != "down" or self.shape.mlp.gated:  # no factor passes through an activation
            shared = self._shared if role == "out" else torch.clone
            factors = column_factors(weights, energies, moments.peaks, form, shared)
        rounder = Rounder(second.mul_(factors).mul_(factors[:, None]))
        del second, energies
        aim = rounder.solve(products * factors).mul_(_CORRECTION).addcdiv_(weights, factors)
        return rounder.round(aim, form), factors

    def _hand_back_factors(self) -> None:
        """Multiply whatever gives a matrix its inputs by what its columns were divided by."""
        givers = {_NORMS[role]: self.factors[role] for role in _NORMS}
        givers["qkv"] = self._by_value_head(self.factors["out"])[:, 0].flatten()
        givers["up"] = self.factors["down"]
        for role, factors in givers.items():
            if role in self.matrices:
                # They are for the last rows of the matrix, or of each expert's.
                scales = self.matrices[role].scales.unflatten(0, (*factors.shape[:-1], -1))
                scales[..., -factors.shape[-1] :, :] *= factors[..., None]
            else:
                self.tensors[role] *= factors
            if f"{role}.bias" in self.tensors:
                self.tensors[f"{role}.bias"][-len(factors) :] *= factors
