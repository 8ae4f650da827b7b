"""A quantized layer, seen as its matrix of floats: (code - zero point) * scale."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod
from typing import Protocol

import numpy as np

from modelkiln._util.tensors import FLOATS, Array, FileTensor, Tensor, numpy_dtype
from modelkiln.errors import InputError

Shape = tuple[int, int]
FP8 = ("float8_e4m3fn", "float8_e5m2")
ADVICE = "Check quantization_config, or use the base model."
_OF_ACTIVATIONS = {
    *("activation_scale", "input_scale", "input_scale_ub", "input_zero_point"),
    *("output_scale", "output_zero_point", "kv_scale", "prob_scale"),
    *(f"{kind}_{what}" for kind in "qkv" for what in ("scale", "zero_point")),
}
"""What an engine quantizes activations and the KV cache with. No weight depends on them."""


class Numbers(Protocol):
    """A layer's codes, zero points or scales, with the outputs along the rows."""

    def rows(self, start: int, stop: int) -> Array:
        """Some rows, in a new array of float32."""


@dataclass(frozen=True)
class Unpacked:
    """Numbers that are stored one to an element."""

    stored: FileTensor

    def rows(self, start: int, stop: int) -> Array:
        if self.stored.dtype not in FP8:
            return self.stored.rows(start, stop).astype(np.float32)
        table = np.arange(256, dtype=np.uint8).view(numpy_dtype(self.stored.dtype))
        return table.astype(np.float32)[self.stored.bits_of_rows(start, stop)]


@dataclass(frozen=True)
class Packed:
    """Unsigned numbers that share int32 words, along each row or `down` each column."""

    words: FileTensor
    bits: int
    down: bool = False
    offset: int = 0
    """What was added to each number to make it unsigned."""
    places: tuple[int, ...] | None = None
    """Where in a word each of its numbers lies, if not in order from the lowest bits."""

    def rows(self, start: int, stop: int) -> Array:
        count = 32 // self.bits
        shifts = np.array(self.places or range(count), np.uint32) * np.uint32(self.bits)
        if self.down:
            words = self.words.bits_of_rows(start // count, -(-stop // count))
            shifted = (words[:, None] >> shifts[:, None]).reshape(-1, words.shape[1])
            shifted = shifted[start % count :][: stop - start]
        else:
            words = self.words.bits_of_rows(start, stop)
            shifted = (words[..., None] >> shifts).reshape(len(words), -1)
        values: Array = (shifted.astype(np.uint8) & np.uint8(2**self.bits - 1)).astype(np.float32)
        values -= self.offset
        return values


@dataclass(frozen=True)
class QuantizedTensor:
    """An (outputs, inputs) matrix, rounded to the model's dtype as transformers would load it."""

    name: str
    shape: Shape
    dtype: str
    block: Shape
    """The outputs and inputs that share a scale. The last blocks may be cut short."""
    codes: Numbers
    scales: Numbers
    zeros: Numbers | None = None
    g_idx: FileTensor | None = None
    """Each input's group, where activation order has scattered the groups."""

    def transposed(self) -> Tensor:
        raise InputError(f"{self.name} is a quantized Conv1D, which only GPTQ defines. {ADVICE}")

    def _spread(self, numbers: Numbers, start: int, stop: int) -> Array:
        """Each weight's scale or zero point, in a shape that broadcasts to these rows."""
        height, width = self.block
        blocks = numbers.rows(start // height, -(-stop // height))
        if blocks.shape[1] > 1:
            blocks = np.take(blocks, self._groups(width, blocks.shape[1]), axis=1)
        if len(blocks) in (1, stop - start):
            return blocks
        return blocks[np.arange(start, stop) // height - start // height]

    def _groups(self, width: int, count: int) -> Array:
        given = self.g_idx.whole() if self.g_idx else None
        if given is None or (given == -1).all():  # -1 is an order that was never filled in
            return np.arange(self.shape[1]) // width
        if given.min() < 0 or given.max() >= count:
            raise InputError(f"The g_idx of {self.name} names a group that has no scale. {ADVICE}")
        return given

    def rows(self, start: int, stop: int) -> Array:
        values = self.codes.rows(start, stop)
        if self.zeros:
            values -= self._spread(self.zeros, start, stop)
        with np.errstate(over="ignore", invalid="ignore"):  # the converter names such a tensor
            values *= self._spread(self.scales, start, stop)
            return values.astype(numpy_dtype(self.dtype), copy=False)

    bits_of_rows = rows


def grid(shape: Shape, block: Shape) -> Shape:
    """How many blocks cover a matrix, down and across."""
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def model_dtype(stored: Mapping[str, FileTensor]) -> str:
    """The dtype of most of the weights that are not quantized."""
    counts: Counter[str] = Counter()
    for name, tensor in stored.items():
        if name.endswith(".weight") and tensor.dtype in FLOATS:
            counts[tensor.dtype] += prod(tensor.shape)
    return max(FLOATS, key=counts.__getitem__)


class Checkpoint:
    """A checkpoint's tensors, in which a format replaces each layer's parts by its matrix."""

    def __init__(self, stored: Mapping[str, FileTensor]) -> None:
        self.stored, self.dtype = stored, model_dtype(stored)
        self.tensors: dict[str, Tensor] = {
            name: tensor
            for name, tensor in stored.items()
            if name.rpartition(".")[2] not in _OF_ACTIVATIONS
        }

    def layers_with(self, part: str) -> list[str]:
        return [name.removesuffix(f".{part}") for name in self.stored if name.endswith(f".{part}")]

    def _take(self, name: str, dtypes: Collection[str]) -> FileTensor:
        found = self.stored.get(name)
        if found is None or found.dtype not in dtypes:
            raise InputError(
                f"{name} is {found.dtype if found else 'missing'}, and its format calls for "
                f"{' or '.join(dtypes)}. {ADVICE}"
            )
        self.tensors.pop(name, None)
        return found

    def take_codes(self, name: str, dtypes: Collection[str]) -> tuple[FileTensor, Shape]:
        """Take out a matrix of any shape."""
        found = self._take(name, dtypes)
        if len(found.shape) != 2 or 0 in found.shape:
            raise InputError(f"{name} is {found.shape}, which is no matrix. {ADVICE}")
        return found, (found.shape[0], found.shape[1])

    def take(self, name: str, dtypes: Collection[str], shape: tuple[int, ...]) -> FileTensor:
        """Take out a tensor of that shape. Writers differ in which axes of length 1 they keep."""
        found = self._take(name, dtypes)
        if found.shape == shape:
            return found
        if [n for n in found.shape if n != 1] != [n for n in shape if n != 1]:
            raise InputError(f"{name} is {found.shape}, and its format calls for {shape}. {ADVICE}")
        return FileTensor(found.path, found.offset, shape, found.dtype)

    def put(self, layer: QuantizedTensor) -> None:
        if self.tensors.setdefault(f"{layer.name}.weight", layer) is not layer:
            raise InputError(
                f"The checkpoint has {layer.name} both packed and in floats. Save it with one."
            )

    def finished(self) -> dict[str, Tensor]:
        for name, tensor in self.tensors.items():
            if tensor.dtype in FP8:
                cause = "stacks experts in FP8" if len(tensor.shape) > 2 else "is FP8 with no scale"
                raise InputError(f"{name} {cause}, which cannot be read. Use the base model.")
        return self.tensors
