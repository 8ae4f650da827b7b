"""Gemma 4: a Gemma 3 with embeddings for each layer, shared keys, and two sizes of head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, model_validator
from typing_extensions import Self

from modelkiln.errors import InputError
from modelkiln.families import gemma2, llama
from modelkiln.families.config import (
    ActivationName,
    Count,
    HeadWidth,
    Positions,
    RotaryConfig,
    text_config,
)
from modelkiln.families.config_keys import QK_NORM
from modelkiln.families.layer import SPLIT, Attention, Layer, Mlp, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1
_FULL, _SLIDING = "full_attention", "sliding_attention"
_ROPES = {
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    _SLIDING: {"rope_theta": 1e4},
}
_PARTS: dict[Role, Part] = {
    **{r: replace(part, plus_one=False) for r, part in gemma2.LAYER_PARTS.items() if r != "qkv"},
    **{role: Part(name) for role, name in zip(SPLIT, llama.QKV, strict=True)},
    **llama.HEAD_NORMS,
    "layer_scale": Part(f"{llama.LAYER}.layer_scalar", is_tensor=True),
}
_PER_LAYER_PARTS: dict[Role, Part] = {
    "per_layer_gate": Part(f"{llama.LAYER}.per_layer_input_gate"),
    "per_layer_out": Part(f"{llama.LAYER}.per_layer_projection"),
    "per_layer_post_norm": Part(f"{llama.LAYER}.post_per_layer_input_norm"),
}
_PER_LAYER_INPUTS: dict[Role, Part] = {
    "per_layer_embed": Part("model.embed_tokens_per_layer"),
    "per_layer_projection": Part("model.per_layer_model_projection"),
    "per_layer_norm": Part("model.per_layer_projection_norm"),
}
_OF_TOWERS = ("embed_vision", "embed_audio")
_OF_KEYS = ("k_proj", "v_proj", "k_norm")
"""The modules that published checkpoints still have in the layers that share their keys."""


class _Heads(BaseModel):
    """What `per_layer_config` may change in a layer."""

    model_config = ConfigDict(extra="forbid")

    head_dim: HeadWidth | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(RotaryConfig):
    num_key_value_heads: Count = 4
    head_dim: HeadWidth = 256
    global_head_dim: HeadWidth = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, _Heads] | None = None
    max_position_embeddings: Positions = 131072
    hidden_activation: ActivationName = "gelu_tanh"
    tie_word_embeddings: bool = True
    sliding_window: Positions = 512
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    vocab_size_per_layer_input: int = 262144
    hidden_size_per_layer_input: Annotated[int, Field(ge=0, le=4096)] = 256
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False

    ALSO_READ = (*RotaryConfig.ALSO_READ, *QK_NORM, "enable_moe_block")

    @classmethod
    def text_part(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        inner = text_config(raw, tied=True) if raw["model_type"] == "gemma4" else raw
        if inner.get("enable_moe_block"):
            raise InputError(
                "This Gemma 4 has experts (enable_moe_block), which modelkiln does not build. Use "
                "a dense one, such as gemma-4-E4B-it."
            )
        return inner

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is not vocab_size")
        if set(self.kinds[: max(self.first_sharing, 0)]) != set(self.kinds):
            raise ValueError("num_kv_shared_layers leaves some layers no keys of their type")
        return self

    @property
    def kinds(self) -> list[str]:
        """Each layer's type. transformers makes the last one's attention full in any case."""
        usual = [_SLIDING if (n + 1) % 6 else _FULL for n in range(self.num_hidden_layers)]
        return [*(self.layer_types or usual)[:-1], _FULL]

    @property
    def first_sharing(self) -> int:
        """The first layer that has no keys of its own."""
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _heads(self, layer: int) -> _Heads:
        if self.per_layer_config is not None:
            return self.per_layer_config.get(layer, _Heads())
        if self.kinds[layer] == _SLIDING:
            return _Heads()
        count = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _Heads(head_dim=self.global_head_dim, num_key_value_heads=count)

    def _attention(self, layer: int) -> Attention:
        window = self.sliding_window if self.kinds[layer] == _SLIDING else None
        own = self.model_copy(update=self._heads(layer).model_dump(exclude_none=True))
        return own.attention(window=window, scale=1.0, value_norm=True)

    def layer(self, number: int) -> Layer:
        """A layer, from the config that has its type's rope."""
        kind, attention = self.kinds[number], self._attention(number)
        mlp = Mlp(intermediate=self.intermediate_size, activation=self.hidden_activation)
        lacking = ["value"] if self.attention_k_eq_v and kind == _FULL else []
        if number >= self.first_sharing:
            owner = max(n for n in range(self.first_sharing) if self.kinds[n] == kind)
            if attention != self._attention(owner):
                raise InputError(
                    f"config.json has layer {number} share the keys of layer {owner}, which has "
                    "other heads. Check per_layer_config."
                )
            attention, lacking = replace(attention, keys_from=owner), ["key", "value", "key_norm"]
            if self.use_double_wide_mlp:
                mlp = replace(mlp, intermediate=2 * mlp.intermediate)
        parts = _PARTS | (_PER_LAYER_PARTS if self.hidden_size_per_layer_input else {})
        return Layer(attention, mlp, {r: part for r, part in parts.items() if r not in lacking})


CONFIG = Gemma4Config


def describe(raw: Mapping[str, Any]) -> Transformer:
    configs = CONFIG.read_by_layer_type(CONFIG.text_part(raw), _ROPES)
    config = configs[_FULL]
    sharing = range(config.first_sharing, config.num_hidden_layers)
    inputs = _PER_LAYER_INPUTS if config.hidden_size_per_layer_input else {}
    return Transformer(
        model_type=raw["model_type"],
        **config.sizes(*(configs[kind].layer(n) for n, kind in enumerate(config.kinds))),
        embedding_scale=config.hidden_size**0.5,
        per_layer_width=config.hidden_size_per_layer_input,
        logit_cap=config.final_logit_softcapping,
        parts=llama.outer_parts(tied=config.tie_word_embeddings) | inputs,
        mlc_config=config.mlc_config("rms_norm_eps num_key_value_heads tie_word_embeddings"),
        default_chunk=2048,
        only_ours="Gemma 4",
        left_out=("vision_tower", "audio_tower") if raw["model_type"] == "gemma4" else (),
        unused=(*_OF_TOWERS, *(f"layers.{n}.self_attn.{m}" for n in sharing for m in _OF_KEYS)),
    )
