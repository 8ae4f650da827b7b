"""Gemma 2: norms on both sides of each block, scaled embeddings and capped logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from modelkiln.errors import InputError
from modelkiln.families import llama
from modelkiln.families.config import ActivationName, HeadWidth, Positions, RotaryConfig
from modelkiln.families.layer import Layer, Mlp, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1


class Gemma2Config(RotaryConfig):
    head_dim: HeadWidth = 256
    hidden_activation: ActivationName = "gelu_tanh"
    attention_bias: bool = False
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveInt = 256
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0
    sliding_window: Positions = 4096

    ALSO_READ = (*RotaryConfig.ALSO_READ, "sliding_window_size")


CONFIG = Gemma2Config


def plus_one(parts: dict[Role, Part]) -> dict[Role, Part]:
    return {role: replace(part, plus_one=role.endswith("norm")) for role, part in parts.items()}


LAYER_PARTS = plus_one(
    {
        **llama.LAYER_PARTS,
        "attention_post_norm": Part(f"{llama.LAYER}.post_attention_layernorm"),
        "mlp_norm": Part(f"{llama.LAYER}.pre_feedforward_layernorm"),
        "mlp_post_norm": Part(f"{llama.LAYER}.post_feedforward_layernorm"),
    }
)


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    if config.attention_bias or not config.tie_word_embeddings:
        raise InputError(
            "MLC's Gemma 2 has no attention biases and no output layer of its own, and "
            "config.json asks for one of them. Use a model without."
        )
    mlp = Mlp(intermediate=config.intermediate_size, activation=config.hidden_activation)
    scores = {"scale": config.query_pre_attn_scalar**-0.5, "cap": config.attn_logit_softcapping}
    layers = (
        Layer(config.attention(window=window, **scores), mlp, LAYER_PARTS)
        for window in config.windows(config.sliding_window, lambda number: number % 2 == 0)
    )
    return Transformer(
        model_type="gemma2",
        **config.sizes(*layers),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        parts=plus_one(llama.outer_parts(tied=True)),
        mlc_config={
            **config.mlc_config(
                "attention_bias num_key_value_heads rms_norm_eps attn_logit_softcapping "
                "final_logit_softcapping query_pre_attn_scalar sliding_window"
            ),
            "hidden_activation": raw.get("hidden_activation") or "gelu_pytorch_tanh",
            "position_embedding_base": config.rope_theta,
        },
    )
