"""LFM2 and LFM2.5: gated short convolutions, with attention in a few layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, PositiveFloat

from modelkiln.families import llama
from modelkiln.families.config import Count, Positions, RotaryConfig, Taps, Width
from modelkiln.families.config_keys import QK_NORM
from modelkiln.families.layer import Layer, Mlp, Part, Role, ShortConv
from modelkiln.families.transformer import Transformer

REVISION = 1
LAYER = llama.LAYER
_NORM: dict[Role, Part] = {"attention_norm": Part(f"{LAYER}.operator_norm")}
_MLP: dict[Role, Part] = {
    "mlp_norm": Part(f"{LAYER}.ffn_norm"),
    "up": Part(f"{LAYER}.feed_forward.w13", tuple(f"{LAYER}.feed_forward.w{n}" for n in (1, 3))),
    "down": Part(f"{LAYER}.feed_forward.w2"),
}
ATTENTION_PARTS: dict[Role, Part] = {
    **_NORM,
    "qkv": llama.LAYER_PARTS["qkv"],
    "query_norm": Part(f"{LAYER}.self_attn.q_layernorm"),
    "key_norm": Part(f"{LAYER}.self_attn.k_layernorm"),
    "out": Part(f"{LAYER}.self_attn.out_proj"),
    **_MLP,
}
_RESTATED = """
    block_dim block_mlp_init_scale block_norm_eps block_out_init_scale block_use_swiglu
    block_use_xavier_init conv_dim conv_dim_out conv_use_xavier_init num_heads use_pos_enc
"""
"""The keys of Liquid's own trainer, which transformers passes over."""


class LiquidConfig(RotaryConfig):
    """What LFM2 and LFM3 share."""

    max_position_embeddings: Positions = 128000
    rope_theta: PositiveFloat = 1e6
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = Field(1e-5, validation_alias="norm_eps")
    tie_word_embeddings: bool = True
    conv_bias: bool = False
    conv_L_cache: Taps = 3  # noqa: N815

    ALSO_READ = (*RotaryConfig.ALSO_READ, *QK_NORM, "norm_eps", *_RESTATED.split())

    def conv_layer(self, mlp: Mlp) -> Layer:
        names: dict[Role, str] = {"conv_in": "in_proj", "conv": "conv", "out": "out_proj"}
        own = {r: Part(f"{LAYER}.conv.{name}", bias=self.conv_bias) for r, name in names.items()}
        mixer = ShortConv(width=self.hidden_size, taps=self.conv_L_cache)
        return Layer(mixer, mlp, _NORM | own | _MLP)

    def transformer(self, model_type: str, layers: list[Layer]) -> Transformer:
        outer = llama.outer_parts(tied=self.tie_word_embeddings)
        return Transformer(
            model_type=model_type,
            **self.sizes(*layers),
            parts=outer | {"final_norm": Part("model.embedding_norm")},
            mlc_config=self.mlc_config("rms_norm_eps num_key_value_heads tie_word_embeddings"),
            default_chunk=2048,
            only_ours=model_type.upper(),
        )


class Lfm2Config(LiquidConfig):
    intermediate_size: Width = Field(
        12288, validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    num_key_value_heads: Count = 8
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Annotated[float, Field(gt=0, le=16)] | None = 1.0
    block_multiple_of: Width = 256
    full_attn_idxs: list[int] | None = None
    layer_types: list[Literal["full_attention", "conv"]] | None = None  # type: ignore[assignment]

    ALSO_READ = (*LiquidConfig.ALSO_READ, "block_ff_dim", "tie_embedding")

    @property
    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width, step = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(self.block_ffn_dim_multiplier * width) // step) * step

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] != "conv"
        return self.full_attn_idxs is None or layer in self.full_attn_idxs


CONFIG = Lfm2Config


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    mlp = replace(config.mlp(), intermediate=config.mlp_width)
    attention, conv = Layer(config.attention(), mlp, ATTENTION_PARTS), config.conv_layer(mlp)
    layers = [attention if config.attends(n) else conv for n in range(config.num_hidden_layers)]
    return config.transformer("lfm2", layers)
