"""Packs and unpacks codes with NumPy, for the code that reads weights back or chooses its own."""

from collections.abc import Mapping

import numpy as np

from modelkiln._util.tensors import Array, FileTensor
from modelkiln.families import Param
from modelkiln.weights.formats import WORDS, Format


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
