"""The architectures that our converter and compiler cover, one file each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from modelkiln._util import text
from modelkiln.errors import InputError
from modelkiln.families import (
    bert,
    config_keys,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    granite,
    idefics3,
    lfm2,
    lfm3,
    llama,
    ministral3,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from modelkiln.families.siglip import Tower
from modelkiln.families.transformer import Family, Limits, Param, Transformer
from modelkiln.manifest.names import OWN_QUANTIZATIONS, POOLED
from modelkiln.targets import ModelTask

__all__ = [
    "FAMILIES",
    "Limits",
    "Param",
    "Tower",
    "Transformer",
    "beyond_ours",
    "covers",
    "describe",
    "describe_tower",
    "embedding_rows",
    "require_known",
    "task_of",
    "warning",
]

FAMILIES: dict[str, Family] = {
    "llama": llama,
    "mistral": mistral,
    "ministral3": ministral3,
    "mistral3": ministral3,
    "smollm3": smollm3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma3_text": gemma3,
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "lfm2": lfm2,
    "lfm3": lfm3,
    "phi3": phi3,
    "granite": granite,
    "granitemoehybrid": granite,
    "gpt_neox": gpt_neox,
    "gpt2": gpt2,
    "idefics3": idefics3,
    "smolvlm": idefics3,
    "bert": bert,
    "roberta": bert,
    "xlm-roberta": bert,
}
_TOWERS = {
    "idefics3": idefics3.describe_tower,
    "smolvlm": idefics3.describe_tower,
    "gemma3": gemma3.describe_tower,
}
_TEXT_UNLESS_ASKED = ("gemma3",)
_IN_MLC = """
    baichuan chatglm cohere deepseek deepseek_v2 deepseek_v3 eagle gemma gpt_bigcode gptj internlm
    internlm2 llama4 llava medusa minicpm mixtral nemotron olmo olmo2 orion phi phi3_v qwen
    qwen2_moe rwkv5 rwkv6 stablelm starcoder2
"""
"""The other model types that mlc-llm has, at its commit 79d603f0."""


def covers(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in FAMILIES


def require_known(config: Mapping[str, Any] | None) -> None:
    """Refuse a model_type for which installing mlc-llm would be no help."""
    if config and not covers(config) and config.get("model_type") not in _IN_MLC.split():
        raise InputError(
            f"config.json has the model_type {config.get('model_type')!r}, which neither modelkiln "
            f"nor mlc-llm builds. Use a model of one of these types: {', '.join(FAMILIES)}."
        )


def beyond_ours(config: Mapping[str, Any] | None, quantization: str) -> str:
    """What modelkiln builds by itself, and then the part of this build that is outside it."""
    if config is None or covers(config):
        return f"modelkiln itself builds {', '.join(OWN_QUANTIZATIONS)}. The format {quantization}"
    ours = f"modelkiln itself builds {', '.join(FAMILIES)}"
    return f"{ours}. The model_type {config.get('model_type')!r}"


def describe(config: Mapping[str, Any]) -> Transformer:
    require_known(config)
    if not covers(config):
        raise InputError(
            f"config.json has the model_type {config.get('model_type')!r}, and modelkiln's own "
            f"converter and compiler cover {', '.join(FAMILIES)}. For others, set KILN_MLC_PYTHON "
            "and use the mlc compiler."
        )
    described = FAMILIES[config["model_type"]].describe(config)
    return _as_embedder(described) if config.get(POOLED) and described.task == "chat" else described


def _as_embedder(decoder: Transformer) -> Transformer:
    """A decoder whose last states are pooled, so that it needs no output layer."""
    if decoder.recurrents or decoder.per_layer_width:
        raise InputError(
            f"modules.json makes this {decoder.model_type} an embedder, and modelkiln builds that "
            "family only to chat. Use an embedder of another family."
        )
    parts = dict(decoder.parts)
    parts.pop("head", None)
    return replace(decoder, task="embedding", parts=parts, left_out=(*decoder.left_out, "lm_head"))


def task_of(config: Mapping[str, Any]) -> ModelTask:
    """What a model gives. One that only mlc-llm knows is taken to chat."""
    return describe(config).task if covers(config) else "chat"


def describe_tower(config: Mapping[str, Any], vision: bool | None) -> Tower | None:
    """The image tower that a task with this `vision` gets, if it gets one."""
    model_type = str(config.get("model_type"))
    has_tower = model_type in _TOWERS and not config.get(POOLED)
    if vision and not has_tower:
        raise InputError(
            f'"vision" is for chat models of the types {", ".join(_TOWERS)}, and this is a '
            f"{model_type}. Remove it."
        )
    wanted = model_type not in _TEXT_UNLESS_ASKED if vision is None else vision
    return _TOWERS[model_type](config) if has_tower and wanted else None


def warning(config: Mapping[str, Any]) -> str | None:
    """A warning of the keys in config.json that only the model's own code could read."""
    if not covers(config):
        return None
    reader = FAMILIES[config["model_type"]].CONFIG
    if not (unknown := config_keys.unknown(reader.text_part(config), reader.known_keys())):
        return None
    return (
        f"config.json has keys that mean nothing to {config['model_type']} here: "
        f"{text.some(unknown)}. If the model's own code reads them, this build is another model."
    )


def embedding_rows(config: Mapping[str, Any]) -> int:
    if covers(config):
        return describe(config).vocab_size
    inner = config.get("text_config") or {}
    return int(config.get("vocab_size") or inner.get("vocab_size") or 2**31)
