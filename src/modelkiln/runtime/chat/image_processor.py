"""Resizes an image, cuts it into tiles and gives it tokens, as the model's own processor does."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from modelkiln._util.tensors import Array
from modelkiln.runtime.chat.picture import Picture

_LONGEST_EDGE = 4096
"""Idefics3's processor never makes a side longer."""


@dataclass(frozen=True, kw_only=True)
class ImageProcessor:
    """`image_processor` in a chat config."""

    tile: int
    """The side of the squares that the tower takes, in pixels."""
    tokens: int
    """How many tokens a tile takes."""
    longest_edge: int | None = None
    """What an image's longer side is first scaled to, if anything."""
    splits: bool = False
    """Whether an image is cut into tiles, which a tile of the whole image then follows."""
    resample: int
    rescale: float
    mean: list[float]
    std: list[float]
    placeholder: str
    """What the chat template writes for an image."""
    token: str
    """The token whose embeddings a tile's replace."""
    before: str
    after: str
    """The texts around the tile of the whole image."""
    before_part: str = ""
    """The text before each other tile, with `{}` for its row and its column."""

    def _sizes(self, picture: Picture) -> list[tuple[int, int]]:
        """The width and height after each resizing that comes before any cutting."""
        sizes = [picture.size]
        if self.longest_edge:
            sizes.append(_with_longer_side(sizes[-1], self.longest_edge, 2))
            if self.longest_edge > _LONGEST_EDGE:
                sizes[-1] = _with_longer_side(sizes[-1], _LONGEST_EDGE, 1)
        if self.splits and not picture.low_detail:
            longer = _multiple(max(sizes[-1]), self.tile)
            return [*sizes[1:], _with_longer_side(sizes[-1], longer, self.tile)]
        return [*sizes[1:], (self.tile, self.tile)]

    def _grid(self, picture: Picture) -> tuple[int, int]:
        """The rows and columns of tiles. An image of one tile has none but that of the whole."""
        width, height = self._sizes(picture)[-1]
        return (
            (height // self.tile, width // self.tile) if width * height > self.tile**2 else (0, 0)
        )

    def text(self, picture: Picture) -> str:
        """What takes the place of an image's placeholder."""
        (rows, columns), tokens = self._grid(picture), self.token * self.tokens
        lines = (
            "".join(self.before_part.format(row + 1, n + 1) + tokens for n in range(columns)) + "\n"
            for row in range(rows)
        )
        return "".join([*lines, "\n" if rows else "", self.before, tokens, self.after])

    def cut(self, picture: Picture) -> list[Image.Image]:
        image, side = picture.decoded(), self.tile
        for size in self._sizes(picture):
            image = image.resize(size, self.resample)
        corners = itertools.product(*(range(0, n * side, side) for n in self._grid(picture)))
        parts = [image.crop((left, top, left + side, top + side)) for top, left in corners]
        return [*parts, image.resize((side, side), self.resample)]

    def normalized(self, pixels: Image.Image | Array) -> Array:
        factors = self.rescale / np.array(self.std), np.divide(self.mean, self.std)
        scale, shift = (factor.astype(np.float32) for factor in factors)
        return np.asarray(np.asarray(pixels) * scale - shift, np.float32)

    def tiles(self, prompt: list[int], token: int, pictures: Sequence[Picture]) -> "list[Tile]":
        """Where each of the pictures' tiles lies in a prompt, by the id of `token`."""
        starts = iter([place for place, own in enumerate(prompt) if own == token][:: self.tokens])
        return [
            Tile(next(starts), self.tokens, image, number)
            for image in (_TiledImage(self, picture) for picture in pictures)
            for number in range(math.prod(self._grid(image.picture)) + 1)
        ]


def _multiple(count: int, step: int) -> int:
    return -(-count // step) * step


def _with_longer_side(size: tuple[int, int], longer: int, step: int) -> tuple[int, int]:
    """A size with another longer side, and the shorter one rounded up to a multiple of `step`."""
    ratio = size[0] / size[1]  # the processor's own roundings decide the number of tiles
    shorter = max(_multiple(int(longer / ratio if ratio >= 1 else longer * ratio), step), 1)
    return (longer, shorter) if ratio >= 1 else (shorter, longer)


class _TiledImage:
    """Keeps an image's tiles only while they are prefilled. A cached prefix needs none."""

    def __init__(self, processor: ImageProcessor, picture: Picture) -> None:
        self._processor, self.picture, self._tiles = processor, picture, list[Image.Image]()

    def pixels(self, number: int) -> Array:
        tiles = self._tiles or self._processor.cut(self.picture)
        self._tiles = tiles if number + 1 < len(tiles) else []
        return self._processor.normalized(tiles[number])


class Tile(NamedTuple):
    """The tokens of a prompt that one run of the tower gives."""

    start: int
    length: int
    image: _TiledImage
    number: int

    @property
    def digest(self) -> bytes:
        """What tells its image from any other. The tokens before it tell it from its others."""
        return self.image.picture.digest

    def pixels(self) -> Array:
        """Its normalized pixels, by row, column and channel."""
        return self.image.pixels(self.number)


def pixel_values(tiles: Iterable[Tile]) -> Array:
    """The tiles as transformers takes them: by tile, channel, row and column."""
    return np.array([tile.pixels() for tile in tiles]).transpose(0, 3, 1, 2)
