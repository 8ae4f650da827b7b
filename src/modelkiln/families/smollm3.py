"""SmolLM3: a Llama in which some layers have no rope."""

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveFloat

from modelkiln.errors import InputError
from modelkiln.families import llama
from modelkiln.families.config import Count, Positions, RotaryConfig
from modelkiln.families.layer import Layer
from modelkiln.families.transformer import Transformer

REVISION = 1


class SmolLm3Config(RotaryConfig):
    num_key_value_heads: Count = 4
    max_position_embeddings: Positions = 32768
    rope_theta: PositiveFloat = 2e6
    tie_word_embeddings: bool = True
    no_rope_layers: list[bool] | None = None
    """Whether each layer has rope: despite the name, 1 means that it has."""
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: Positions | None = None

    ALSO_READ = (*RotaryConfig.ALSO_READ, "max_window_layers")


CONFIG = SmolLm3Config


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    count, interval = config.num_hidden_layers, config.no_rope_layer_interval
    turns = config.no_rope_layers or [(number + 1) % interval > 0 for number in range(count)]
    if len(turns) < count:
        raise InputError(f"config.json lists {len(turns)} no_rope_layers of {count}. Check it.")
    windows = config.windows(
        config.sliding_window, lambda number: config.use_sliding_window and not turns[number]
    )
    layers = (
        Layer(config.attention(turns=turn, window=window), config.mlp(), llama.LAYER_PARTS)
        for turn, window in zip(turns, windows, strict=False)
    )
    return Transformer(
        model_type="smollm3",
        **config.sizes(*layers),
        parts=llama.outer_parts(tied=config.tie_word_embeddings),
        mlc_config=config.mlc_config("rms_norm_eps num_key_value_heads tie_word_embeddings"),
        default_chunk=2048,
        only_ours="SmolLM3",
    )
