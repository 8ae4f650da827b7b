"""Converts an image tower, whose weights a version keeps apart from its decoder's.

So a decoder's weights are the same with and without one, and MLC's engine serves the text model.
"""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from modelkiln._util.tensors import FileTensor, Tensor
from modelkiln.families.siglip import CHANNELS, Tower
from modelkiln.source.tensor_names import bare
from modelkiln.targets import VISION
from modelkiln.weights import unexpected_keys
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.design import Design
from modelkiln.weights.formats import main_format, stored_tensors
from modelkiln.weights.kernels import Kernels
from modelkiln.weights.mapping import Mapped, map_params
from modelkiln.weights.shards import ShardWriter

TOWER_REVISION = 1
"""Raised when the same source would give other files."""
_PATCHES = "patch_embedding.weight"
_UNUSED = "vision_tower.head."
"""SigLIP's own pooling, which some checkpoints of Gemma 3 keep."""


def map_tower(tower: Tower, tensors: Mapping[str, Tensor]) -> list[Mapped]:
    """Find the tower in a checkpoint. Only names and shapes are read."""
    modules = tuple({f"{part.name.partition('.')[0]}." for part in tower.parts.values()})
    own = {
        name: _as_matrix(tower, tensor) if name.endswith(_PATCHES) else tensor
        for name, tensor in tensors.items()
        if bare(name).startswith(modules) and not bare(name).startswith(_UNUSED)
    }
    unpadded = (tower.hidden, CHANNELS * tower.patch**2)
    params = [
        replace(p, shape=unpadded) if p.name.endswith(_PATCHES) else p for p in tower.params()
    ]
    mapped = map_params(tower, params, own)
    used = {piece.name for item in mapped for piece in item.pieces}
    unexpected_keys.account({n: t for n, t in own.items() if n not in used}, None, values=False)
    return mapped


def _as_matrix(tower: Tower, kernel: Tensor) -> Tensor:
    """The convolution that embeds patches, as the linear layer that it is."""
    shape = (tower.hidden, CHANNELS, tower.patch, tower.patch)
    if isinstance(kernel, FileTensor) and kernel.shape == shape:
        return replace(kernel.as_matrix(), shape=(shape[0], math.prod(shape[1:])))
    return kernel


def convert_tower(
    design: Design, tensors: Mapping[str, Tensor], basis: ChangeOfBasis, folder: Path, cache: Path
) -> list[Path]:
    """Write a design's tower, which gives embeddings in the `basis` of its decoder's weights."""
    assert design.tower
    own, kernels = design.of_tower, Kernels(cache)
    stored, dtype = (
        stored_tensors(own.transformer, own.quantization),
        main_format(own.quantization).dtype,
    )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        writer = ShardWriter(Path(scratch), stored, lambda _: None)
        for item, tensor in zip(map_tower(design.tower, tensors), stored, strict=True):
            values = item.rows(kernels, 0, tensor.shape[0], dtype)
            if item.param.name.endswith(_PATCHES):
                values = np.pad(values, [(0, 0), (0, tensor.shape[1] - values.shape[1])])
            elif item.param.role == "projector":
                tied = "head" not in design.transformer.parts
                values = basis.embeddings(values.T, tied=tied).T.astype(dtype)
            writer.write(tensor.name, 0, values)
        writer.close()
        return [
            path.rename(folder / (VISION + path.name)) for path in sorted(Path(scratch).iterdir())
        ]
