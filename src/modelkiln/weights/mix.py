"""q4f16_mix: which matrices have a choice of widths, and the best choice within a budget."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from modelkiln.families import Param, Transformer
from modelkiln.families.layer import BY_HEAD, SPLIT
from modelkiln.manifest.names import MIX
from modelkiln.weights.formats import TILE, TILED, Bits, stored_tensors

_ROUNDED_AS_QKV = ("qkv", *SPLIT, "gate", "conv_in")
_ROUNDED_ALONE = ("embed", "positions", "head", "out", "up", "down", *BY_HEAD)
_STEPS = 2**16
"""The most sizes that the search tells apart."""


def _fits_tiles(transformer: Transformer, param: Param) -> bool:
    """Only a matrix's last tile may be partly empty, so its stacked halves or experts have none."""
    sides = 1 + (param.role == "up" and transformer.layers[param.layer or 0].mlp.gated)
    pieces = (param.experts or 1) * sides
    whole = (pieces == 1 and not param.experts) or param.shape[0] // pieces % TILE == 0
    return whole and param.shape[1] % TILED[4].group == 0


def units(transformer: Transformer) -> dict[str, list[Param]]:
    """The matrices that have a choice. Those that calibration rounds as one make it together."""
    found = defaultdict(list)
    for param in transformer.params():
        if param.kind == "weight" and param.role in _ROUNDED_AS_QKV:
            found[f"{param.layer}.qkv"].append(param)
        elif param.kind == "weight" and param.role in _ROUNDED_ALONE:
            found[param.place].append(param)
    return {
        place: params
        for place, params in found.items()
        if all(_fits_tiles(transformer, param) for param in params)
    }


def size(transformer: Transformer, bits: Bits | None) -> int:
    """The bytes of all the weights. With no `bits`, they are those of q4f16_1."""
    return sum(tensor.loaded_bytes for tensor in stored_tensors(transformer, MIX, bits))


def uniform(transformer: Transformer, width: int) -> dict[str, int]:
    """One width for every matrix that has a choice."""
    return {param.place: width for params in units(transformer).values() for param in params}


def size_range(transformer: Transformer) -> tuple[int, int]:
    """The fewest and the most bytes that the weights can have."""
    fewest, most = (size(transformer, uniform(transformer, of(TILED))) for of in (min, max))
    return fewest, most


def _bytes(params: list[Param], width: int) -> int:
    return sum(tensor.loaded_bytes for param in params for tensor in TILED[width].stored(param))


def allocate(
    transformer: Transformer, costs: Mapping[str, float], budget: int
) -> tuple[dict[str, int], float]:
    """The widths with the least KL that fit `budget` bytes, and that KL. `costs` are at 4 bits.

    Each bit divides a unit's KL by four, and units add up. That is a multiple-choice knapsack,
    which is solved exactly if the sizes have a large common divisor, and otherwise rounds them up.
    """
    choices, widths = units(transformer), sorted(TILED)
    room = budget - size_range(transformer)[0]
    extras = [[_bytes(own, w) - _bytes(own, widths[0]) for w in widths] for own in choices.values()]
    step = math.gcd(*(extra for own in extras for extra in own)) or 1
    step *= room // (step * _STEPS) + 1
    least, taken = np.zeros(room // step + 1), []
    for place, own in zip(choices, extras, strict=True):
        totals = np.full((len(widths), len(least)), np.inf)
        for total, width, extra in zip(totals, widths, own, strict=True):
            if (steps := -(-extra // step)) < len(least):
                total[steps:] = least[: len(least) - steps] + costs[place] * 4.0 ** (4 - width)
        least = totals.min(0)
        taken.append(totals.argmin(0).astype(np.uint8))
    bits: dict[str, int] = {}
    left = len(least) - 1
    for params, own, best in reversed([*zip(choices.values(), extras, taken, strict=True)]):
        bits = {param.place: widths[best[left]] for param in params} | bits
        left += -own[best[left]] // step
    return bits, float(least[-1])
