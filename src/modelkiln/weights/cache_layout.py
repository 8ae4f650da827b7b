"""Where each layer of a decoder keeps its past.

Layers that attend to everything are in TVM's paged KV cache, which has one shape for all that it
holds. Those with a window, or of another shape, have pages in the engine's own pools. A recurrent
layer has a part of one block of memory that each sequence gets.
"""

from dataclasses import dataclass

from modelkiln._util.tensors import width
from modelkiln.families.layer import Attention, GatedDelta, Recurrent
from modelkiln.runtime.engine.cache_sizes import REVOCABLE
from modelkiln.weights.design import Design
from modelkiln.weights.formats import main_format

_ALIGNMENT = 256


@dataclass(frozen=True)
class CacheLayout:
    """The layers are those with keys of their own, by number."""

    paged: tuple[int, ...]
    """The layers in TVM's cache."""
    pools: dict[int | None, list[int]]
    """The layers in each of the engine's pools, by their window."""
    offsets: dict[int, int]
    """The byte at which each recurrent layer's state begins."""
    state_bytes: int

    @property
    def is_stock(self) -> bool:
        """Whether TVM's cache holds everything."""
        return not (self.pools or self.offsets)

    @property
    def pooled(self) -> list[int]:
        return [layer for layers in self.pools.values() for layer in layers]


def ring_rows(mixer: Recurrent) -> int:
    """How many tokens' inputs a state keeps: those that may be taken back, and what they read."""
    return mixer.taps - 1 + REVOCABLE


def matrix_bytes(mixer: Recurrent) -> int:
    """The size of the float32 matrices with which a state begins. Its ring of inputs follows."""
    return 4 * mixer.key_dim * mixer.width if isinstance(mixer, GatedDelta) else 0


def _shape(attention: Attention) -> tuple[object, ...]:
    return attention.heads, attention.kv_heads, attention.head_dim, attention.cap


def _owners(design: Design) -> dict[int, Attention]:
    return {n: own for n, own in design.transformer.attentions.items() if own.keys_from is None}


def _layout(design: Design, paged: list[int]) -> CacheLayout:
    pools: dict[int | None, list[int]] = {}
    for number, attention in _owners(design).items():
        if number not in paged:
            pools.setdefault(design.window(attention), []).append(number)
    offsets, end, item = {}, 0, width(main_format(design.quantization).dtype)
    for number, mixer in design.transformer.recurrents.items():
        size = matrix_bytes(mixer) + ring_rows(mixer) * mixer.inputs * item
        offsets[number], end = end, end + -(-size // _ALIGNMENT) * _ALIGNMENT
    return CacheLayout(tuple(paged), pools, offsets, end)


def by_layer(design: Design) -> CacheLayout:
    """The layout in modelkiln's engine, where a layer with a window keeps only that."""
    full = {n: _shape(own) for n, own in _owners(design).items() if not design.window(own)}
    return _layout(design, [n for n, shape in full.items() if shape == full[min(full)]])


def in_mlc(design: Design) -> CacheLayout | None:
    """The layout in MLC's engine, which keeps every key. None if the layers differ too much."""
    owners = _owners(design)
    shapes, windows = ({of(own) for own in owners.values()} for of in (_shape, design.window))
    return _layout(design, list(owners)) if len(shapes) == 1 >= len(windows - {None}) else None
