"""The keys of config.json that a family does not read: harmless, arithmetic, or unknown."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from modelkiln._util import text
from modelkiln.errors import InputError

QK_NORM = ("use_qk_norm", "qk_norm", "qk_layernorm")
"""Switches for the norms on queries and keys. In a family that always has them, they say so."""
_ARITHMETIC: dict[str, object] = {
    **dict.fromkeys(
        """
        add_cross_attention alibi attention_bias attention_chunk_size attention_multiplier
        attn_logit_softcapping bias clip_qkv dim_model_base dual_chunk_attention_config
        final_logit_softcapping lm_head_bias mlp_bias n_routed_experts no_rope_layers num_experts
        num_local_experts parallel_attn per_layer_config position_embedding_type pruned_heads
        qk_layernorm qk_norm qkv_bias query_pre_attn_scalar rope_interleaved rope_local_base_freq
        rope_parameters rope_scaling rope_traditional scale_depth use_bidirectional_attention
        use_mrope use_qk_norm
        """.split(),
        False,
    ),
    **dict.fromkeys(
        """
        embedding_multiplier is_causal logit_scale logits_scaling residual_multiplier rope_ratio
        scale_emb
        """.split(),
        1,
    ),
}
"""The keys that change other architectures' arithmetic, each with its neutral value."""
_HARMLESS = re.compile(
    r"""_.*|.*_token_id|.*(dropout|pdrop)(_prob)?|.*_version|summary_.*|unsloth_.*|output_.*
    |architectures|auto_map|model_type|(torch_)?dtype|use_cache|cache_implementation
    |initializer_range|pretraining_tp|is_llama_config|is_decoder|transformers\.js_config
    |quantization_config|task_specific_params|id2label|label2id|num_labels|problem_type
    |gradient_checkpointing|return_dict|tokenizer_class|attn_implementation|max_sequence_length
    |do_sample|temperature|top_[kp]|(max|min)_length|max_new_tokens|num_beams|repetition_penalty
    """,
    re.VERBOSE,
)


def refuse_unapplied(raw: Mapping[str, Any], read: Collection[str]) -> None:
    unapplied = [
        f"{key} {str(value)[:40]}"
        for key, value in raw.items()
        if key in _ARITHMETIC and key not in read and value not in (None, {}, _ARITHMETIC[key])
    ]
    if unapplied:
        raise InputError(
            f"config.json has {text.some(unapplied)}, which changes the arithmetic, and which "
            f"modelkiln does not apply to {raw.get('model_type')}. Check model_type. If the model "
            "was trained without it, remove it."
        )


def unknown(raw: Mapping[str, Any], read: Collection[str]) -> list[str]:
    """The keys that are switched on, and that neither modelkiln nor transformers reads."""
    return [
        key
        for key, value in raw.items()
        if value and key not in read and key not in _ARITHMETIC and not _HARMLESS.fullmatch(key)
    ]
