"""GPT-NeoX and Pythia: layer norms, partly rotary heads, and attention beside the MLP."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import PositiveFloat

from modelkiln.families.config import ActivationName, RotaryConfig, Share
from modelkiln.families.layer import Layer, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1
LAYER = "gpt_neox.layers.{}"
LAYER_PARTS: dict[Role, Part] = {
    "attention_norm": Part(f"{LAYER}.input_layernorm", bias=True),
    "qkv": Part(f"{LAYER}.attention.query_key_value", bias=True, by_head=True),
    "out": Part(f"{LAYER}.attention.dense", bias=True),
    "mlp_norm": Part(f"{LAYER}.post_attention_layernorm", bias=True),
    "up": Part(f"{LAYER}.mlp.dense_h_to_4h", bias=True, wide=True),
    "down": Part(f"{LAYER}.mlp.dense_4h_to_h", bias=True, wide=True),
}


class NeoxConfig(RotaryConfig):
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: Share = 0.25
    use_parallel_residual: bool = True
    attention_bias: Literal[True] = True

    TURNS_PART = True
    READS_OLD_NAMES = True


CONFIG = NeoxConfig


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    layer = Layer(
        config.attention(), config.mlp(gated=False), LAYER_PARTS, config.use_parallel_residual
    )
    return Transformer(
        model_type="gpt_neox",
        **config.sizes(layer, norm_epsilon=config.layer_norm_eps),
        norm="layer",
        parts={
            "embed": Part("gpt_neox.embed_in"),
            "final_norm": Part("gpt_neox.final_layer_norm", bias=True),
            "head": Part("embed_out", ("gpt_neox.embed_in",) if config.tie_word_embeddings else ()),
        },
        mlc_config={
            **config.mlc_config("use_parallel_residual layer_norm_eps"),
            "rotary_pct": config.partial_rotary_factor,
            "position_embedding_base": config.rope_theta,
            "ffn_out_dtype": "float32",
        },
    )
