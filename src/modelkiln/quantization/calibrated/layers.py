"""Quantizes one layer, so that each matrix makes up for the errors before it.

Two copies of the text go through: one through the exact weights and one through the quantized
ones. Each matrix is first moved towards the one that would turn the second copy's inputs into the
first copy's outputs, and is then rounded with error feedback.
"""

from dataclasses import dataclass

import torch

from modelkiln.families.layer import BY_HEAD, Attention, GatedDelta, ShortConv
from modelkiln.quantization.calibrated.forward import POST_NORMS, Forward
from modelkiln.quantization.calibrated.gptq import Gptq, QuantizedMatrix
from modelkiln.quantization.calibrated.hessian import Hessian
from modelkiln.quantization.calibrated.mixers import Batch, Tensors
from modelkiln.quantization.calibrated.smoothing import smoothing_scales
from modelkiln.reference.layerwise import times
from modelkiln.weights.formats import Format

States = list[torch.Tensor]
"""Hidden states, as batches of sequences."""
Both = tuple[States, States]
"""The states of the exact model, and those of the quantized one."""
Batches = tuple[list[Batch], list[Batch]]
"""What else the layers read of each batch, in each of the two models."""
_CORRECTION = 0.5
"""How far a matrix moves towards cancelling the errors before it. All the way overfits."""
_NORMS = {"qkv": "attention_norm", "up": "mlp_norm"}
_GIVERS = {Attention: "qkv", ShortConv: "conv", GatedDelta: "gate_norm"}
"""The part of each mixer whose last rows are factors of its output's columns."""


@dataclass(frozen=True)
class QuantizedLayer:
    vectors: Tensors
    matrices: dict[str, QuantizedMatrix]
    smoothing: Tensors
    """The divisors of each matrix's columns."""
    exact: States
    rough: States


class LayerQuantizer:
    def __init__(
        self, forward: Forward, number: int, tensors: Tensors, forms: dict[str, Format]
    ) -> None:
        self.forward, self.number, self.forms = forward, number, forms
        self.shape = forward.transformer.layers[number]
        self.tensors = tensors
        """The layer's tensors. Each matrix is replaced by its rounded values, unsmoothed."""
        self.matrices: dict[str, QuantizedMatrix] = {}
        self.factors: dict[str, torch.Tensor] = {}

    def run(self, exact: States, rough: States, batches: Batches) -> QuantizedLayer:
        forward, number, tensors = self.forward, self.number, self.tensors
        steps = [
            forward.steps(number, tensors, *own) for own in zip(exact, batches[0], strict=True)
        ]
        outs, middles, downs, ends = (list(each) for each in zip(*steps, strict=True))
        # The next norm divides each token by its size, so its errors count relative to that.
        sizes = [x.norm(dim=2, keepdim=True).clamp(min=1e-6) for x in ends]

        self._quantize_input("qkv", exact, rough)
        inputs = [forward.mix(number, tensors, *own) for own in zip(rough, batches[1], strict=True)]
        after = self._quantize_output("out", inputs, outs, exact, rough, sizes)
        after = self._mlp(middles, after, (exact, rough), downs, sizes)
        after = [
            forward.finish(number, tensors, *own) for own in zip(after, batches[1], strict=True)
        ]
        self._fold_scales()
        vectors = {name: tensor for name, tensor in tensors.items() if name not in self.matrices}
        return QuantizedLayer(vectors, self.matrices, self.factors, ends, after)

    def _mlp(
        self, exact: States, rough: States, before: Both, downs: States, sizes: States
    ) -> States:
        """Quantize the MLP. `before` are the states to which attention had not been added."""
        read = before if self.shape.parallel_residual else (exact, rough)
        self._quantize_input("up", *read)
        normed = (self.forward.norm(self.tensors, "mlp_norm", x) for x in read[1])
        inputs = [self.forward.activate(self.number, self.tensors, x) for x in normed]
        return self._quantize_output("down", inputs, downs, exact, rough, sizes)

    def _quantize_input(self, role: str, exact: States, rough: States) -> None:
        """Quantize a matrix that reads the residual stream."""
        weights = self.tensors[role]
        hessian = Hessian(weights.shape[1], weights.shape[1], weights.device)
        for pair in zip(exact, rough, strict=True):
            wanted, given = (self.forward.norm(self.tensors, _NORMS[role], x) for x in pair)
            hessian.add(given, wanted - given)
        self._round(role, hessian, times(weights, hessian.products.T))

    def _quantize_output(
        self, role: str, inputs: States, wanted: States, exact: States, rough: States, sizes: States
    ) -> States:
        """Quantize a matrix that adds to the residual stream, and so can also undo its drift."""
        forward, tensors = self.forward, self.tensors
        rows, columns = tensors[role].shape
        hessian = Hessian(columns, rows, forward.device)
        for n, x in enumerate(inputs):
            miss = wanted[n] - forward.linear(tensors, role, x)
            if POST_NORMS[role] not in tensors:
                miss += (exact[n] - rough[n]) / self.shape.residual_scale
            hessian.add(x, miss, sizes[n])
        self._round(role, hessian, hessian.products)
        products = (forward.linear(tensors, role, x) for x in inputs)
        outputs = (forward.added(self.number, tensors, role, y) for y in products)
        return [state + output for state, output in zip(rough, outputs, strict=True)]

    def _by_giver(self, columns: torch.Tensor) -> torch.Tensor:
        """The columns of `out`, with those that have one factor along the middle axis."""
        if isinstance(mixer := self.shape.mixer, Attention):
            return columns.view(mixer.kv_heads, -1, mixer.head_dim)
        return columns.view(
            1, -1, mixer.value_dim if isinstance(mixer, GatedDelta) else mixer.width
        )

    def _shared(self, columns: torch.Tensor) -> torch.Tensor:
        """Average the columns of heads that share their values or their norm, and so a scale."""
        heads = self._by_giver(columns)
        return heads.mean(1, keepdim=True).expand_as(heads).flatten()

    def _can_smooth(self, role: str) -> bool:
        """No factor passes through an activation, or through a norm without gains."""
        if role == "out":
            return not (isinstance(self.shape.mixer, Attention) and self.shape.mixer.value_norm)
        return role != "down" or self.shape.mlp.gated

    def _round(self, role: str, hessian: Hessian, products: torch.Tensor) -> None:
        rounded, factors = self._rounded(role, self.tensors[role], hessian, products)
        self.matrices[role], self.factors[role] = rounded, factors
        self.tensors[role] = rounded.values().mul_(factors)

    def _rounded(
        self, role: str, weights: torch.Tensor, hessian: Hessian, products: torch.Tensor
    ) -> tuple[QuantizedMatrix, torch.Tensor]:
        """Smooth, correct and quantize a matrix. Returns it, and its columns' divisors."""
        form, damped = self.forms[role], hessian.damped()
        energies = damped.diagonal()
        factors = torch.ones_like(energies)
        if self._can_smooth(role):
            shared = self._shared if role == "out" else torch.clone
            factors = smoothing_scales(weights, energies, hessian.peaks, form, shared)
        gptq = Gptq(damped.mul_(factors).mul_(factors[:, None]))
        del damped, energies
        for side in self.tensors.keys() & BY_HEAD if role == "qkv" else ():  # which read the same
            self.matrices[side] = gptq.round(self.tensors[side] / factors, self.forms[side])
            self.tensors[side] = self.matrices[side].values().mul_(factors)
        aim = gptq.solve(products * factors).mul_(_CORRECTION).addcdiv_(weights, factors)
        return gptq.round(aim, form), factors

    def _fold_scales(self) -> None:
        """Multiply whatever gives a matrix its inputs by what its columns were divided by."""
        givers = {_NORMS[role]: self.factors[role] for role in _NORMS}
        giver = _GIVERS[type(self.shape.mixer)]
        givers[giver] = self._by_giver(self.factors["out"])[:, 0].flatten()
        givers["up"] = self.factors["down"]
        for role, factors in givers.items():
            if role in self.matrices:
                # They are for the last rows of the matrix, or of each expert's.
                scales = self.matrices[role].scales.unflatten(0, (*factors.shape[:-1], -1))
                scales[..., -factors.shape[-1] :, :] *= factors[..., None]
            else:
                self.tensors[role] *= factors.view(-1, *[1] * (self.tensors[role].ndim - 1))
            if f"{role}.bias" in self.tensors:
                self.tensors[f"{role}.bias"][-len(factors) :] *= factors
