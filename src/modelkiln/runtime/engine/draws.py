"""Samples tokens on a GPU. The layouts here are those that `cuda/kernels/sampling.cuh` reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.runtime.engine.vm import Vm, shape_of, to_numpy, view

SAMPLER = "sample_tokens"
"""The library's function."""
_DRAW = np.dtype("i4,i4,i4,i4,i4,f4,f4,f4,f4")
DRAW_WORDS = _DRAW.itemsize // 4
EDIT = np.dtype([("token", "i8"), ("bias", "f8"), ("repetition_penalty", "f8"), ("penalty", "f8")])
"""What changes one token's score, in this order. No token has two."""
_NARROW_EDIT = np.dtype("i4,f4,f4,f4")


class Draw(NamedTuple):
    temperature: float = 0
    """0 takes the likeliest token."""
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    uniform: float = 0
    """The random number, from 0 up to 1."""
    edits: Array = np.zeros(0, EDIT)
    allowed: Array | None = None
    """Whether each token may come, or None if all may."""


class Drawn(NamedTuple):
    token: int
    probability: float
    """The token's probability at the draw's temperature, before the cut-offs."""


def _pack(draws: Sequence[tuple[int, Draw]]) -> tuple[Array, Array]:
    """Draws from some rows of logits as two arrays of int32: their settings, and their data."""
    settings, data = [], bytearray()
    for row, draw in draws:
        edits, mask = len(data) // 4, -1
        data += draw.edits.astype(_NARROW_EDIT).tobytes()
        if draw.allowed is not None:
            mask = len(data) // 4
            data += np.packbits(draw.allowed, bitorder="little").tobytes()
            data += bytes(-len(data) % 4)
        cutoffs = (draw.top_k, draw.temperature, draw.top_p, draw.min_p)
        settings.append((row, edits, len(draw.edits), mask, *cutoffs, draw.uniform))
    return np.array(settings, _DRAW).view("i4").reshape(-1, DRAW_WORDS), np.frombuffer(data, "i4")


class GpuSampler:
    def __init__(self, vm: Vm) -> None:
        self._vm = vm
        self._rooms: dict[str, Any] = {}

    def _room(self, name: str, words: int) -> Any:
        """Device memory that is kept, and grown where need be: allocating on a GPU is slow."""
        if name not in self._rooms or shape_of(self._rooms[name])[0] < words:
            self._rooms[name] = self._vm.empty([2 * words + 1], "int32")
        return self._rooms[name]

    def sample(self, logits: Any, draws: Sequence[tuple[int, Draw]]) -> list[Drawn | None]:
        """Make draws from rows of logits. None is one that failed, and the host can say why."""
        arguments = [
            self._vm.tensor(words, "int32", self._room(name, words.size))
            for name, words in zip(("draws", "data"), _pack(draws), strict=True)
        ]
        drawn = view(self._room("drawn", 2 * len(draws)), (len(draws), 2), "int32")
        self._vm[SAMPLER](logits, *arguments, drawn)
        results = to_numpy(drawn)
        pairs = zip(results[:, 0].tolist(), results.view("f4")[:, 1].tolist(), strict=True)
        return [None if token < 0 else Drawn(token, probability) for token, probability in pairs]
