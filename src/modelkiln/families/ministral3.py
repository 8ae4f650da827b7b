"""Ministral 3: a Llama with YaRN, whose queries grow with their position."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat

from modelkiln.errors import InputError
from modelkiln.families import llama
from modelkiln.families.config import Count, HeadWidth, Positions, RotaryConfig, text_config
from modelkiln.families.layer import Layer
from modelkiln.families.transformer import Transformer

REVISION = 1
_BETA = "llama_4_scaling_beta"
_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}
"""transformers' default."""


class Ministral3Config(RotaryConfig):
    head_dim: HeadWidth = 128
    num_key_value_heads: Count = 8
    max_position_embeddings: Positions = 262144
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: Positions | None = None
    layer_types: None = None
    llama_4_scaling_beta: NonNegativeFloat
    original_max_position_embeddings: Positions

    @classmethod
    def text_part(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        inner = text_config(raw, tied=False) if "text_config" in raw else dict(raw)
        if (model_type := inner.get("model_type", "mistral")) != "ministral3":
            raise InputError(
                f"The text model of this mistral3 is a {model_type}, and modelkiln builds only a "
                "ministral3 in its place. Save the text model alone, and give that."
            )
        return inner


CONFIG = Ministral3Config


def _read(raw: Mapping[str, Any]) -> Ministral3Config:
    """The config, with the two settings of the queries taken out of the rope's."""
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    if not isinstance(rope := raw.get(key) or _ROPE, dict):
        return CONFIG.read(raw)  # which refuses it
    own = {name: rope.get(name) for name in (_BETA, "original_max_position_embeddings")}
    return CONFIG.read({**raw, **own, key: {k: v for k, v in rope.items() if k != _BETA}})


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = _read(CONFIG.text_part(raw))
    growth = config.llama_4_scaling_beta, config.original_max_position_embeddings
    attention = config.attention(window=config.sliding_window, query_growth=growth)
    return Transformer(
        model_type="ministral3",
        **config.sizes(Layer(attention, config.mlp(), llama.LAYER_PARTS)),
        parts=llama.outer_parts(tied=config.tie_word_embeddings),
        mlc_config=config.mlc_config("rms_norm_eps num_key_value_heads tie_word_embeddings"),
        default_chunk=2048,
        # mlc-llm's multiplies all scores by the square of YaRN's gain, and no query by its own.
        only_ours="Ministral 3 with the scores that transformers gives it",
        left_out=("vision_tower", "multi_modal_projector") if "text_config" in raw else (),
    )
