"""Runs a library's image tower on a tile's pixels."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.libtvm import ffi
from modelkiln.runtime.engine.vm import Vm
from modelkiln.runtime.engine.weights import load_weights
from modelkiln.targets import VISION


class ImageTower:
    def __init__(self, vm: Vm, metadata: Mapping[str, Any], folder: Path) -> None:
        """`metadata` is `vision` in the library's."""
        self._vm, self._patch, self._merge = vm, metadata["patch"], metadata["merge"]
        self.bidirectional: bool = metadata["bidirectional"]
        self._params = ffi.array(
            list(load_weights(vm, metadata["params"], folder, VISION).values())
        )
        of_patches, _, of_positions, *_ = metadata["params"]
        count, self._dtype = of_positions["shape"][0], of_patches["dtype"]
        self._side, self._values = math.isqrt(count), of_patches["shape"][1]
        tokens = self._side // self._merge
        squares = np.arange(count).reshape(tokens, self._merge, tokens, self._merge)
        self._order = squares.swapaxes(1, 2).ravel()
        self._places = [vm.tensor(values, "int32") for values in (self._order, [0, count])]
        self._patches = vm.empty([count, self._values], self._dtype)

    def embeddings(self, pixels: Array) -> Any:
        """A tile's embeddings, on the device. Its normalized pixels have their channels last."""
        side, patch = self._side, self._patch
        whole = pixels[: side * patch, : side * patch].reshape(side, patch, side, patch, -1)
        patches = whole.transpose(0, 2, 4, 1, 3).reshape(side**2, -1)[self._order]
        padded = np.pad(patches, [(0, 0), (0, self._values - patches.shape[1])])
        given = self._vm.tensor(padded, self._dtype, self._patches)
        return self._vm["encode_image"](given, *self._places, self._params)
