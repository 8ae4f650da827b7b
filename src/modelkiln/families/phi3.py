"""Phi-3 to Phi-4-mini: a Llama with fused projections, other names in MLC, and LongRoPE."""

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveFloat

from modelkiln.families.config import Positions, RotaryConfig
from modelkiln.families.layer import Layer, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1


class Phi3Config(RotaryConfig):
    rms_norm_eps: PositiveFloat = 1e-5
    original_max_position_embeddings: Positions | None = None
    sliding_window: Positions | None = None

    TURNS_PART = True
    # Phi-4-mini has these, and its own code reads neither.
    ALSO_READ = (*RotaryConfig.ALSO_READ, "full_attn_mod", "interpolate_factor")


CONFIG = Phi3Config


def _in_layer(name: str, source: str) -> Part:
    return Part("transformer.h.{}." + name, ("model.layers.{}." + source,))


LAYER_PARTS: dict[Role, Part] = {
    "attention_norm": _in_layer("ln", "input_layernorm"),
    "qkv": _in_layer("mixer.qkv_proj", "self_attn.qkv_proj"),
    "out": _in_layer("mixer.out_proj", "self_attn.o_proj"),
    "mlp_norm": _in_layer("post_attention_layernorm", "post_attention_layernorm"),
    "up": _in_layer("mlp.gate_up_proj", "mlp.gate_up_proj"),
    "down": _in_layer("mlp.down_proj", "mlp.down_proj"),
}


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    attention = config.attention(window=config.sliding_window)
    sizes = config.sizes(Layer(attention, config.mlp(), LAYER_PARTS))
    if config.rope_scaling.get("rope_type") == "longrope":
        # A cache holds keys turned by one table. The short one is exact up to this length, and
        # asking for a longer context selects the long one.
        trained = config.rope_scaling["original_max_position_embeddings"]
        sizes["context"] = min(sizes["context"], trained)
    parts: dict[Role, Part] = {
        "embed": Part("transformer.embd", ("model.embed_tokens",)),
        "final_norm": Part("transformer.norm", ("model.norm",)),
    }
    return Transformer(
        model_type="phi3",
        **sizes,
        parts=parts if config.tie_word_embeddings else {**parts, "head": Part("lm_head")},
        mlc_config={
            "model_type": "phi3",
            **config.mlc_config(
                "rms_norm_eps num_key_value_heads max_position_embeddings tie_word_embeddings "
                "partial_rotary_factor"
            ),
            "original_max_position_embeddings": config.original_max_position_embeddings
            or config.rope_scaling.get("original_max_position_embeddings", 0),
            "position_embedding_base": config.rope_theta,
            "rope_scaling": config.rope_scaling or None,
        },
    )
