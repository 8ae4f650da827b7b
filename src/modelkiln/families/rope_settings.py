"""Gathers the rotary settings of config.json, which has had several spellings, into one."""

import math
from collections.abc import Mapping
from typing import Any

from modelkiln.errors import InputError

OLD_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_TRAINED = "original_max_position_embeddings"
_ANY_KIND = {"rope_type", "type", "finetuned", "max_position_embeddings", _TRAINED}
_APPLIED = {
    "default": "",
    "dynamic": "factor",
    "linear": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    "longrope": "factor attention_factor short_factor long_factor",
    "proportional": "factor",
    "yarn": "factor attention_factor beta_fast beta_slow truncate",
}
_WITHOUT_EFFECT = {
    "factor": 1,
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "mscale": 1,
    "mscale_all_dim": 0,
}
_DEFAULT_THETA = 10000.0


def _kind(settings: Mapping[str, Any]) -> str:
    return str(settings.get("rope_type") or settings.get("type") or "default")


def _section(raw: Mapping[str, Any], key: str) -> dict[str, Any]:
    settings = raw.get(key) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{key} in config.json is not an object. Check it.")
    if nested := [name for name, value in settings.items() if isinstance(value, dict)]:
        raise InputError(
            f"{key} in config.json has settings for each layer type ({', '.join(nested)}), and "
            f"this family has one rope for all its layers. Put that one directly under {key}."
        )
    return settings


def _merged(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The rope settings: `rope_scaling` if given, to which `rope_parameters` must add nothing."""
    new, old = _section(raw, "rope_parameters"), _section(raw, "rope_scaling")
    if not old:
        return dict(new)
    outside = {key: raw.get(key) or raw.get(name) for key, name in OLD_NAMES.items()}
    outside["rope_theta"] = outside["rope_theta"] or _DEFAULT_THETA
    read = outside | old | dict.fromkeys(("type", "rope_type"), _kind(old))
    if lost := [key for key, value in new.items() if value not in (read.get(key), "default")]:
        raise InputError(
            f"config.json has rope_scaling beside rope_parameters, and they disagree on "
            f"{', '.join(lost)}. Put all the settings under rope_parameters."
        )
    return dict(old)


def _yarn_gain(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _fold_yarn_gains(scaling: dict[str, Any]) -> None:
    """Put `attention_factor` in place of the other settings that scale YaRN's cosine and sine.

    vLLM and SGLang multiply the usual gain by `attn_factor`, and transformers passes over it. The
    makers mean it: that of DeepSeek-R1-0528-Qwen3-8B brings the gain to exactly 1.
    """
    factor, given = scaling.get("factor", 1), scaling.get("attention_factor")
    gain = None
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        over, under = (_yarn_gain(factor, scaling.pop(k)) for k in ("mscale", "mscale_all_dim"))
        gain = over / under
    if scaling.get("attn_factor") not in (None, 1):
        gain = (gain or _yarn_gain(factor, 1)) * scaling.pop("attn_factor")
        if not gain > 0:
            raise InputError("config.json gives yarn rope an attn_factor of 0 or less. Check it.")
        if given and not math.isclose(given, gain, rel_tol=1e-4):
            raise InputError(
                f"config.json gives yarn rope an attention_factor of {given:g}, and an attn_factor "
                f"that makes it {gain:g}. Keep the one with which the model was trained."
            )
    if gain is not None:
        scaling["attention_factor"] = given or gain


def one_spelling(raw: Mapping[str, Any]) -> dict[str, Any]:
    """`rope_theta` and `partial_rotary_factor` if they are given, and `rope_scaling`."""
    scaling, found = _merged(raw), {}
    for key, old in OLD_NAMES.items():
        if value := scaling.pop(key, None) or raw.get(key) or raw.get(old):
            found[key] = value
    kind = _kind(scaling)
    if kind == "su" or (kind == "yarn" and "long_factor" in scaling):  # Phi-3's earlier names
        kind = scaling["type"] = "longrope"
    if kind == "longrope":
        scaling["max_position_embeddings"] = raw.get(
            "max_position_embeddings", scaling.get("max_position_embeddings")
        )
    if kind in ("llama3", "longrope", "yarn"):
        trained = raw.get(_TRAINED) or scaling.get(_TRAINED) or raw.get("max_position_embeddings")
        scaling[_TRAINED] = trained
    if kind == "yarn":
        _fold_yarn_gains(scaling)
    _refuse_others(kind, scaling)
    return found | {"rope_scaling": {} if kind == "default" else {**scaling, "rope_type": kind}}


def _refuse_others(kind: str, scaling: Mapping[str, Any]) -> None:
    if kind not in _APPLIED:
        raise InputError(
            f"config.json asks for the rope type {kind!r}, and modelkiln knows "
            f"{', '.join(_APPLIED)}. Use a model with one of those."
        )
    others = scaling.keys() - _ANY_KIND - set(_APPLIED[kind].split())
    if unapplied := [k for k in sorted(others) if scaling[k] not in (None, _WITHOUT_EFFECT.get(k))]:
        raise InputError(
            f"config.json gives {kind} rope the setting {', '.join(unapplied)}, which modelkiln "
            "does not apply. If the model was trained without it, remove it."
        )
