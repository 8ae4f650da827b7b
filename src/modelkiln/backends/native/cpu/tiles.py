"""The inner loop of `gemm` for the layout `tiles`, in each of q4f16_mix's widths.

A tile's rows already lie in the lanes of a vector, so unpacking takes only shifts and masks.
"""

from functools import reduce
from operator import or_

from modelkiln.backends.native.cpu.dispatch import InnerLoop
from modelkiln.backends.native.cpu.isa import Isa
from modelkiln.backends.native.cpu.simd import lane_count, prefetch
from modelkiln.tir import Expr, T, c_arguments, lanes, put, splat, wide
from modelkiln.weights.formats import TILE, TILED, Format, byte_mask

_ROWS = 2 * TILE
_FOURS = 8


def _field(word: Expr, first: int, count: int, to: int) -> Expr:
    """Some bits of each byte, moved to begin at another."""
    moved, width = word, lane_count(word)
    if distance := abs(first - to):
        shift = splat(distance, width, "uint32")
        moved = word >> shift if first > to else word << shift
    return moved & splat(byte_mask(count) << to, width, "uint32")


def _digits(form: Format, words: list[Expr]) -> dict[int, list[Expr]]:
    """A run's codes, four in each lane, by the factor that they count with.

    AVX2 would overflow on a whole byte, and Arm take it as signed, so 8 bits are two digits.
    """
    if form.bits == 8:
        return {1 << first: [T.Bind(_field(w, first, 4, 0)) for w in words] for first in (0, 4)}
    fields = ([_field(words[w], *rest) for w, *rest in form.pieces(n)] for n in range(_FOURS))
    return {1: [T.Bind(reduce(or_, own)) for own in fields]}


def _dot(isa: Isa, form: Format, total: Expr, digits: dict[int, list[Expr]], x: list[Expr]) -> Expr:
    step = {5: 4, 6: 2}.get(form.bits, _FOURS)  # so that the sums of `isa.dot` stay within int16
    for factor, codes in digits.items():
        own = total if factor == 1 else splat(0, isa.lanes, "int32")
        for n in range(0, _FOURS, step):
            own = isa.dot(own, codes[n : n + step], x[n : n + step])
        total = own if factor == 1 else total + own * factor
    return total


@InnerLoop
def multiply_tiles(isa: Isa, bits: int, runs: int, record: int) -> None:
    """Fills each token's sums for two tiles. A token's run is a `record` of that many words.

    The second tile begins `apart` rows after the first, and the next task's `ahead`.
    """
    dtypes = ("float32", "int32", "uint32", "float16")
    counts = ("apart", "ahead", "stride", "tokens")
    sums, records, words, scales, apart, ahead, stride, tokens = c_arguments(dtypes, counts)
    form, count = TILED[bits], isa.lanes

    def scale_at(row: Expr, run: Expr) -> Expr:
        return T.Bind(row * (runs // 2) + (run >> 1) * TILE)

    def add(places: list[Expr], run: Expr) -> None:
        """Adds a run's products with every token, for some vectors of rows."""
        digits, factors = [], []
        for place in places:
            at, lane = T.Bind(wide(place // TILE) * apart * runs + run * TILE), place % TILE
            own = [T.Bind(words[lanes(at * bits + n * TILE + lane, count)]) for n in range(bits)]
            digits.append(_digits(form, own))
            halves = scales[lanes(scale_at(wide(place // TILE) * apart, run) + lane, count)]
            factors.append(T.Bind(halves.astype(f"float32x{count}")))
        with T.serial(tokens) as token:
            start = run * stride + token * record
            inputs = [T.Bind(splat(records[start + n], count)) for n in range(record)]
            for place, codes, factor in zip(places, digits, factors, strict=True):
                high = _dot(isa, form, splat(0, count, "int32"), codes, inputs[:8])
                low = _dot(isa, form, inputs[16], codes, inputs[8:16])
                own = lanes(token * _ROWS + place, count)
                put(sums, own, (high * 256 + low).astype(f"float32x{count}") * factor + sums[own])

    with T.serial(tokens) as token:
        put(sums, lanes(token * _ROWS, _ROWS), splat(0, _ROWS, "float32"))
    with T.serial(wide(runs)) as run:
        for later in (ahead, apart + ahead):
            at = T.Bind(later * runs + run * TILE)
            prefetch(scales[scale_at(later, run)])
            for line in range(bits):
                prefetch(words[at * bits + line * TILE])
        with T.serial(_ROWS // (isa.vectors * count)) as part:
            add([(part * isa.vectors + n) * count for n in range(isa.vectors)], run)
