"""Each kind of mixer in torch, from the results of its input matrices to the input of `out`."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from modelkiln.families import Transformer
from modelkiln.families.layer import Attention, GatedDelta, ShortConv

Tensors = dict[str, Any]
"""The tensors of a layer, or those outside the layers, by role."""
_CHUNK = 64
_KEY_EPSILON = 1e-6


@dataclass
class Batch:
    """What the layers read of some sequences, beside the residual stream."""

    layer_inputs: torch.Tensor | None = None
    """Each layer's own embedding of each token."""
    shared: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """The keys and values of the layers that later ones share."""
    past: Tensors | None = None
    """Where text is written a token at a time, what the layers keep of the earlier tokens."""
    position: int = 0
    length: int = 0
    """That token's position, and the length that the text will have."""


def mix(
    transformer: Transformer, number: int, tensors: Tensors, inputs: Tensors, batch: Batch
) -> torch.Tensor:
    mixer = transformer.layers[number].mixer
    if isinstance(mixer, ShortConv):
        b, c, x = inputs["qkv"].chunk(3, -1)
        return _convolve(number, tensors, b * x, batch).mul_(c)
    if isinstance(mixer, GatedDelta):
        return _gated_delta(mixer, number, tensors, inputs, batch, transformer.norm_epsilon)
    return _attend(transformer, number, tensors, inputs, batch)


def _rms_norm(x: torch.Tensor, epsilon: float) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def _convolve(number: int, tensors: Tensors, x: torch.Tensor, batch: Batch) -> torch.Tensor:
    taps, past, count = tensors["conv"][:, 0].T, batch.past or {}, x.shape[1]
    before = past.get(f"{number}.conv", x.new_zeros(len(x), len(taps) - 1, x.shape[2]))
    x = torch.cat([before, x], 1)
    if batch.past is not None:
        batch.past[f"{number}.conv"] = x[:, count:]
    total: torch.Tensor = torch.zeros_like(x[:, :count]) + tensors.get("conv.bias", 0)
    for n, tap in enumerate(taps):
        total.addcmul_(x[:, n : n + count], tap)
    return total


def _gated_delta(
    mixer: GatedDelta, number: int, tensors: Tensors, inputs: Tensors, batch: Batch, epsilon: float
) -> torch.Tensor:
    """The chunked form, in which a chunk's updates come from one triangular system."""
    channels, gate = inputs["qkv"].split([mixer.channels, mixer.width], -1)
    sizes = [mixer.key_heads * mixer.key_dim] * 2 + [mixer.width]
    *keyed, values = functional.silu(_convolve(number, tensors, channels, batch)).split(sizes, -1)
    normed = (
        _rms_norm(x.unflatten(-1, (-1, mixer.key_dim)), _KEY_EPSILON / mixer.key_dim) for x in keyed
    )
    queries, keys = (x.repeat_interleave(mixer.heads // mixer.key_heads, 2) for x in normed)
    rates = -tensors["decay_rate"].exp() * functional.softplus(
        inputs["decay"] + tensors["decay_bias"]
    )
    by_head = [
        queries / mixer.key_dim,
        keys / math.sqrt(mixer.key_dim),
        values.unflatten(-1, (mixer.heads, -1)),
        rates[..., None].clamp(min=-70),
        inputs["beta"].sigmoid()[..., None],
    ]
    empty = gate.new_zeros(1, mixer.heads, mixer.key_dim, mixer.value_dim)
    state, outputs = (batch.past or {}).get(f"{number}.matrix", empty), []
    chunks = (x.transpose(1, 2).split(_CHUNK, 2) for x in by_head)
    for q, k, v, log_decays, beta in zip(*chunks, strict=True):
        so_far = log_decays.cumsum(2)
        between, since_start = (so_far - so_far.mT).clamp(max=0).exp().tril(), so_far.exp()
        system, known = beta * (k @ k.mT * between), beta * (v - since_start * (k @ state))
        updates = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
        outputs.append(since_start * (q @ state) + (q @ k.mT * between) @ updates)
        state = since_start[:, :, -1:] * state + (k * between[:, :, -1:].mT).mT @ updates
    if batch.past is not None:
        batch.past[f"{number}.matrix"] = state
    out = _rms_norm(torch.cat(outputs, 2).transpose(1, 2), epsilon) * tensors["gate_norm"]
    gated: torch.Tensor = out.flatten(2) * functional.silu(gate)
    return gated


def _rope(of: Attention, heads: torch.Tensor, start: int) -> torch.Tensor:
    if of.rope is None:
        return heads
    steps, gain = of.rope.table(1)
    positions = torch.arange(start, start + heads.shape[2], device=heads.device)
    angles = positions[:, None] * heads.new_tensor(steps)
    cos, sin, half = angles.cos() * gain, angles.sin() * gain, len(steps)
    a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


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


def _with_past(number: int, new: torch.Tensor, batch: Batch) -> torch.Tensor:
    """The keys and values of all the tokens so far, given those of the one that is written."""
    assert batch.past is not None
    if (name := f"{number}.keys") not in batch.past:
        batch.past[name] = new.new_empty(*new.shape[:3], batch.length, new.shape[4])
    kept: torch.Tensor = batch.past[name]
    kept[:, :, :, batch.position] = new[:, :, :, 0]
    return kept[:, :, :, : batch.position + 1]


def _attend(
    transformer: Transformer, number: int, tensors: Tensors, inputs: Tensors, batch: Batch
) -> torch.Tensor:
    of, epsilon, writes = (
        transformer.attentions[number],
        transformer.norm_epsilon,
        batch.past is not None,
    )

    def turned(role: str, heads: torch.Tensor) -> torch.Tensor:
        heads = _rms_norm(heads, epsilon) * tensors[role] if role in tensors else heads
        return _rope(of, heads, batch.position)

    heads = inputs["qkv"].unflatten(-1, (-1, of.head_dim)).transpose(1, 2)
    step = 2 if of.gate == "columns" else 1
    q, others = (
        turned("query_norm", heads[:, : step * of.heads : step]),
        heads[:, step * of.heads :],
    )
    if of.query_growth:
        positions = torch.arange(q.shape[2], device=q.device) + batch.position
        q = q * (1 + of.query_growth[0] * (positions // of.query_growth[1]).log1p())[:, None]
    if of.keys_from is None:  # without values of their own, the keys' rows are both
        k, v = turned("key_norm", others[:, : of.kv_heads]), others[:, -of.kv_heads :]
        v = _rms_norm(v, epsilon) if of.value_norm else v
        k, v = _with_past(number, torch.stack([k, v]), batch) if writes else (k, v)
        if any(later.keys_from == number for later in transformer.attentions.values()):
            batch.shared[number] = k, v
    else:
        k, v = batch.shared[of.keys_from]
    if writes:
        q = q.reshape(len(q), of.kv_heads, -1, of.head_dim)
    scale = of.score_scale(number)
    if of.cap or (of.window or math.inf) < k.shape[2]:
        mixed = _eager_attention(q, k, v, of, scale, causal=not writes)
    else:
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=not writes, scale=scale, enable_gqa=True
        )
    mixed = mixed.reshape(len(q), 1, of.heads, -1) if writes else mixed.transpose(1, 2)
    if of.gate == "columns":
        mixed = mixed * heads[:, 1 : 2 * of.heads : 2].transpose(1, 2).sigmoid()
    elif of.gate:
        mixed = mixed * inputs["head_gate"].sigmoid()[..., None]
    return mixed.flatten(2)
