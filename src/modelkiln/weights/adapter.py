"""Converts a LoRA adapter for a version's stored weights."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from modelkiln._util.tensors import Array, Tensor
from modelkiln.errors import InputError
from modelkiln.families import Transformer
from modelkiln.runtime.engine.lora import LowRank, save_adapter
from modelkiln.source.unmerged import Factors, UnmergedAdapter, cannot_keep_apart
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.lora import Module, lora_modules

REVISION = 1
"""Raised when the same adapter and weights would give another file."""
Pairs = Mapping[str, tuple[Array, Array]]
"""A and the scaled B, by the bare name of the weight that they change."""


def _factors(
    transformer: Transformer, adapter: UnmergedAdapter, *, values: bool
) -> dict[str, Factors]:
    shapes = {module.name: module.shape for module in lora_modules(transformer)}
    return adapter.factors(shapes, transformer.vocab_size, values=values)


def ranks_of(transformer: Transformer, adapter: UnmergedAdapter) -> list[int]:
    """Each module's rank, or 0. It refuses an adapter by its config and its tensors' shapes."""
    found = _factors(transformer, adapter, values=False)
    return [found[m.name].a.shape[0] if m.name in found else 0 for m in lora_modules(transformer)]


def in_stored_basis(
    transformer: Transformer, pairs: Pairs, basis: ChangeOfBasis
) -> list[LowRank | None]:
    """Each module's term, with its rows in MLC's order and in the basis of the stored weights."""

    def term(module: Module) -> LowRank:
        a, b = pairs[module.name]
        if module.param.part.by_head:
            heads = transformer.layers[module.param.layer or 0].attention.heads
            b = b.reshape(heads, 3, -1).swapaxes(0, 1).reshape(b.shape)
        return basis.apply(transformer, module, LowRank(a, b, np.zeros(len(a))))

    return [term(module) if module.name in pairs else None for module in lora_modules(transformer)]


def _whole(tensor: Tensor) -> Array:
    return tensor.rows(0, tensor.shape[0]).astype(np.float64)


def convert_adapter(
    transformer: Transformer, adapter: UnmergedAdapter, basis: ChangeOfBasis, path: Path
) -> None:
    adapter.require_tables_unchanged()
    found = _factors(transformer, adapter, values=True)
    pairs = {name: (_whole(own.a), _whole(own.b) * own.scale) for name, own in found.items()}
    for name, pair in pairs.items():
        if not all(np.isfinite(matrix).all() for matrix in pair):
            raise InputError(f"its matrices for {name} hold NaN or infinity. Train it again.")
    if not any(a.any() and b.any() for a, b in pairs.values()):
        raise InputError(
            "it has no effect: its matrices multiply to zero, as they do before training. Check "
            "that the trained weights were saved."
        )
    terms = in_stored_basis(transformer, pairs, basis)
    largest = max(np.abs(part).max() for term in terms if term for part in vars(term).values())
    if largest > np.finfo(np.float16).max:
        raise cannot_keep_apart(f"it has a value of {largest:g}, past float16's 65504")
    save_adapter(path, terms)
