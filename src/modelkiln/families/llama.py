"""Llama 1, 2 and 3.x, their R1 distills, and SmolLM2."""

from collections.abc import Mapping
from typing import Any

from modelkiln.errors import InputError
from modelkiln.families.config import Positions, RotaryConfig
from modelkiln.families.layer import Layer, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1
LAYER = "model.layers.{}"
QKV = tuple(f"{LAYER}.self_attn.{letter}_proj" for letter in "qkv")
GATE_UP = (f"{LAYER}.mlp.gate_proj", f"{LAYER}.mlp.up_proj")
LAYER_PARTS: dict[Role, Part] = {
    "attention_norm": Part(f"{LAYER}.input_layernorm"),
    "qkv": Part(f"{LAYER}.self_attn.qkv_proj", QKV),
    "out": Part(f"{LAYER}.self_attn.o_proj"),
    "mlp_norm": Part(f"{LAYER}.post_attention_layernorm"),
    "up": Part(f"{LAYER}.mlp.gate_up_proj", GATE_UP),
    "down": Part(f"{LAYER}.mlp.down_proj"),
}
HEAD_NORMS: dict[Role, Part] = {
    "query_norm": Part(f"{LAYER}.self_attn.q_norm"),
    "key_norm": Part(f"{LAYER}.self_attn.k_norm"),
}


def outer_parts(*, tied: bool) -> dict[Role, Part]:
    body: dict[Role, Part] = {"embed": Part("model.embed_tokens"), "final_norm": Part("model.norm")}
    return body if tied else {**body, "head": Part("lm_head")}


def with_head(*, tied: bool) -> dict[Role, Part]:
    """The outer modules of a family for which MLC stores an output layer even if it is tied."""
    sources = ("model.embed_tokens",) if tied else ()
    return {**outer_parts(tied=True), "head": Part("lm_head", sources)}


class LlamaConfig(RotaryConfig):
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Positions | None = None


CONFIG = LlamaConfig


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    if config.attention_bias or config.mlp_bias:
        raise InputError(
            "config.json gives this Llama biases, which MLC's Llama has no place for. Use a "
            "model without attention_bias and mlp_bias."
        )
    sizes = config.sizes(Layer(config.attention(), config.mlp(), LAYER_PARTS))
    if config.sliding_window and config.sliding_window < config.max_position_embeddings:
        # Such a model was trained with it, and transformers runs it without. They agree inside it.
        cap = "its config.json has a sliding_window, which a llama does not apply"
        sizes |= {"context": config.sliding_window, "context_cap": cap}
    return Transformer(
        model_type="llama",
        **sizes,
        parts=outer_parts(tied=config.tie_word_embeddings),
        mlc_config={
            **config.mlc_config("rms_norm_eps tie_word_embeddings num_key_value_heads"),
            "position_embedding_base": config.rope_theta,
            "rope_scaling": config.rope_scaling or None,
            "pipeline_parallel_stages": 1,
            "disaggregation": False,
        },
    )
