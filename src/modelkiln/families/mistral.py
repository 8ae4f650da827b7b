"""Mistral: a Llama that may have a sliding window."""

from collections.abc import Mapping
from typing import Any

from modelkiln.families import llama
from modelkiln.families.config import Count, Positions, RotaryConfig
from modelkiln.families.layer import Layer
from modelkiln.families.transformer import Transformer

REVISION = 1


class MistralConfig(RotaryConfig):
    num_key_value_heads: Count = 8
    max_position_embeddings: Positions = 131072
    sliding_window: Positions | None = 4096


CONFIG = MistralConfig


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    layers = (
        Layer(config.attention(window=window), config.mlp(), llama.LAYER_PARTS)
        for window in config.windows(config.sliding_window, lambda _: True)
    )
    return Transformer(
        model_type="mistral",
        **config.sizes(*layers),
        parts=llama.with_head(tied=config.tie_word_embeddings),
        mlc_config={
            **config.mlc_config("rms_norm_eps num_key_value_heads"),
            "position_embedding_base": config.rope_theta,
            "sliding_window_size": -1,  # any other has the engine drop tokens from its cache
            "attention_sink_size": 4,
        },
    )
