"""Packs and unpacks codes with NumPy, for the code that reads weights back or chooses its own."""

from collections.abc import Iterable, Mapping

import numpy as np

from modelkiln._util.tensors import Array, FileTensor
from modelkiln.families import Param
from modelkiln.weights.formats import TILE, TILED, WORDS, Format, byte_mask


def _slots(form: Format) -> tuple[list[int], Array]:
    order = [form.position(word, slot) for word in range(WORDS) for slot in range(form.per_word)]
    return order, np.arange(form.per_word, dtype=np.uint32) * np.uint32(form.bits)


def pack(codes: Array, form: Format) -> Array:
    """(rows, columns) codes as words, in the order that the quantizing kernel writes them."""
    rows, columns = codes.shape
    order, shifts = _slots(form)
    runs = np.pad(codes, ((0, 0), (0, -columns % form.run))).reshape(rows, -1, form.run)
    slots = runs[:, :, order].reshape(rows, -1, form.per_word).astype(np.uint32)
    words: Array = np.bitwise_or.reduce(slots << shifts, axis=2)
    if form.layout == "ft":
        words = words.reshape(rows // 4, 4, -1, 2 * WORDS).swapaxes(1, 2)
    return words.reshape(rows, -1)


def unpack(words: Array, form: Format, columns: int) -> Array:
    rows = len(words)
    order, shifts = _slots(form)
    if form.layout == "ft":
        words = words.reshape(rows // 4, -1, 4, 2 * WORDS).swapaxes(1, 2).reshape(rows, -1)
    slots = (words[:, :, None] >> shifts).astype(np.uint8) & np.uint8(2**form.bits - 1)
    codes: Array = slots.reshape(rows, -1, form.run)
    if order != sorted(order):
        codes = codes[:, :, np.argsort(order)]
    return codes.reshape(rows, -1)[:, :columns]


def _tiled(rows: Array) -> Array:
    """Has each TILE rows take turns at every column. Rows of zeros fill the last tile."""
    padded = np.pad(rows, ((0, -len(rows) % TILE), (0, 0)))
    return padded.reshape(-1, TILE, rows.shape[1]).swapaxes(1, 2).reshape(padded.shape)


def _untiled(tensor: FileTensor, start: int, stop: int) -> Array:
    tiles, skipped = tensor.rows(start - start % TILE, stop + -stop % TILE), start % TILE
    rows = tiles.reshape(-1, tiles.shape[1], TILE).swapaxes(1, 2).reshape(tiles.shape)
    return rows[skipped : skipped + stop - start]


def _to_planes(codes: Array, form: Format) -> Array:
    fours = np.ascontiguousarray(codes, np.uint8).view(np.uint32).reshape(len(codes), -1, 8)
    words = np.zeros((*fours.shape[:2], form.words), np.uint32)
    for four in range(8):
        for word, first, count, start in form.pieces(four):
            words[:, :, word] |= (fours[:, :, four] >> start & byte_mask(count)) << first
    return words.reshape(len(codes), -1)


def _from_planes(words: Array, form: Format) -> Array:
    runs = words.reshape(len(words), -1, form.words)
    fours = np.zeros((*runs.shape[:2], 8), np.uint32)
    for four in range(8):
        for word, first, count, start in form.pieces(four):
            fours[:, :, four] |= (runs[:, :, word] >> first & byte_mask(count)) << start
    return fours.reshape(len(words), -1).view(np.uint8)


def packed_rows(codes: Array, scales: Array, form: Format) -> tuple[Array, Array]:
    """Some rows' words and scales, as they are written. In `tiles`, the first begins a tile."""
    if form.layout == "tiles":
        return _tiled(_to_planes(codes, form)), _tiled(scales)
    return pack(codes, form), scales


def stored_bits(shards: Mapping[str, FileTensor], params: Iterable[Param]) -> dict[str, int]:
    """The widths that the matrices in `tiles` have, which their shapes show."""
    return {
        param.place: bits
        for param in params
        if len(param.shape) == 2
        for bits, form in TILED.items()
        if (codes := form.stored(param)[0]).name in shards
        and tuple(shards[codes.name].shape) == codes.shape
    }


def read_rows(
    shards: Mapping[str, FileTensor], param: Param, form: Format, start: int, stop: int
) -> Array:
    """Some rows of a parameter in float32, as a library computes them from the stored bytes."""
    stored = [shards[tensor.name] for tensor in form.stored(param)]
    if param.experts:
        stored = [tensor.as_matrix() for tensor in stored]
    if not form.bits:
        return stored[0].rows(start, stop).astype(np.float32)
    rows, columns = param.shape
    codes, scales = stored
    if form.layout == "tiles":
        groups = _from_planes(_untiled(codes, start, stop), form).reshape(
            stop - start, -1, form.group
        )
        steps = _untiled(scales, start, stop).astype(np.float32)[:, :, None]
        return ((groups - np.float32(form.zero)) * steps).reshape(-1, columns)
    if form.layout == "ft":  # `start` and `stop` must be multiples of 4
        codes = FileTensor(codes.path, codes.offset, (rows, columns // form.per_word), "uint32")
    elif form.layout == "columns":
        codes = codes.transposed()
    factors = (scales if form.layout == "rows" else scales.transposed()).rows(start, stop)
    factors = factors.astype(np.float32)
    if form.layout != "ft":
        factors = np.repeat(factors, form.run, axis=1)[:, :columns]
    values = unpack(codes.rows(start, stop), form, columns).astype(np.float32)
    values -= form.zero
    values *= factors
    return values
