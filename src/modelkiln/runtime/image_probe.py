"""The logits after a made-up tile, which a build records for devices to be held to."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.runtime.chat.image_processor import ImageProcessor, Tile
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.probe import Probe
from modelkiln.targets import Target

IMAGE_PROBE_FILE = "kiln-image-probe.npz"


def logits_after_tile(model: Model, processor: ImageProcessor, tokens: Sequence[int]) -> Array:
    """The logits after a token, a tile of coloured bands, and two more tokens."""
    rows, columns, channels = np.indices((processor.tile, processor.tile, 3))
    pixels = (rows * (1 + channels) + columns // 8 * 8) * 256 // processor.tile % 256
    model.prefill(tokens[:1])
    model.forward_tile(0, processor.normalized(pixels))
    return model.logits_after(tokens[1:3])


def require_image_logits(
    model: Model, processor: ImageProcessor, folder: Path, target: Target
) -> None:
    """Hold a library's image tower to a folder's probe."""
    probe = Probe.load(folder, IMAGE_PROBE_FILE)
    logits = logits_after_tile(model, processor, probe.tokens)
    probe.require(logits, f"After an image, the {target} library's logits")


def prefill_with_tiles(model: Model, prompt: list[int], tiles: Sequence[Tile]) -> Array:
    """The logits after a prompt with images."""
    done = 0
    for tile in tiles:
        if done < tile.start:
            model.prefill(prompt[done : tile.start])
        model.forward_tile(0, tile.pixels())
        done = tile.start + tile.length
    return model.prefill(prompt[done:])
