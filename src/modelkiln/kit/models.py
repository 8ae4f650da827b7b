"""Small models. Between them they have every family, every format, and sizes that fill no tile."""

import zlib
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from modelkiln import families
from modelkiln._util import text
from modelkiln._util.tensors import Array, numpy_dtype
from modelkiln.families import Transformer
from modelkiln.families.siglip import CHANNELS
from modelkiln.kit.checks import ACTIVE
from modelkiln.manifest.names import MIX, POOLED
from modelkiln.runtime.engine.lora import LowRank, save_adapter
from modelkiln.runtime.pooling.settings import Pooling
from modelkiln.targets import adapter_weights_file
from modelkiln.weights.design import Design, own_design
from modelkiln.weights.lora import lora_modules

LIMITS = {"context_window_size": 256, "prefill_chunk_size": 128}
"""Past 128 tokens, Phi-3 takes its long factors."""
WINDOW = 50


def _config(model_type: str, **own: object) -> dict[str, Any]:
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return {"model_type": model_type, "vocab_size": 512, **ids, **own}


def _sized(
    model_type: str, hidden: int, inner: int, heads: int, layers: int, **own: object
) -> dict[str, Any]:
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 1,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-6,
    }
    return _config(model_type, **sizes, **own)


_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0] * 48,
    "long_factor": [1 + pair / 8 for pair in range(48)],
}
_QWEN = {"vocab_size": 2509, "rope_scaling": _YARN, "tie_word_embeddings": True}
_GEMMA = {
    "head_dim": 256,
    "query_pre_attn_scalar": 96,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 30.0,
    "sliding_window": WINDOW,
}
_GEMMA3 = {
    "head_dim": 64,
    "query_pre_attn_scalar": 24,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_MOE = {
    "moe_intermediate_size": 72,
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
}
_GRANITE = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 104,
    "position_embedding_type": "rope",
    "tie_word_embeddings": True,
    "embedding_multiplier": 3,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.263,
    "logits_scaling": 4,
}
_MINISTRAL = {
    "head_dim": 64,
    "rope_parameters": _YARN
    | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5},
}
_LFM2 = {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 24, "norm_eps": 1e-6}
_LFM3 = {
    "layer_types": ["sliding_attention", "conv", "full_attention"],
    "sliding_window": WINDOW,
    "head_dim": 32,
    "norm_eps": 1e-6,
}
_QWEN3_5 = {
    "head_dim": 64,
    "full_attention_interval": 3,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
}
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 32,
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 512,
    "final_logit_softcapping": 30.0,
}
_TIED = {"tie_word_embeddings": True}
_MIXED = {"embed": 6, "0.qkv": 8, "0.out": 4, "0.up": 3, "0.down": 5}
_GPT2 = {"n_embd": 128, "n_inner": 200, "n_head": 2, "n_layer": 2, "n_positions": 512}
_PHI = {"rope_scaling": _LONGROPE, "original_max_position_embeddings": 128}

_SCORER = {"architectures": ["XLMRobertaForSequenceClassification"], "id2label": {"0": "score"}}
_SMALL_GEMMA = _GEMMA | {"head_dim": 64, POOLED: True}


def _siglip(hidden: int, heads: int, tile: int, patch: int) -> dict[str, int]:
    sizes = {"hidden_size": hidden, "intermediate_size": 200, "num_attention_heads": heads}
    return sizes | {"num_hidden_layers": 2, "image_size": tile, "patch_size": patch}


def _encoder(model_type: str, hidden: int, inner: int, heads: int, **own: object) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}
    return _config(model_type, **sizes, num_hidden_layers=2, **own)


_SMOLVLM = {
    "model_type": "idefics3",
    "text_config": _sized("llama", 64, 72, heads=1, layers=1),
    "vision_config": _siglip(72, 1, tile=60, patch=14),
    "image_token_id": 3,
}
_GEMMA3_VISION = {
    "model_type": "gemma3",
    "text_config": _sized("gemma3_text", 64, 72, heads=2, layers=2, **_GEMMA3),
    "vision_config": _siglip(32, 2, tile=64, patch=4) | {"vision_use_head": False},
    "mm_tokens_per_image": 64,
    "image_token_index": 3,
}
MODELS = {
    f"{config['model_type']}-{quantization}": (config, quantization)
    for quantization, config in (
        ("q4f16_ft", _sized("qwen2", 128, 256, heads=2, layers=1, **_QWEN)),
        ("q4f16_1", _sized("llama", 128, 256, 4, 1, head_dim=128, rope_scaling=_LLAMA3)),
        ("q4f16_0", _sized("gemma2", 128, 72, heads=2, layers=2, **_GEMMA)),
        ("q3f16_1", _config("gpt2", **_GPT2, scale_attn_by_inverse_layer_idx=True)),
        ("q4f32_1", _sized("gpt_neox", 64, 200, 1, 2, vocab_size=509, rotary_pct=0.25)),
        ("q0f16", _sized("phi3", 96, 72, heads=1, layers=2, **_PHI)),
        ("q0f32", _sized("llama", 64, 72, heads=1, layers=1)),
        ("q0f16", _sized("mistral", 64, 72, heads=2, layers=1, head_dim=40, sliding_window=WINDOW)),
        ("q0f16", _sized("smollm3", 64, 72, heads=1, layers=2, no_rope_layer_interval=2)),
        ("q0f16", _sized("qwen3", 64, 72, heads=2, layers=1, head_dim=64, rope_scaling=_YARN)),
        ("q0f16", _sized("gemma3_text", 64, 72, heads=2, layers=2, **_GEMMA3)),
        ("q4f16_1", _sized("qwen3_moe", 64, 72, heads=1, layers=1, **_MOE)),
        ("q0f16", _sized("granitemoehybrid", 64, 72, heads=1, layers=2, **_GRANITE)),
        ("q0f16", _sized("ministral3", 64, 72, heads=2, layers=1, **_MINISTRAL)),
        ("q0f16", _sized("lfm2", 72, 100, heads=3, layers=3, **_LFM2)),
        ("q0f16", _sized("lfm3", 64, 72, heads=2, layers=3, **_LFM3)),
        ("q0f16", _sized("qwen3_5_text", 64, 72, heads=2, layers=3, **_QWEN3_5)),
        ("q0f16", _sized("gemma4_text", 64, 72, heads=2, layers=4, **_GEMMA4)),
        (MIX, _sized("llama", 192, 128, heads=3, layers=1, vocab_size=509, **_TIED)),
        ("q4f16_1", _encoder("bert", 64, 128, heads=2)),
        ("q0f16", _encoder("xlm-roberta", 72, 200, heads=3, type_vocab_size=1, **_SCORER)),
        ("q0f16", _sized("gemma2", 64, 72, heads=2, layers=2, **_SMALL_GEMMA)),
        ("q0f32", _sized("qwen3", 64, 72, heads=2, layers=1, head_dim=40, **{POOLED: True})),
        ("q0f16", _SMOLVLM),
        ("q0f16", _GEMMA3_VISION),
    )
}
"""Each small model's config.json and quantization, by name."""
WITH_ADAPTERS = ("qwen2-q4f16_ft", "gpt_neox-q4f32_1")
_RANKS = {"narrow": (4, 0, 16), "wide": (72, 24)}
"""Each adapter's ranks, which the modules take in turn."""


_MEANS = {"decay_rate": -3.0, "conv": 0.4}
"""Those of the random weights with which a state lasts for some tens of tokens, and counts."""


def design_of(name: str) -> Design:
    config, design = MODELS[name][0], own_design(*MODELS[name], LIMITS, ACTIVE)
    if (task := design.transformer.task) != "chat":
        return replace(design, pooling=Pooling(modes=["cls" if task == "rerank" else "mean"]))
    tower = families.describe_tower(config, "vision_config" in config)
    bits = _MIXED if design.quantization == MIX else None
    return replace(design, lora=name in WITH_ADAPTERS, tower=tower, bits=bits)


def write_adapters(folder: Path, transformer: Transformer) -> None:
    """Random adapters, as a version stores them."""
    for name, ranks in _RANKS.items():
        terms: list[LowRank | None] = []
        for module, rank in zip(lora_modules(transformer), cycle(ranks)):
            shapes = (rank, module.shape[1]), (module.rows, rank), (rank,)
            parts = (noise(f"{name} {module.name} {s}", s).astype(np.float32) for s in shapes)
            terms.append(LowRank(*parts) if rank else None)
        save_adapter(folder / adapter_weights_file(name), terms)


def noise(name: str, shape: tuple[int, ...], mean: float = 0.0) -> Array:
    """Random weights, seeded by their name."""
    draws = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return (draws * 0.08 + mean).astype("float32").astype(numpy_dtype("bfloat16"))


def tensors_for(config: dict[str, Any]) -> dict[str, Array]:
    """Weights for any config, under the names that our description of its family gives."""
    transformer = families.describe(config)
    tensors, params = {}, transformer.params()
    if tower := families.describe_tower(config, bool(config.get("vision_config"))):
        params += tower.params()
    for param in params:
        is_gain = param.kind == "weight" and param.role.endswith(("norm", "scale"))
        mean = _MEANS.get(param.role, is_gain and not param.part.plus_one)
        if (
            param.role == "key_norm"
            and (layer := transformer.attentions[param.layer or 0]).scale == 1
        ):
            mean = layer.head_dim**-0.5  # Gemma 4 has the scores' scale in these gains
        for name, rows in param.sources.items():
            shape = (rows, *param.shape[1:])
            if tower and (param.role, param.kind) == ("patches", "weight"):
                shape = (rows, CHANNELS, tower.patch, tower.patch)
            tensors[name] = noise(name, shape[::-1] if param.part.transposed else shape, mean)
    return tensors


def write_source(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    text.write_json(folder / "config.json", config)
    save_file(tensors_for(config), folder / "model.safetensors", {"format": "pt"})
    return folder
