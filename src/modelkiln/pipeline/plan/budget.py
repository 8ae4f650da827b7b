"""The bytes within which q4f16_mix chooses its widths."""

from modelkiln._util.text import size
from modelkiln.backends import memory
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.devices import GPU_SHARE
from modelkiln.weights import mix
from modelkiln.weights.design import Design

_DEFAULT_PERCENT = 120
"""The budget with no `max_size`, as a share of q4f16_1's size."""


def budget_of(spec: BuildSpec, design: Design, extras: memory.Extras) -> int:
    """The task's `max_size`, or else what its devices leave, up to the default.

    What they leave is rounded down to a whole percent, so that a small change to the rest of the
    memory seldom has the weights made again. A device with too little is refused by its fit.
    """
    smallest, largest = mix.size_range(design.transformer)
    if spec.max_size and spec.max_size < smallest:
        raise InputError(
            f"max_size is {size(spec.max_size)}, and this model's smallest {spec.quantization} has "
            f'{size(smallest)}. Raise it to "{-(-smallest // 1000)}kB" or more.'
        )
    usual, percent = mix.size(design.transformer, None), _DEFAULT_PERCENT
    rooms = [sheet.usable_memory for sheet in spec.devices.values()]
    rooms += [int(spec.gpu_memory * GPU_SHARE)] if spec.gpu_memory else []
    if rooms:
        needed = memory.estimate(design, lean=True, extras=extras)
        percent = min(100 * (min(rooms) - needed.total + needed.weights) // usual, percent)
    return max(min(spec.max_size or usual * percent // 100, largest), smallest)
