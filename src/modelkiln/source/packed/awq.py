"""AWQ checkpoints in the GEMM packing, which stores a layer with its inputs along the rows."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, PositiveInt

from modelkiln._util.tensors import FLOATS, FileTensor, Tensor
from modelkiln.errors import InputError
from modelkiln.source.packed.layer import Checkpoint, Packed, QuantizedTensor, Unpacked, grid
from modelkiln.source.packed.settings import validated

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""A word holds eight outputs: the even ones in its low half, and the odd ones in its high half."""
_Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name or "gemm").lower())]


class Settings(BaseModel):
    bits: Literal[4] = 4
    group_size: PositiveInt | Literal[-1] = 128
    version: _Gemm = "gemm"
    format: _Gemm = "gemm"
    checkpoint_format: _Gemm = "gemm"
    backend: object = None


def read_settings(config: Mapping[str, Any]) -> Settings:
    settings = validated(Settings, config)
    if settings.backend == "llm-awq":
        raise InputError(
            "This AWQ checkpoint has llm-awq's packing, and only GEMM can be read. Use the base "
            "model."
        )
    return settings


def unpacked(stored: Mapping[str, FileTensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    checkpoint, size = Checkpoint(stored), read_settings(config).group_size
    for name in checkpoint.layers_with("qweight"):
        words, (inputs, columns) = checkpoint.take_codes(f"{name}.qweight", ["int32"])
        shape, block = (8 * columns, inputs), (1, size if size > 0 else inputs)
        outputs, groups = grid(shape, block)
        scales = checkpoint.take(f"{name}.scales", FLOATS, (groups, outputs))
        points = checkpoint.take(f"{name}.qzeros", ["int32"], (groups, columns))
        codes, zeros = (
            Packed(packed.transposed(), 4, down=True, places=_PLACES) for packed in (words, points)
        )
        checkpoint.put(
            QuantizedTensor(
                name, shape, checkpoint.dtype, block, codes, Unpacked(scales.transposed()), zeros
            )
        )
    return checkpoint.finished()
