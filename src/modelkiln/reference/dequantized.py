"""A copy of a packed checkpoint in floats, made by the compressed-tensors library.

transformers would dequantize a whole model into memory, and reads neither AWQ nor blocks that are
cut short. It maps this copy as it does any checkpoint. The converter's reading has no part in it.
"""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.utils import match_targets
from safetensors import safe_open
from safetensors.torch import save_file

from modelkiln.source.packed.compressed_tensors import module_class, module_names

Parts = dict[str, torch.Tensor]
"""One module's tensors, by their names within it."""
_SHARD_BYTES = 2**26
_LAYOUT = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure")


def _decompressed(parts: Parts, form: str, **layout: Any) -> torch.Tensor:
    """A module's weight in float32."""
    scheme = QuantizationScheme(targets=[], weights=QuantizationArgs(**layout))
    wide = parts | {"weight_scale": parts["weight_scale"].float()}
    whole: Parts = BaseCompressor.get_value_from_registry(form).decompress(wide, scheme)
    return whole["weight"]


def _fp8(parts: Parts, settings: Mapping[str, Any]) -> torch.Tensor:
    weight, scale = parts["weight"], parts.get("weight_scale_inv", parts.get("weight_scale"))
    assert scale is not None
    layout: dict[str, Any]
    if scale.numel() == 1 or len(scale) == scale.numel() == len(weight):
        layout, scale = {"strategy": "channel"}, scale.reshape(-1, 1)
    else:
        size = settings.get("weight_block_size", (128, 128))
        layout = {"strategy": "block", "block_structure": list(size)}
    parts = {"weight": weight, "weight_scale": scale}
    return _decompressed(parts, "float-quantized", type="float", **layout)


def _awq(parts: Parts) -> torch.Tensor:
    converted = AutoAWQConverter().process({f"layer.{key}": part for key, part in parts.items()})
    own = {key.removeprefix("layer."): part for key, part in converted.items()}
    size = len(parts["qweight"]) // len(parts["scales"])
    return _decompressed(own, "pack-quantized", num_bits=4, symmetric=False, group_size=size)


def _compressed(name: str, parts: Parts, settings: Mapping[str, Any]) -> torch.Tensor:
    groups = settings["config_groups"].values()
    by_target = {t: group for group in groups if group.get("weights") for t in group["targets"]}
    by_name = (t for n in module_names(name) for t in match_targets(n, None, by_target))
    group = by_target[next(by_name, module_class(name))]
    layout = {key: value for key, value in group["weights"].items() if key in _LAYOUT}
    # The library no longer reads zero points that are not packed, nor activation order.
    points, order = parts.get("weight_zero_point"), parts.get("weight_g_idx")
    layout["symmetric"] = points is None or points.dtype != torch.int32
    if order is not None and order.max() >= 0:
        by_input = ("weight_scale", "weight_zero_point")
        parts = parts | {key: parts[key][:, order.long()] for key in by_input if key in parts}
        layout["group_size"] = 1
    return _decompressed(parts, group.get("format") or settings["format"], **layout)


def _floats(module: str, parts: Parts, settings: Mapping[str, Any], dtype: torch.dtype) -> Parts:
    """A module's tensors, as they would be had it never been packed."""
    if parts.keys().isdisjoint({"qweight", "weight_scale", "weight_scale_inv"}):
        return parts
    if "qweight" in parts:
        weight = _awq(parts)
    elif settings["quant_method"].lower() == "compressed-tensors":
        weight = _compressed(module, parts, settings)
    else:
        weight = _fp8(parts, settings)
    bias = {"bias": parts["bias"]} if "bias" in parts else {}
    return {"weight": weight.to(dtype).contiguous(), **bias}


def _open(path: Path) -> Callable[[str], torch.Tensor]:
    """What gives a file's tensors by name, mapped from it."""
    if path.suffix == ".safetensors":
        return safe_open(path, "pt").get_tensor
    tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
    # safetensors refuses tensors that share memory, as tied ones do.
    return lambda name: tensors[name].clone(memory_format=torch.contiguous_format)


def write(
    places: Mapping[str, Path], settings: Mapping[str, Any], dtype: str, folder: Path
) -> None:
    """Write a checkpoint in small shards. `places` has each tensor's file."""
    modules: dict[str, dict[str, Path]] = {}
    for name, path in places.items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = path
    opened, shard = cache(_open), {}
    for number, (module, paths) in enumerate(modules.items(), 1):
        prefix = f"{module}." if module else ""
        parts = {part: opened(path)(prefix + part) for part, path in paths.items()}
        for part, tensor in _floats(module, parts, settings, getattr(torch, dtype)).items():
            shard[prefix + part] = tensor
        if number == len(modules) or sum(t.nbytes for t in shard.values()) >= _SHARD_BYTES:
            save_file(shard, folder / f"model-{number:06}.safetensors", {"format": "pt"})
            shard.clear()
            opened.cache_clear()  # which frees the pages that were read
