"""Gemma 3: a Gemma 2 with norms on queries and keys, a rope for each window, and a SigLIP tower."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat

from modelkiln.errors import InputError
from modelkiln.families import gemma2, llama, siglip
from modelkiln.families.config import Count, Positions, text_config
from modelkiln.families.config_keys import QK_NORM
from modelkiln.families.layer import SPLIT, Layer, Mlp, Part, Role
from modelkiln.families.transformer import Transformer

REVISION = 1
_DEFAULTS = {"vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
"""Defaults for the checkpoints with a vision tower, whose configs leave out most keys."""


class Gemma3Config(gemma2.Gemma2Config):
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    max_position_embeddings: Positions = 131072
    rope_local_base_freq: PositiveFloat
    sliding_window_pattern: Count = 6
    final_logit_softcapping: PositiveFloat | None = None
    attn_logit_softcapping: None = None
    """A cap on attention's scores is refused, since transformers does not apply it here."""

    ALSO_READ = (*gemma2.Gemma2Config.ALSO_READ, *QK_NORM)

    @classmethod
    def text_part(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        if raw["model_type"] == "gemma3_text":
            return raw
        return text_config(raw, tied=True) | {"model_type": "gemma3_text"}


CONFIG = Gemma3Config


def _in_mlc(parts: Mapping[Role, Part]) -> dict[Role, Part]:
    return {
        role: replace(
            part, name=f"language_model.{part.name}", sources=part.sources or (part.name,)
        )
        for role, part in gemma2.plus_one(dict(parts)).items()
    }


LAYER_PARTS = _in_mlc(
    {role: part for role, part in gemma2.LAYER_PARTS.items() if role != "qkv"}
    | {role: Part(name) for role, name in zip(SPLIT, llama.QKV, strict=True)}
    | llama.HEAD_NORMS
)


def _configs(raw: Mapping[str, Any]) -> tuple[Gemma3Config, Gemma3Config]:
    """The config of the layers with full attention, and that of those with a sliding window."""
    given = _DEFAULTS | dict(CONFIG.text_part(raw))
    ropes = given.get("rope_parameters") or {}
    if not isinstance(ropes, dict) or ropes.keys() - {"full_attention", "sliding_attention"}:
        raise InputError(
            "Gemma 3's rope_parameters must be under full_attention and sliding_attention. Check "
            "config.json."
        )
    local = {"rope_theta": given["rope_local_base_freq"], "rope_scaling": None}
    return (
        CONFIG.read(given | {"rope_parameters": ropes.get("full_attention")}),
        CONFIG.read(given | local | {"rope_parameters": ropes.get("sliding_attention")}),
    )


def describe(raw: Mapping[str, Any]) -> Transformer:
    config, local = _configs(raw)
    if config.attention_bias:
        raise InputError("MLC's Gemma 3 has no attention_bias. Use a model without.")
    mlp = Mlp(intermediate=config.intermediate_size, activation=config.hidden_activation)
    scale, period = config.query_pre_attn_scalar**-0.5, config.sliding_window_pattern
    layers = (
        Layer((local if window else config).attention(window=window, scale=scale), mlp, LAYER_PARTS)
        for window in config.windows(config.sliding_window, lambda number: (number + 1) % period)
    )
    is_text = raw["model_type"] == "gemma3_text"
    text = config.mlc_config(
        "attention_bias num_key_value_heads rms_norm_eps query_pre_attn_scalar"
    )
    return Transformer(
        model_type=raw["model_type"],
        **config.sizes(*layers),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        parts=_in_mlc(llama.outer_parts(tied=config.tie_word_embeddings)),
        mlc_config={
            "vocab_size": text.pop("vocab_size"),
            "is_text_model": is_text,
            "text_config": text
            | {
                "hidden_activation": "gelu_pytorch_tanh",
                "position_embedding_base": config.rope_theta,
                "sliding_window_size": config.sliding_window,
            },
        },
        default_chunk=2048,
        only_ours=None if config.tie_word_embeddings else "Gemma 3 with an output layer of its own",
        left_out=() if is_text else ("vision_tower", "multi_modal_projector"),
    )


def describe_tower(raw: Mapping[str, Any]) -> siglip.Tower:
    config, tokens = siglip.read(raw), raw.get("mm_tokens_per_image", 256)
    side = math.isqrt(tokens) if type(tokens) is int and tokens > 0 else 0
    projector: dict[Role, Part] = {
        "projector_norm": Part("multi_modal_projector.mm_soft_emb_norm", plus_one=True),
        "projector": Part("multi_modal_projector.mm_input_projection", transposed=True),
    }
    return config.tower(
        "vision_tower",
        projector,
        config.side // side if side else 0,
        merging="average",
        width=describe(raw).hidden,
        bidirectional=True,
    )
