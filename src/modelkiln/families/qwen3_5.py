"""Qwen3.5: the gated delta rule in three layers of four, and gated attention in the others."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from modelkiln.families import llama
from modelkiln.families.config import (
    Count,
    HeadWidth,
    Positions,
    RotaryConfig,
    Share,
    Taps,
    text_config,
)
from modelkiln.families.config_keys import QK_NORM
from modelkiln.families.layer import GatedDelta, Layer, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1
_DELTA = f"{llama.LAYER}.linear_attn"
_OF_IMAGES = ("mrope_section", "mrope_interleaved")
"""The rope's settings that share its pairs out to time, height and width. In text those are one."""


def _plus_one(parts: Mapping[Role, Part]) -> dict[Role, Part]:
    """Every norm but the delta rule's own is stored less one."""
    return {
        role: replace(part, plus_one=True, adds_exactly=True)
        if role.endswith("norm") and role != "gate_norm"
        else part
        for role, part in parts.items()
    }


_DELTA_PARTS = _plus_one(
    {
        **llama.LAYER_PARTS,
        "qkv": Part(f"{_DELTA}.in_proj_qkv"),
        "out": Part(f"{_DELTA}.out_proj"),
        "gate": Part(f"{_DELTA}.in_proj_z"),
        "decay": Part(f"{_DELTA}.in_proj_a"),
        "beta": Part(f"{_DELTA}.in_proj_b"),
        "conv": Part(f"{_DELTA}.conv1d_weight", (f"{_DELTA}.conv1d.weight",), is_tensor=True),
        "decay_rate": Part(f"{_DELTA}.A_log", is_tensor=True, wide=True),
        "decay_bias": Part(f"{_DELTA}.dt_bias", is_tensor=True, wide=True),
        "gate_norm": Part(f"{_DELTA}.norm"),
    }
)


class Qwen35Config(RotaryConfig):
    head_dim: HeadWidth = 256
    num_key_value_heads: Count = 4
    max_position_embeddings: Positions = 32768
    hidden_act: Literal["silu"] = "silu"
    partial_rotary_factor: Share = 0.25
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: HeadWidth = 128
    linear_value_head_dim: HeadWidth = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    full_attention_interval: Count = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]

    TURNS_PART = True
    ALSO_READ = (
        *RotaryConfig.ALSO_READ,
        *QK_NORM,
        *"mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings".split(),
    )

    @classmethod
    def text_part(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        inner = text_config(raw, tied=False) if raw["model_type"] == "qwen3_5" else dict(raw)
        for key in ("rope_parameters", "rope_scaling"):
            if isinstance(rope := inner.get(key), dict):
                inner[key] = {k: value for k, value in rope.items() if k not in _OF_IMAGES}
        return inner

    def attention_layer(self) -> Layer:
        parts: dict[Role, Part] = {
            **llama.LAYER_PARTS,
            "qkv": Part(f"{llama.LAYER}.self_attn.c_attn", llama.QKV, bias=self.attention_bias),
            "out": replace(llama.LAYER_PARTS["out"], bias=self.attention_bias),
            **llama.HEAD_NORMS,
        }
        return Layer(self.attention(gate="columns"), self.mlp(), _plus_one(parts))

    def delta_layer(self) -> Layer:
        delta = GatedDelta(
            key_heads=self.linear_num_key_heads,
            heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )
        return Layer(delta, self.mlp(), _DELTA_PARTS)


CONFIG = Qwen35Config


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(CONFIG.text_part(raw))
    if "full_attention" in (kinds := config.layer_types or []):  # transformers saves only those
        config.full_attention_interval = kinds.index("full_attention") + 1
    every = config.full_attention_interval
    regular = [(n + 1) % every == 0 for n in range(config.num_hidden_layers)]
    attends = [kind == "full_attention" for kind in kinds] or regular
    attention, delta = config.attention_layer(), config.delta_layer()
    return Transformer(
        model_type=raw["model_type"],
        **config.sizes(*(attention if own else delta for own in attends)),
        parts=_plus_one(llama.outer_parts(tied=config.tie_word_embeddings)),
        mlc_config=config.mlc_config(
            "num_key_value_heads rms_norm_eps rope_theta hidden_act attention_bias "
            "tie_word_embeddings linear_key_head_dim linear_value_head_dim linear_num_key_heads "
            "linear_num_value_heads linear_conv_kernel_dim full_attention_interval "
            "partial_rotary_factor"
        ),
        default_chunk=2048,
        only_ours=None if attends == regular else "Qwen3.5 with these layer_types",
        left_out=("visual",) if raw["model_type"] == "qwen3_5" else (),
        unused=("mtp",),
    )
