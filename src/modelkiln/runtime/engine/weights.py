"""Loads a folder's weights onto a library's device."""

from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.errors import CheckError
from modelkiln.runtime.engine.vm import Vm
from modelkiln.runtime.shards import read_shards


def load_weights(
    vm: Vm, listed: list[dict[str, Any]], folder: Path, prefix: str = ""
) -> dict[str, Any]:
    """The tensors that a library lists, on its device. `prefix` begins their files' names."""
    shards, loaded = read_shards(folder, prefix), {}
    for wanted in listed:
        stored = shards.get(wanted["name"])
        if stored is None or list(stored.shape) != wanted["shape"]:
            raise CheckError(
                f"The library wants {wanted['name']} as {wanted['shape']}, and {folder} has "
                f"{list(stored.shape) if stored else 'none'}. They are from different builds."
            )
        if stored.dtype == "bfloat16":
            bits = stored.bits_of_rows(0, stored.shape[0])
            values = (bits.astype(np.uint32) << 16).view(np.float32)
        else:
            values = stored.whole()
        loaded[wanted["name"]] = vm.tensor(values, wanted["dtype"])
    return loaded
