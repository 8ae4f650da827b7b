"""A decoder's arithmetic in torch, in the steps between which calibration rounds a matrix."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn import functional

from modelkiln.families import Param, Transformer
from modelkiln.families.layer import BY_HEAD, SPLIT
from modelkiln.quantization.calibrated import mixers
from modelkiln.quantization.calibrated.mixers import Batch, Tensors
from modelkiln.reference.layerwise import times

MATRICES = ("qkv", "out", "up", "down")
STACKED = ("qkv", *SPLIT, "gate")
"""The matrices that calibration takes as one, `qkv`, in this order. So it does `conv_in`."""
TABLES = ("embed", "positions", "head")
ROUNDED_PLAINLY = (
    "per_layer_embed",
    "per_layer_projection",
    "per_layer_norm",
    "per_layer_gate",
    "per_layer_out",
)
POST_NORMS = {"out": "attention_post_norm", "down": "mlp_post_norm"}
_CACHED = 2**20
"""Values that stay in a CPU's cache between two operations."""


def key(param: Param) -> str:
    role = "qkv" if param.role == "conv_in" else param.role
    return role if param.kind == "weight" else f"{role}.bias"


def blocks(matrix: torch.Tensor, values: int = _CACHED) -> tuple[torch.Tensor, ...]:
    """A matrix's rows, in blocks that suit its device."""
    return tuple(matrix.split(max((values if matrix.is_cpu else 2**25) // matrix.shape[1], 1)))


@dataclass(frozen=True)
class Int8Matrix:
    """A matrix in eight bits, so that a whole model fits in memory."""

    codes: torch.Tensor
    scales: torch.Tensor

    @classmethod
    def of(cls, rows: torch.Tensor) -> "Int8Matrix":
        scales = rows.abs().amax(1).clamp(min=1e-20) / 127
        return cls((rows / scales[:, None]).round_().to(torch.int8), scales)

    def __getitem__(self, ids: torch.Tensor) -> torch.Tensor:
        return self.codes[ids] * self.scales[ids][..., None]

    def rows(self, rows: slice) -> "Int8Matrix":
        return Int8Matrix(self.codes[rows], self.scales[rows])

    def times(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([times(x, rows.float()) for rows in blocks(self.codes)], -1) * self.scales


class Forward:
    def __init__(
        self,
        transformer: Transformer,
        reader: Callable[[Param, int, int], torch.Tensor],
        device: torch.device,
    ) -> None:
        self.transformer, self.reader, self.device = transformer, reader, device
        self.params = transformer.params()
        self.tables = {p.role: p for p in self.params if p.role in TABLES}
        self.head = self.tables.get("head", self.tables["embed"])

    def rows(self, param: Param, start: int, stop: int) -> torch.Tensor:
        stop = min(stop, param.shape[0])
        pieces = [self.reader(param, at, min(at + 512, stop)) for at in range(start, stop, 512)]
        return torch.cat([piece.to(self.device) for piece in pieces])

    def read(self, layer: int | None) -> Tensors:
        """The source's tensors, less the tables. What is `STACKED` is one matrix."""
        apart = (*TABLES, *ROUNDED_PLAINLY) if layer is None else ()
        params = (p for p in self.params if p.layer == layer and p.role not in apart)
        tensors = {key(param): self.rows(param, 0, param.shape[0]) for param in params}
        if stacked := [tensors.pop(role) for role in STACKED if role in tensors]:
            tensors["qkv"] = torch.cat(stacked) if stacked[1:] else stacked[0]
        return tensors

    def embed(self, tables: Tensors, ids: torch.Tensor, start: int = 0) -> torch.Tensor:
        states: torch.Tensor = tables["embed"][ids] * self.transformer.embedding_scale
        if "positions" in tables:
            states += tables["positions"][torch.arange(ids.shape[1], device=ids.device) + start]
        return states

    def norm(self, tensors: Tensors, role: str, x: torch.Tensor) -> torch.Tensor:
        if self.transformer.norm == "layer":
            x = x - x.mean(-1, keepdim=True)
        x = x * (x.square().mean(-1, keepdim=True) + self.transformer.norm_epsilon).rsqrt()
        x = x.mul_(tensors[role])
        return x.add_(tensors[f"{role}.bias"]) if f"{role}.bias" in tensors else x

    def product(self, role: str, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """x @ weights.T, for a layer's matrix with this role."""
        return times(x, weights)

    def linear(self, tensors: Tensors, role: str, x: torch.Tensor) -> torch.Tensor:
        weight = tensors[role]
        y = weight.times(x) if isinstance(weight, Int8Matrix) else self.product(role, x, weight)
        return y.add_(tensors[f"{role}.bias"]) if f"{role}.bias" in tensors else y

    def added(self, number: int, tensors: Tensors, role: str, y: torch.Tensor) -> torch.Tensor:
        """What the residual stream gets of the output of `out` or `down`."""
        y = y * self.transformer.layers[number].residual_scale
        return self.norm(tensors, POST_NORMS[role], y) if POST_NORMS[role] in tensors else y

    def final_logits(self, products: torch.Tensor) -> torch.Tensor:
        """The output layer's products, scaled and capped."""
        logits, cap = products * self.transformer.logit_scale, self.transformer.logit_cap
        return torch.tanh(logits / cap) * cap if cap else logits

    def mix(self, number: int, tensors: Tensors, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        """A layer's mixer up to its output projection: the input of `out`."""
        normed = self.norm(tensors, "attention_norm", x)
        inputs: Tensors = {
            r: self.linear(tensors, r, normed) for r in ("qkv", *BY_HEAD) if r in tensors
        }
        return mixers.mix(self.transformer, number, tensors, inputs, batch)

    def batch(self, ids: torch.Tensor) -> Batch:
        """What the layers read of some sequences, beside the residual stream."""
        transformer, width = self.transformer, self.transformer.per_layer_width
        if not width:
            return Batch()
        wanted, places = ids.unique(return_inverse=True)
        first, own = (self.look_up(role, wanted) for role in ("embed", "per_layer_embed"))
        projected = times(first, self._per_layer["per_layer_projection"])
        projected *= transformer.output_scale("per_layer_projection", None)
        normed = self.norm(self._per_layer, "per_layer_norm", projected.unflatten(1, (-1, width)))
        mixed = (normed + own.view_as(normed) * math.sqrt(width)) * math.sqrt(0.5)
        return Batch(mixed.half()[places])

    @cached_property
    def _per_layer(self) -> Tensors:
        params = (p for p in self.params if p.role in ("per_layer_projection", "per_layer_norm"))
        return {param.role: self.rows(param, 0, param.shape[0]) for param in params}

    def look_up(self, role: str, ids: torch.Tensor) -> torch.Tensor:
        """Some rows of one of the source's tables."""
        table = next(param for param in self.params if param.role == role)
        return torch.cat([self.rows(table, row, row + 1) for row in ids.tolist()])

    def finish(self, number: int, tensors: Tensors, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Adds a layer's own embedding to the stream and scales it, in the models that do."""
        if batch.layer_inputs is not None:
            gates = self._activation(number, self.linear(tensors, "per_layer_gate", x))
            own = self.linear(tensors, "per_layer_out", gates * batch.layer_inputs[:, :, number])
            x = x + self.norm(tensors, "per_layer_post_norm", own)
        return x * tensors["layer_scale"] if "layer_scale" in tensors else x

    def _activation(self, number: int, x: torch.Tensor) -> torch.Tensor:
        if (kind := self.transformer.layers[number].mlp.activation) == "silu":
            return functional.silu(x)
        return functional.gelu(x, approximate="none" if kind == "gelu" else "tanh")

    def mlp_input(self, number: int, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        """Which state the MLP reads: that before attention was added, or after."""
        return before if self.transformer.layers[number].parallel_residual else after

    def activate(self, number: int, tensors: Tensors, x: torch.Tensor) -> torch.Tensor:
        """The input of `down`, from that of `up`."""
        mlp = self.transformer.layers[number].mlp
        y = self.linear(tensors, "up", x)
        gate = self._activation(number, y[..., : mlp.intermediate])
        return gate.mul_(y[..., mlp.intermediate :]) if mlp.gated else gate

    def routes(
        self, number: int, tensors: Tensors, x: torch.Tensor
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each expert, the rows of `x` that go to it, and its share in each one's output."""
        experts = self.transformer.layers[number].mlp.experts
        assert experts
        shares, ids = self.product("router", x, tensors["router"]).softmax(1).topk(experts.chosen)
        if experts.renormalized:
            shares /= shares.sum(1, keepdim=True)
        places = (torch.where(ids == expert) for expert in range(experts.count))
        return [(rows, shares[rows, choices][:, None]) for rows, choices in places]

    def expert(self, number: int, tensors: Tensors, expert: int) -> Tensors:
        mlp, own = self.transformer.layers[number].mlp, {}
        heights = {"up": mlp.intermediate * (1 + mlp.gated), "down": self.transformer.hidden}
        for role, count in heights.items():
            stack, rows = tensors[role], slice(expert * count, (expert + 1) * count)
            own[role] = stack.rows(rows) if isinstance(stack, Int8Matrix) else stack[rows]
        return own

    def mlp(self, number: int, tensors: Tensors, x: torch.Tensor) -> torch.Tensor:
        """The MLP or the experts on a state: the output of `down`."""
        x = self.norm(tensors, "mlp_norm", x)
        if "router" not in tensors:
            return self.linear(tensors, "down", self.activate(number, tensors, x))
        flat = x.flatten(0, 1)
        mixed = torch.zeros_like(flat)
        for expert, (rows, shares) in enumerate(self.routes(number, tensors, flat)):
            if len(rows):
                own = self.expert(number, tensors, expert)
                active = self.activate(number, own, flat[rows])
                mixed[rows] += self.linear(own, "down", active) * shares
        return mixed.view_as(x)

    def steps(
        self, number: int, tensors: Tensors, x: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """Run a layer. Returns the outputs of `out` and `down`, each with the state after it."""
        out = self.linear(tensors, "out", self.mix(number, tensors, x, batch))
        middle = x + self.added(number, tensors, "out", out)
        down = self.mlp(number, tensors, self.mlp_input(number, x, middle))
        end = self.finish(
            number, tensors, middle + self.added(number, tensors, "down", down), batch
        )
        return out, middle, down, end
