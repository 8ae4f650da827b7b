"""Checkpoints that are quantized already."""

from collections.abc import Mapping
from typing import Any


def method(config: Mapping[str, Any]) -> str | None:
    """The method by which a checkpoint is already quantized, if it is."""
    if isinstance(config.get("quantization"), dict):
        return "MLX"
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method", "gptq")).lower()
