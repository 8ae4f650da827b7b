"""A decoder's arithmetic in torch, in the steps between which calibration rounds a matrix."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from modelkiln.families import Param, Transformer
from modelkiln.families.layer import SPLIT, Attention
from modelkiln.reference.layerwise import times

Tensors = dict[str, Any]
"""The tensors of a layer, or those outside the layers, by `key`."""
MATRICES = ("qkv", "out", "up", "down")
TABLES = ("embed", "positions", "head")
POST_NORMS = {"out": "attention_post_norm", "down": "mlp_post_norm"}
_CACHED = 2**20
"""Values that stay in a CPU's cache between two operations."""


def key(param: Param) -> str:
    return param.role if param.kind == "weight" else f"{param.role}.bias"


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


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values, and the position of the single token that is being added."""

    keys_and_values: torch.Tensor
    position: int


def _eager_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, of: Attention, scale: float, *, causal: bool
) -> torch.Tensor:
    """Attention with a window or a cap. Unless it is `causal`, each query is the last token's."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores, positions = q @ k.mT * scale, torch.arange(k.shape[2], device=k.device)
    if of.cap:
        scores = torch.tanh(scores / of.cap) * of.cap
    ages = (positions[:, None] if causal else positions[-1]) - positions
    hidden = (ages < 0) | (ages >= (of.window or len(positions)))
    return scores.masked_fill_(hidden, -torch.inf).softmax(-1) @ v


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
        """The source's tensors, less the tables. Queries, keys and values are one matrix."""
        params = (p for p in self.params if p.layer == layer and p.role not in TABLES)
        tensors = {key(param): self.rows(param, 0, param.shape[0]) for param in params}
        if SPLIT[0] in tensors:
            tensors["qkv"] = torch.cat([tensors.pop(role) for role in SPLIT])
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

    def linear(self, tensors: Tensors, role: str, x: torch.Tensor) -> torch.Tensor:
        weight = tensors[role]
        y = weight.times(x) if isinstance(weight, Int8Matrix) else times(x, weight)
        return y.add_(tensors[f"{role}.bias"]) if f"{role}.bias" in tensors else y

    def added(self, number: int, tensors: Tensors, role: str, y: torch.Tensor) -> torch.Tensor:
        """What the residual stream gets of the output of `out` or `down`."""
        y = y * self.transformer.layers[number].residual_scale
        return self.norm(tensors, POST_NORMS[role], y) if POST_NORMS[role] in tensors else y

    def final_logits(self, products: torch.Tensor) -> torch.Tensor:
        """The output layer's products, scaled and capped."""
        logits, cap = products * self.transformer.logit_scale, self.transformer.logit_cap
        return torch.tanh(logits / cap) * cap if cap else logits

    def _rope(self, number: int, heads: torch.Tensor, start: int) -> torch.Tensor:
        rope = self.transformer.layers[number].attention.rope
        if rope is None:
            return heads
        steps, gain = rope.table(1)
        positions = torch.arange(start, start + heads.shape[2], device=heads.device)
        angles = positions[:, None] * heads.new_tensor(steps)
        cos, sin, half = angles.cos() * gain, angles.sin() * gain, len(steps)
        a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    def attend(
        self, number: int, tensors: Tensors, x: torch.Tensor, cache: KvCache | None = None
    ) -> torch.Tensor:
        """Attention up to its output projection: the input of `out`."""
        shape = self.transformer.layers[number].attention
        qkv = self.linear(tensors, "qkv", self.norm(tensors, "attention_norm", x))
        heads = qkv.unflatten(-1, (-1, shape.head_dim)).transpose(1, 2)
        turned = heads[:, : -shape.kv_heads]
        if "query_norm" in tensors:
            both = zip(("query_norm", "key_norm"), turned.split(shape.heads, 1), strict=True)
            turned = torch.cat([self.norm(tensors, role, part) for role, part in both], 1)
        turned = self._rope(number, turned, cache.position if cache else 0)
        q, k, v = turned[:, : shape.heads], turned[:, shape.heads :], heads[:, -shape.kv_heads :]
        if cache:
            cache.keys_and_values[:, :, :, cache.position] = torch.stack([k, v])[:, :, :, 0]
            k, v = cache.keys_and_values[:, :, :, : cache.position + 1]
            q = q.reshape(len(q), shape.kv_heads, -1, shape.head_dim)
        scale = shape.score_scale(number)
        if shape.cap or (shape.window or math.inf) < k.shape[2]:
            mixed = _eager_attention(q, k, v, shape, scale, causal=not cache)
        else:
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=not cache, scale=scale, enable_gqa=True
            )
        return mixed.reshape(len(x), 1, -1) if cache else mixed.transpose(1, 2).flatten(2)

    def mlp_input(self, number: int, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        """Which state the MLP reads: that before attention was added, or after."""
        return before if self.transformer.layers[number].parallel_residual else after

    def activate(self, number: int, tensors: Tensors, x: torch.Tensor) -> torch.Tensor:
        """The input of `down`, from that of `up`."""
        mlp = self.transformer.layers[number].mlp
        y = self.linear(tensors, "up", x)
        gate = y[..., : mlp.intermediate]
        if mlp.activation == "silu":
            gate = functional.silu(gate)
        else:
            gate = functional.gelu(gate, approximate="none" if mlp.activation == "gelu" else "tanh")
        return gate.mul_(y[..., mlp.intermediate :]) if mlp.gated else gate

    def routes(
        self, number: int, tensors: Tensors, x: torch.Tensor
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each expert, the rows of `x` that go to it, and its share in each one's output."""
        experts = self.transformer.layers[number].mlp.experts
        assert experts
        shares, ids = times(x, tensors["router"]).softmax(1).topk(experts.chosen)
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
        self, number: int, tensors: Tensors, x: torch.Tensor, cache: KvCache | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """Run a layer. Returns the outputs of `out` and `down`, each with the state after it."""
        out = self.linear(tensors, "out", self.attend(number, tensors, x, cache))
        middle = x + self.added(number, tensors, "out", out)
        down = self.mlp(number, tensors, self.mlp_input(number, x, middle))
        return out, middle, down, middle + self.added(number, tensors, "down", down)
