"""FP8 checkpoints of transformers, AutoFP8 and FBGEMM, scaled by block, channel or tensor."""

from collections.abc import Mapping
from math import prod
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from modelkiln._util.tensors import FLOATS, FileTensor, Tensor
from modelkiln.source.packed.layer import FP8, Checkpoint, QuantizedTensor, Unpacked, grid
from modelkiln.source.packed.settings import validated

_SCALES = ("weight_scale_inv", "weight_scale")
"""Both multiply the codes, whatever the first one's name says."""


class Settings(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)
    expert_dtype: Literal["fp8"] = "fp8"


def read_settings(config: Mapping[str, Any]) -> Settings:
    return validated(Settings, config)


def unpacked(stored: Mapping[str, FileTensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    checkpoint, configured = Checkpoint(stored), read_settings(config).weight_block_size
    for part in _SCALES:
        for name in checkpoint.layers_with(part):
            codes, shape = checkpoint.take_codes(f"{name}.weight", FP8)
            # No setting tells one scale a tensor from one a channel.
            unblocked = {(1, 1): shape, (shape[0], 1): (1, shape[1])}
            given = stored[f"{name}.{part}"].shape
            block = unblocked.get((prod(given[:1]), prod(given[1:])), configured or shape)
            scales = checkpoint.take(f"{name}.{part}", FLOATS, grid(shape, block))
            checkpoint.put(
                QuantizedTensor(
                    name, shape, checkpoint.dtype, block, Unpacked(codes), Unpacked(scales)
                )
            )
    return checkpoint.finished()
