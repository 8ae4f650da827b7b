"""How each quantization stores a parameter. The converter and the compiler both follow this."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from modelkiln._util.tensors import width
from modelkiln.errors import InputError
from modelkiln.families import Param, Transformer
from modelkiln.families.layer import BY_HEAD, TABLES
from modelkiln.manifest.names import MIX

WORDS = 4
"""MLC's packed formats keep a run of neighbouring weights in this many 32-bit words."""
TILE = 16
"""The rows whose words take turns in the layout `tiles`."""
PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
"""The widths of q4f16_mix, each with the bits of the planes that a code is cut into, lowest first.

A plane of p bits is p words. Weight 4v + b of a run is in byte b of its word v % p, from the bit
v // p * p. So a shift and a mask give four weights, a byte each.
"""
Bits = Mapping[str, int]
"""The width of each matrix of q4f16_mix, by its `Param.place`. Any other is as in q4f16_1."""
CAST_STEP = 32
"""The values that a casting kernel takes at a time."""


def byte_mask(bits: int) -> int:
    """A word with that many of each byte's lowest bits."""
    return 0x01010101 * ((1 << bits) - 1)


@dataclass(frozen=True)
class Stored:
    """A tensor of the converted model."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def loaded_bytes(self) -> int:
        return math.prod(self.shape) * width(self.dtype)

    @property
    def file_bytes(self) -> int:
        """The tensor's size in a shard, where float32 is stored as bfloat16."""
        return self.loaded_bytes // (2 if self.dtype == "float32" else 1)


@dataclass(frozen=True)
class Format:
    dtype: str
    """The dtype of the values or, if they are quantized, of the scales."""
    bits: int = 0
    """The bits of a code, or 0 if the values are not quantized."""
    layout: Literal["rows", "columns", "ft", "tiles"] = "rows"
    """`columns` is `rows` transposed. `ft` is CUTLASS's interleaving, with one scale a row.

    `tiles` is our own. A run is 32 weights in PLANES, and TILE rows take turns at each word and
    each scale, so that a vector loads one of each row.
    """

    @property
    def code_dtype(self) -> str:
        return "int8" if self.layout == "ft" else "uint32"

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def run(self) -> int:
        """The weights that a kernel unpacks at once."""
        return 32 if self.layout == "tiles" else WORDS * self.per_word

    @property
    def group(self) -> int:
        """The weights that share a scale, except in `ft`. In `tiles`, those are two runs."""
        return 2 * self.run if self.layout == "tiles" else self.run

    @property
    def words(self) -> int:
        """The words of a run."""
        return self.bits if self.layout == "tiles" else WORDS

    def pieces(self, four: int) -> list[tuple[int, int, int, int]]:
        """Where `tiles` has each plane of the nth four weights of a run.

        That is a word, the first bit in its bytes, how many bits, and their first in the code.
        """
        planes = PLANES[self.bits]
        starts = (sum(planes[:n]) for n in range(len(planes)))
        return [(s + four % p, four // p * p, p, s) for s, p in zip(starts, planes, strict=True)]

    @property
    def largest(self) -> int:
        """The multiple of the scale that the largest weight gets."""
        return (1 << (self.bits - 1)) - 1

    @property
    def zero(self) -> int:
        """The code of the weight 0."""
        return self.largest + (self.layout == "ft")

    @property
    def kernel(self) -> str:
        """The name of the converter's kernel that quantizes to this format."""
        return f"quantize_{self.bits}_{self.dtype}_{'ft' if self.layout == 'ft' else 'rows'}"

    def position(self, word: int, slot: int) -> int:
        """Which weight of a run lies in a word's slot, counted from the lowest bits."""
        if self.layout == "ft":
            return 8 * (slot % 4) + 2 * word + slot // 4
        return word * self.per_word + slot

    def runs(self, columns: int) -> int:
        return -(-columns // self.run)

    def shapes(self, rows: int, columns: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shapes of a matrix's codes and of its scales."""
        runs = self.runs(columns)
        if self.layout == "ft":
            return (columns, rows // 2), (1, rows)
        if self.layout == "columns":
            return (runs * WORDS, rows), (runs, rows)
        if self.layout == "tiles":
            rows += -rows % TILE
        return (rows, runs * self.words), (rows, -(-columns // self.group))

    def stored(self, param: Param) -> list[Stored]:
        def stacked(rows: int, *columns: int) -> tuple[int, ...]:
            matrices = (param.experts, rows // param.experts) if param.experts else (rows,)
            return *matrices, *columns

        if not self.bits:
            return [Stored(param.name, self.dtype, stacked(*param.shape))]
        codes, scales = (stacked(*shape) for shape in self.shapes(*param.shape))
        name = "q_tiles" if self.layout == "tiles" else "q_weight"
        return [
            Stored(f"{param.module}.{name}", self.code_dtype, codes),
            Stored(f"{param.module}.q_scale", self.dtype, scales),
        ]


QUANTIZATIONS = {
    "q4f16_ft": Format("float16", 4, "ft"),
    "q4f16_1": Format("float16", 4),
    "q4f16_0": Format("float16", 4, "columns"),
    "q3f16_1": Format("float16", 3),
    "q4f32_1": Format("float32", 4),
    "q0f16": Format("float16"),
    "q0f32": Format("float32"),
    MIX: Format("float16", 4),
}
TILED = {bits: Format("float16", bits, "tiles") for bits in PLANES}
FORMATS = {name: form for name, form in QUANTIZATIONS.items() if name != MIX}
FORMATS |= {f"{MIX}_{bits}": form for bits, form in TILED.items()}
"""Every format that a matrix can have, by a name."""


def main_format(quantization: str) -> Format:
    if quantization not in QUANTIZATIONS:
        raise InputError(
            f"modelkiln's own converter and compiler cover {', '.join(QUANTIZATIONS)}. For "
            f"{quantization}, set KILN_MLC_PYTHON and use the mlc compiler."
        )
    return QUANTIZATIONS[quantization]


def format_of(param: Param, quantization: str, bits: Bits | None = None) -> Format:
    if bits and param.kind == "weight" and param.place in bits:
        return TILED[bits[param.place]]
    main = main_format(quantization)
    if len(param.shape) != 2 or param.role in ("router", "pooler", "classifier"):
        return Format("float32" if param.part.wide else main.dtype)
    always_rows = param.role in TABLES or param.experts
    not_in_ft = param.role in ("head", *BY_HEAD) or param.part.wide
    if always_rows or (main.layout == "ft" and not_in_ft):
        return Format(main.dtype, main.bits)
    if main.layout == "ft" and any(size % 64 for size in param.shape):
        raise InputError(
            f"q4f16_ft needs sizes that are multiples of 64, and {param.name} is {param.shape}. "
            "Use q4f16_1."
        )
    return main


def stored_tensors(
    transformer: Transformer, quantization: str, bits: Bits | None = None
) -> list[Stored]:
    return [
        t
        for param in transformer.params()
        for t in format_of(param, quantization, bits).stored(param)
    ]
