"""Qwen3: a Qwen2 with norms on its queries and keys, in place of their biases."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from modelkiln.families import llama
from modelkiln.families.config import HeadWidth, Positions, RotaryConfig
from modelkiln.families.config_keys import QK_NORM
from modelkiln.families.layer import Part, Role
from modelkiln.families.qwen2 import Qwen2Config
from modelkiln.families.transformer import Transformer

REVISION = 1
DEFAULT_CHUNK = 2048


class Qwen3Config(Qwen2Config):
    head_dim: HeadWidth = 128
    max_position_embeddings: Positions = 32768
    attention_bias: bool = False

    ALSO_READ = (*RotaryConfig.ALSO_READ, *QK_NORM)

    def parts(self) -> dict[Role, Part]:
        return {
            **llama.LAYER_PARTS,
            "qkv": Part(f"{llama.LAYER}.self_attn.c_attn", llama.QKV, bias=self.attention_bias),
            "out": replace(llama.LAYER_PARTS["out"], bias=self.attention_bias),
            **llama.HEAD_NORMS,
        }

    def mlc_config(self, more: str = "") -> dict[str, Any]:
        own = "hidden_act attention_bias num_key_value_heads rms_norm_eps rope_theta"
        fixed = {"dtype": "float32", "weight_block_size": None}
        return super().mlc_config(f"{own} tie_word_embeddings {more}") | fixed


CONFIG = Qwen3Config


def describe(raw: Mapping[str, Any]) -> Transformer:
    config = CONFIG.read(raw)
    return Transformer(
        model_type="qwen3",
        **config.sizes(*config.layers(config.parts())),
        parts=llama.outer_parts(tied=config.tie_word_embeddings),
        mlc_config=config.mlc_config(),
        default_chunk=DEFAULT_CHUNK,
    )
