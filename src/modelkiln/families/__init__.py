"""The architectures that our converter and compiler cover, one file each."""

from collections.abc import Mapping
from typing import Any

from modelkiln._util import text
from modelkiln.errors import InputError
from modelkiln.families import (
    config_keys,
    gemma2,
    gemma3,
    gpt2,
    gpt_neox,
    granite,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
from modelkiln.families.transformer import Family, Limits, Param, Transformer
from modelkiln.manifest.names import OWN_QUANTIZATIONS

__all__ = [
    "FAMILIES",
    "Limits",
    "Param",
    "Transformer",
    "beyond_ours",
    "covers",
    "describe",
    "embedding_rows",
    "warning",
]

FAMILIES: dict[str, Family] = {
    "llama": llama,
    "mistral": mistral,
    "smollm3": smollm3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma3_text": gemma3,
    "phi3": phi3,
    "granite": granite,
    "granitemoehybrid": granite,
    "gpt_neox": gpt_neox,
    "gpt2": gpt2,
}


def covers(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in FAMILIES


def beyond_ours(config: Mapping[str, Any] | None, quantization: str) -> str:
    """What modelkiln builds by itself, and then the part of this build that is outside it."""
    if config is None or covers(config):
        return f"modelkiln itself builds {', '.join(OWN_QUANTIZATIONS)}. The format {quantization}"
    ours = f"modelkiln itself builds {', '.join(FAMILIES)}"
    return f"{ours}. The model_type {config.get('model_type')!r}"


def describe(config: Mapping[str, Any]) -> Transformer:
    if not covers(config):
        raise InputError(
            f"config.json has the model_type {config.get('model_type')!r}, and modelkiln's own "
            f"converter and compiler cover {', '.join(FAMILIES)}. For others, set KILN_MLC_PYTHON "
            "and use the mlc compiler."
        )
    return FAMILIES[config["model_type"]].describe(config)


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
