"""Qwen2, Qwen2.5 and their R1 distills: a Llama whose queries, keys and values have biases."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator

from modelkiln.families import llama
from modelkiln.families.config import Positions, RotaryConfig
from modelkiln.families.layer import Layer, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1


class DualChunkAttention(BaseModel):
    """How Qwen's 1M models go past their trained length. Inside one chunk it is plain attention."""

    chunk_size: Positions
    original_max_position_embeddings: Positions | None = None


class Qwen2Config(RotaryConfig):
    use_sliding_window: bool = False
    sliding_window: Positions | None = 4096
    max_window_layers: int = 28
    dual_chunk_attention_config: Annotated[
        DualChunkAttention | None, BeforeValidator(lambda given: given or None)
    ] = None

    ALSO_READ = (*RotaryConfig.ALSO_READ, "qkv_bias", "attention_bias")
    """The keys for biases change nothing, since a Qwen2 always has them."""

    def sizes(self, *pattern: Layer, **replaced: Any) -> dict[str, Any]:
        sizes = super().sizes(*pattern, **replaced)
        if chunks := self.dual_chunk_attention_config:
            plain = min(filter(None, chunks.model_dump().values()))
            sizes["context"] = min(sizes["context"], plain)
            sizes["context_cap"] = "dual chunk attention is not implemented past it"
        return sizes

    def layers(self, parts: Mapping[Role, Part]) -> list[Layer]:
        window = self.sliding_window if self.use_sliding_window else None
        windows = self.windows(window, lambda number: number >= self.max_window_layers)
        return [Layer(self.attention(window=window), self.mlp(), parts) for window in windows]


CONFIG = Qwen2Config


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    qkv = Part(f"{llama.LAYER}.self_attn.c_attn", llama.QKV, bias=True)
    return Transformer(
        model_type="qwen2",
        **config.sizes(*config.layers({**llama.LAYER_PARTS, "qkv": qkv})),
        parts=llama.outer_parts(tied=config.tie_word_embeddings),
        mlc_config={
            **config.mlc_config(
                "hidden_act num_key_value_heads rms_norm_eps rope_theta tie_word_embeddings"
            ),
            "dtype": "float32",
        },
    )
