"""Qwen2 and Qwen2.5: a Llama whose queries, keys and values have biases."""

from collections.abc import Mapping
from typing import Any

from modelkiln.families import llama
from modelkiln.families.config import Positions, RotaryConfig
from modelkiln.families.decoder import Decoder
from modelkiln.families.layer import Layer, Part

REVISION = 1


class Qwen2Config(RotaryConfig):
    use_sliding_window: bool = False
    sliding_window: Positions | None = 4096

    # A window in any layer ends the context, so it does not matter which layers have one.
    ALSO_READ = (*RotaryConfig.ALSO_READ, "max_window_layers")


CONFIG = Qwen2Config


def describe(raw: Mapping[str, Any]) -> Decoder:
    config = CONFIG.read(raw)
    attention = config.attention(
        window=config.sliding_window if config.use_sliding_window else None
    )
    qkv = Part(f"{llama.LAYER}.self_attn.c_attn", llama.QKV, bias=True)
    return Decoder(
        model_type="qwen2",
        **config.sizes(Layer(attention, config.mlp(), {**llama.LAYER_PARTS, "qkv": qkv})),
        parts=llama.outer_parts(tied=config.tie_word_embeddings),
        mlc_config={
            **config.mlc_config(
                "hidden_act num_key_value_heads rms_norm_eps rope_theta tie_word_embeddings"
            ),
            "dtype": "float32",
        },
    )
