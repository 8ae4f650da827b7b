"""Changes of basis that leave a model's function alone, and spread its outliers before rounding.

The residual stream and each value head are rotated, as in QuaRot (Ashkboos et al., 2024). A norm
commutes with a rotation only once its gains have moved into the matrix after it.

A tied table has no such matrix, so the final norm's gains go into the table itself. The output
layer is then exact, and the embeddings are stretched. The first layer's norms undo the stretch,
but for each token's length, and later layers see little of the embeddings. That is the one inexact
step, and `survey` measures it.
"""

from dataclasses import dataclass

import torch

from modelkiln.families import Transformer
from modelkiln.families.layer import BY_HEAD
from modelkiln.quantization.calibrated.forward import POST_NORMS
from modelkiln.quantization.calibrated.mixers import Tensors
from modelkiln.reference.layerwise import times

_READERS = {"attention_norm": "qkv", "mlp_norm": "up"}
_LEAST_GAIN = 1e-3
"""The least gain of a final norm, as a share of the median. Its bias is divided by them."""
_MAX_NOISE = 2
"""How much undoing a stretch may multiply the variance of the embeddings' rounding."""


def can_rotate(transformer: Transformer, final: Tensors) -> bool:
    """Whether every norm's gains can be folded into a matrix, as rotating the stream needs."""
    roles = {role for layer in transformer.layers for role in layer.parts}
    gains = final["final_norm"].abs()
    if "final_norm.bias" in final and not gains.min() > _LEAST_GAIN * gains.median():
        return False
    if "head" not in transformer.parts and not (gains**2).mean() * (gains**-2).mean() <= _MAX_NOISE:
        return False
    return bool(gains.median() > 0) and roles.isdisjoint(POST_NORMS.values())


def random_rotation(size: int, device: torch.device) -> torch.Tensor:
    """A seeded rotation that keeps a vector's mean, so that it suits layer norms too."""
    random = torch.Generator().manual_seed(size)
    frames = torch.randn(2, size, size, generator=random)
    frames[:, :, 0] = 1
    first, second = torch.linalg.qr(frames.to(device)).Q
    return times(first, second)


@dataclass(frozen=True)
class Stretch:
    """How the first layer takes embeddings whose channels were multiplied."""

    undoing: Tensors
    """The factors on the gains of each of the layer's norms."""
    attention: torch.Tensor
    """The factors on attention's output, which match it to the embeddings that it joins."""

    def first_layer(self, tensors: Tensors) -> Tensors:
        changed = {role: tensors[role] * factors for role, factors in self.undoing.items()}
        changed["out"] = tensors["out"] * self.attention[:, None]
        if "out.bias" in tensors:
            changed["out.bias"] = tensors["out.bias"] * self.attention
        return tensors | changed


class Rotation:
    def __init__(
        self,
        transformer: Transformer,
        final: Tensors,
        *,
        rotate: bool,
        stretch: Stretch | None = None,
    ) -> None:
        """`final` is the source's final norm. A tied model that is rotated needs a `stretch`."""
        self._transformer, self._stretch, self.final = transformer, stretch, final
        gains = final["final_norm"]
        self._matrix = random_rotation(transformer.hidden, gains.device) if rotate else None
        self._factors = gains / gains.abs().median()
        self.changes: Tensors = {}
        """What has been done so far, by the keys of a ChangeOfBasis."""
        if rotate:
            self.changes |= {"stream": self._matrix, "head": self._factors}
            self.final = {"final_norm": torch.ones_like(gains) * gains.abs().median()}
            if "final_norm.bias" in final:
                bias = final["final_norm.bias"] / self._factors
                self.final["final_norm.bias"] = self.states(bias)

    def states(self, x: torch.Tensor) -> torch.Tensor:
        """Vectors of the residual stream, in the rotated basis."""
        if self._matrix is None:
            return x
        return times(x.reshape(-1, x.shape[-1]), self._matrix).reshape(x.shape)

    def table(self, rows: torch.Tensor, *, is_head: bool) -> torch.Tensor:
        return self.states(rows * self._factors if is_head and self._matrix is not None else rows)

    def layer(self, number: int, tensors: Tensors) -> Tensors:
        if self._stretch and number == 0:
            tensors = self._stretch.first_layer(tensors)
            self.changes["0.out.stretch"] = self._stretch.attention
        self._rotate_values(number, tensors)
        if self._matrix is None:
            return tensors
        for norm, role in _READERS.items():
            self.changes[f"{number}.{role}.gains"] = tensors[norm].clone()
            if f"{norm}.bias" in tensors:
                self.changes[f"{number}.{role}.bias"] = tensors[f"{norm}.bias"].clone()
                tensors[f"{role}.bias"] += tensors[role] @ tensors[f"{norm}.bias"]
                tensors[f"{norm}.bias"].zero_()
            for reader in tensors.keys() & {role, *(BY_HEAD if role == "qkv" else ["router"])}:
                tensors[reader] = self.states(tensors[reader] * tensors[norm])
            tensors[norm].fill_(1)
        for role in POST_NORMS:
            each = tensors[role].split(self._transformer.hidden)  # one, or one for each expert
            tensors[role] = torch.cat([times(self._matrix, matrix.T) for matrix in each])
            if f"{role}.bias" in tensors:
                tensors[f"{role}.bias"] = self.states(tensors[f"{role}.bias"])
        return tensors

    def _rotate_values(self, number: int, tensors: Tensors) -> None:
        shape = self._transformer.attentions.get(number)
        if not (shape and shape.passes_rotation):
            return
        turn = random_rotation(shape.head_dim, tensors["out"].device)
        self.changes[f"values.{shape.head_dim}"] = turn
        for name in tensors.keys() & {"qkv", "qkv.bias"}:
            values = tensors[name][-shape.key_width :].view(shape.kv_heads, shape.head_dim, -1)
            values.copy_(turn @ values)
        tensors["out"] = (tensors["out"].unflatten(1, (-1, shape.head_dim)) @ turn.T).flatten(1)
