"""compressed-tensors checkpoints, as llm-compressor writes them: FP8, and integers of 4 or 8 bits.

A layer is quantized if it has a scale, so those that `ignore` lists are read as floats.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, PositiveInt

from modelkiln._util.tensors import FLOATS, Array, FileTensor, Tensor
from modelkiln.errors import InputError
from modelkiln.source.packed.layer import (
    ADVICE,
    FP8,
    Checkpoint,
    Numbers,
    Packed,
    QuantizedTensor,
    Shape,
    Unpacked,
    grid,
)
from modelkiln.source.packed.settings import validated
from modelkiln.source.tensor_names import unwrapped

_PACKED = "pack-quantized"
_FORMATS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")
_TABLES = re.compile(r"(.*\.)?(embed_tokens\w*|embed_in|wte|wpe|\w+_embeddings?)")


def _target(target: str) -> str:
    try:
        re.compile(target[3:] if target.startswith("re:") else "")
    except re.error as error:
        raise ValueError(str(error)) from None
    return target


class Weights(BaseModel):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: PositiveInt | Literal[-1] | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal["group", "dynamic", "weight", "static"] | bool | None = None

    def block(self, shape: Shape) -> Shape:
        if self.block_structure:
            return self.block_structure
        if self.group_size and self.group_size > 0:
            return 1, self.group_size
        return (1, shape[1]) if self.strategy == "channel" or self.group_size else shape


class Group(BaseModel):
    targets: list[Annotated[str, AfterValidator(_target)]]
    weights: Weights | None = None
    format: str | None = None


class Settings(BaseModel):
    format: str = "dense"
    config_groups: dict[str, Group] | None = None

    @property
    def groups(self) -> list[Group]:
        """The groups that quantize weights, and not only activations."""
        return [group for group in (self.config_groups or {}).values() if group.weights]


def read_settings(config: Mapping[str, Any]) -> Settings:
    given = config["quantization_config"]
    sparsity = given.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise _unread(f"is stored sparse, as {sparsity['format']}")
    if given.get("transform_config"):
        raise _unread("has transforms, such as rotations, which its weights need as they run")
    if (form := given.get("format", "dense")) not in (*_FORMATS, "mixed-precision", "dense"):
        raise _unread_format(form)
    settings = validated(Settings, config)
    for group in settings.groups:
        if (form := group.format or settings.format) not in _FORMATS:
            raise _unread_format(form)
        if group.weights and (group.weights.type, group.weights.num_bits) == ("float", 4):
            raise _unread("has FP4 weights")
    return settings


def _unread(cause: str) -> InputError:
    return InputError(f"This compressed-tensors checkpoint {cause}. Use the base model.")


def _unread_format(form: object) -> InputError:
    return _unread(f"has the format {form}, and only {', '.join(_FORMATS)} can be read")


def module_names(layer: str) -> list[str]:
    """A layer's names in `targets`: transformers saves a model with images under older ones."""
    saved = unwrapped(layer)
    loaded = re.sub(r"^language_model\.model\.", "model.language_model.", saved)
    return [saved, loaded.removeprefix("language_model.")]


def module_class(layer: str) -> str:
    return "Embedding" if _TABLES.fullmatch(layer) else "Linear"


def _group_of(layer: str, settings: Settings) -> Group:
    """The group that names a layer, or else the first pattern's in sorted order, or its class's."""
    groups = {target: group for group in settings.groups for target in group.targets}
    names = module_names(layer)
    patterns = [
        target
        for target in sorted(groups)
        if target.startswith("re:") and any(re.match(target[3:], name) for name in names)
    ]
    for target in (*names, *patterns, module_class(layer)):
        if target in groups:
            return groups[target]
    raise InputError(f"{layer} is quantized, and no config group targets it. {ADVICE}")


@dataclass(frozen=True)
class _OfShape:
    """Packed codes, held to the shape that is stored beside them. No header shows its values."""

    name: str
    codes: Packed
    shape: Shape
    stored_shape: FileTensor

    def rows(self, start: int, stop: int) -> Array:
        if (meant := tuple(self.stored_shape.whole().tolist())) != self.shape:
            raise InputError(
                f"{self.name} unpacks to {self.shape} in {self.codes.bits} bits, and its "
                f"weight_shape is {meant}. {ADVICE}"
            )
        return self.codes.rows(start, stop)


def _layer(checkpoint: Checkpoint, name: str, weights: Weights, *, packed: bool) -> QuantizedTensor:
    bits, offset = weights.num_bits, 2 ** (weights.num_bits - 1)
    dtypes = FP8 if weights.type == "float" else ("int8",)
    codes: Numbers
    if packed:
        words, (outputs, columns) = checkpoint.take_codes(f"{name}.weight_packed", ["int32"])
        shape = outputs, columns * 32 // bits
        stored_shape = checkpoint.take(f"{name}.weight_shape", ["int64", "int32"], (2,))
        codes = _OfShape(name, Packed(words, bits, offset=offset), shape, stored_shape)
    else:
        elements, shape = checkpoint.take_codes(f"{name}.weight", dtypes)
        codes = Unpacked(elements)
    block = weights.block(shape)
    down, across = grid(shape, block)
    scales = Unpacked(checkpoint.take(f"{name}.weight_scale", FLOATS, (down, across)))

    zeros: Numbers | None = None
    points = checkpoint.stored.get(key := f"{name}.weight_zero_point")
    if packed and points and points.dtype == "int32":
        points = checkpoint.take(key, ["int32"], (-(-down * bits // 32), across))
        zeros = Packed(points, bits, down=True, offset=offset)
    elif points or not weights.symmetric:
        zeros = Unpacked(checkpoint.take(key, dtypes, (down, across)))

    g_idx, key = None, f"{name}.weight_g_idx"
    if key in checkpoint.stored or weights.actorder in ("group", "dynamic", True):
        g_idx = checkpoint.take(key, ["int32", "int64"], (shape[1],))
    return QuantizedTensor(name, shape, checkpoint.dtype, block, codes, scales, zeros, g_idx)


def unpacked(stored: Mapping[str, FileTensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    checkpoint, settings = Checkpoint(stored), read_settings(config)
    for name in checkpoint.layers_with("weight_scale"):
        group = _group_of(name, settings)
        assert group.weights
        packed = (group.format or settings.format) == _PACKED
        checkpoint.put(_layer(checkpoint, name, group.weights, packed=packed))
    return checkpoint.finished()
