"""GPTQ checkpoints, dequantized as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelkiln._util.tensors import Array, FileTensor, Tensor
from modelkiln.errors import InputError


def read_settings(config: Mapping[str, Any]) -> tuple[int, int, int]:
    """The bits, the group size, and what to add to a stored zero point."""
    settings = config["quantization_config"]
    bits = settings.get("bits")
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise InputError(
            f"This GPTQ checkpoint has {bits} bits in the {layout} format, and only 4 and 8 bits "
            "in gptq or gptq_v2 can be read. Use the base model."
        )
    return bits, settings.get("group_size") or -1, 1 if layout == "gptq" else 0


@dataclass(frozen=True)
class GptqTensor:
    """A GPTQ layer, seen as its (outputs, inputs) matrix of floats."""

    name: str
    codes: FileTensor
    zeros: FileTensor
    scales: FileTensor
    groups: FileTensor | None
    bits: int
    group_size: int
    zero_offset: int
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[1], self.codes.shape[0] * 32 // self.bits

    def transposed(self) -> "GptqTensor":
        """The same tensor, since GPTQ packs a Conv1D as it does a Linear."""
        return self

    def _unpack(self, words: Array, offset: int = 0) -> Array:
        """The codes in each row of words, plus `offset`, which wraps around."""
        shifts = np.arange(0, 32, self.bits, dtype=np.uint32)
        codes = (words.view(np.uint32)[..., None] >> shifts).astype(np.uint8)
        if offset:
            codes += np.uint8(offset)
        return np.reshape(codes & np.uint8(2**self.bits - 1), (len(words), -1))

    def rows(self, start: int, stop: int) -> Array:
        groups = self.groups.whole() if self.groups else np.arange(self.shape[1]) // self.group_size
        if groups.min() < 0 or groups.max() >= self.scales.shape[0]:
            raise InputError(
                f"{self.name}.g_idx names a group that has no scale. Use the base model."
            )
        zeros = self._unpack(self.zeros.whole(), self.zero_offset)[:, start:stop].T
        scales = self.scales.transposed().rows(start, stop).astype(np.float32)
        values = self._unpack(self.codes.transposed().rows(start, stop)).astype(np.float32)
        values -= np.take(zeros, groups, axis=1)
        values *= np.take(scales, groups, axis=1)
        return values

    bits_of_rows = rows


def unpacked(stored: Mapping[str, FileTensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    bits, group_size, zero_offset = read_settings(config)
    tensors: dict[str, Tensor] = dict(stored)
    for name in [key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")]:
        codes = stored[f"{name}.qweight"]
        if len(codes.shape) != 2 or codes.dtype != "int32":
            raise InputError(f"{name}.qweight is not a matrix of int32. Use the base model.")
        inputs, outputs = codes.shape[0] * 32 // bits, codes.shape[1]
        size = group_size if group_size > 0 else inputs
        count = -(-inputs // size)
        shapes: dict[str, tuple[int, ...]] = {
            "scales": (count, outputs),
            "qzeros": (count, outputs * bits // 32),
        }
        if f"{name}.g_idx" in stored or config["quantization_config"].get("desc_act"):
            shapes["g_idx"] = (inputs,)
        for suffix, shape in shapes.items():
            found = stored.get(f"{name}.{suffix}")
            if found is None or found.shape != shape:
                raise InputError(
                    f"{name}.{suffix} is {found.shape if found else 'missing'}, and the GPTQ "
                    f"settings call for {shape}. Check quantization_config, or use the base model."
                )
        zeros, scales = stored[f"{name}.qzeros"], stored[f"{name}.scales"]
        groups = stored.get(f"{name}.g_idx")
        for suffix in ("qweight", "qzeros", "scales", "g_idx"):
            tensors.pop(f"{name}.{suffix}", None)
        if f"{name}.weight" in stored:
            raise InputError(
                f"The checkpoint has {name} both packed by GPTQ and in floats. Save it with one."
            )
        tensors[f"{name}.weight"] = GptqTensor(
            name, codes, zeros, scales, groups, bits, size, zero_offset
        )
    return tensors
