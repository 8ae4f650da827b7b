"""LFM3: an LFM2 with sliding windows, a gate on each head, and norms after each block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveFloat

from modelkiln.families import lfm2, llama
from modelkiln.families.config import Count, HeadWidth, Positions, Taps
from modelkiln.families.layer import Layer, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1
_ROPES = {
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.5,
    },
    "sliding_attention": {"rope_theta": 1e4},
}
_POST_NORMS: dict[Role, Part] = {
    "attention_post_norm": Part(f"{llama.LAYER}.post_operator_norm"),
    "mlp_post_norm": Part(f"{llama.LAYER}.post_ffn_norm"),
}
_USUAL_TYPES = ("sliding_attention", "conv", "full_attention", "conv")
"""The layers repeat these, but the first is a convolution."""


class Lfm3Config(lfm2.LiquidConfig):
    num_key_value_heads: Count = 4
    head_dim: HeadWidth = 128
    rms_norm_eps: PositiveFloat = Field(
        1e-5, validation_alias=AliasChoices("rms_norm_eps", "norm_eps")
    )
    conv_L_cache: Taps = 7  # noqa: N815
    sliding_window: Positions | None = 256
    use_sandwich_norm: bool = True
    use_attention_gate: bool = True
    attention_bias: bool = False
    layer_types: list[Literal["full_attention", "sliding_attention", "conv"]] | None = None  # type: ignore[assignment]

    def attention_layer(self, window: int | None) -> Layer:
        parts = lfm2.ATTENTION_PARTS | llama.HEAD_NORMS
        for role in ("qkv", "out"):
            parts[role] = replace(llama.LAYER_PARTS[role], bias=self.attention_bias)
        if self.use_attention_gate:
            parts["head_gate"] = Part(f"{llama.LAYER}.self_attn.g_proj")
        gate = "heads" if self.use_attention_gate else None
        return Layer(self.attention(window=window, gate=gate), self.mlp(), parts)


CONFIG = Lfm3Config


def _as_meant(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config with its ropes as `proportional`, which the published file calls `default`."""
    if not isinstance(ropes := raw.get("rope_parameters"), dict):
        return raw
    meant = {
        kind: rope | {"rope_type": "proportional"}
        for kind, rope in ropes.items()
        if isinstance(rope, dict) and rope.get("rope_type", "default") == "default"
    }
    return {**raw, "rope_parameters": ropes | meant}


def describe(raw: Mapping[str, Any]) -> Transformer:
    configs = CONFIG.read_by_layer_type(_as_meant(raw), _ROPES)
    config = configs["full_attention"]
    by_type = {
        "conv": config.conv_layer(config.mlp()),
        "full_attention": config.attention_layer(None),
        "sliding_attention": configs["sliding_attention"].attention_layer(config.sliding_window),
    }
    usual = [_USUAL_TYPES[n % 4] if n else "conv" for n in range(config.num_hidden_layers)]
    layers = [by_type[kind] for kind in config.layer_types or usual]
    if config.use_sandwich_norm:
        layers = [replace(layer, parts={**layer.parts, **_POST_NORMS}) for layer in layers]
    return config.transformer("lfm3", layers)
