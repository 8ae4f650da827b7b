"""Checkpoints that are quantized already, dequantized a few rows at a time as they are read."""

from collections.abc import Mapping
from typing import Any, Protocol

from modelkiln._util.tensors import FileTensor, Tensor
from modelkiln.source.packed import awq, compressed_tensors, fp8, gptq


class Format(Protocol):
    """A module that reads one format."""

    def read_settings(self, config: Mapping[str, Any]) -> object:
        """Refuse, from config.json alone, a kind of the format that cannot be read."""

    def unpacked(
        self, stored: Mapping[str, FileTensor], config: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        """The tensors, with each quantized layer's parts replaced by its `weight` in floats."""


FORMATS: dict[str | None, Format] = {
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gptq": gptq,
}
"""The formats, by their `quant_method`."""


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


def has_quantized_weights(config: Mapping[str, Any]) -> bool:
    """Whether weights are quantized, and not only activations or the KV cache."""
    if method(config) == "compressed-tensors":
        return bool(compressed_tensors.read_settings(config).groups)
    return method(config) is not None


def unpacked(stored: Mapping[str, FileTensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """A checkpoint's tensors, with any quantized layers seen as matrices of floats."""
    form = FORMATS.get(method(config))
    return form.unpacked(stored, config) if form else dict(stored)
