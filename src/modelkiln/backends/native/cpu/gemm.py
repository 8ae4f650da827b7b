"""A linear layer of quantized weights on the CPU, in integers, for any number of tokens.

A token is scaled so that its largest value nearly fills 16 bits, and each value is cut into two
bytes. One byte alone would be twice as fast, and would cost far more accuracy than float16 does.

Rows lie in the lanes of a vector. A run of their weights is unpacked into registers once, and all
the tokens of a pass use it, so a few tokens cost little more than reading the weights.
"""

from contextlib import nullcontext
from functools import partial

from modelkiln.backends.native.cpu import lora
from modelkiln.backends.native.cpu.dispatch import InnerLoop
from modelkiln.backends.native.cpu.halves import HALF, task_count, task_rows
from modelkiln.backends.native.cpu.isa import Isa
from modelkiln.backends.native.cpu.simd import (
    LANES,
    ROUNDER,
    concat,
    exp2,
    lane_count,
    prefetch,
    reduce_lanes,
    regrouped,
    transposed,
)
from modelkiln.backends.native.cpu.tiles import multiply_tiles
from modelkiln.backends.native.ops.linear import Linear, Operands
from modelkiln.tir import (
    Buffer,
    Expr,
    T,
    c_arguments,
    lanes,
    on_stack,
    put,
    splat,
    tirx,
    when,
    wide,
)
from modelkiln.weights.formats import FORMATS, WORDS, Format

_NAMES = {form: name for name, form in FORMATS.items()}
_RUN = 32
_ROWS = 2 * HALF
_RECORD = 17
"""The words of a token's run: 32 high bytes, 32 low bytes, and what the codes' zero adds."""
_LARGEST = 127 * 256
_PASS = 128
"""The most tokens that share one unpacking of the weights."""
_SERIAL_TOKENS = 8
_CONFLICTING_BYTES = 2048


def covers(layer: Linear) -> bool:
    if layer.form.layout == "tiles":
        return True
    is_covered = _NAMES[layer.form] in ("q4f16_1", "q4f16_ft")
    return is_covered and layer.columns % (2 * _RUN) == 0 and layer.outputs >= HALF


def _unpacked_order(form: Format) -> list[int]:
    """Which weight of a run each byte of its unpacked codes is."""
    if form.layout == "tiles":
        return list(range(_RUN))
    return [
        form.position(word, 2 * byte + nibble)
        for word in range(WORDS)
        for nibble in range(2)
        for byte in range(4)
    ]


@InnerLoop
def _quantize(_: Isa, quantization: str) -> None:
    """Writes one token's records, in the order of the unpacked codes, and the value of a unit."""
    form, dtypes = FORMATS[quantization], ("float16", "int32", "float32")
    x, records, unit, runs, stride = c_arguments(dtypes, ("runs", "stride"))
    # A float's bits are in the order of its size, and put NaN above all.
    top, every = on_stack(_RUN, "int16"), lanes(0, _RUN)
    put(top, every, splat(1, _RUN, "int16"))
    with T.serial(runs) as run:
        bits = T.reinterpret(f"int16x{_RUN}", x[lanes(run * _RUN, _RUN)])
        put(top, every, T.max(top[every], bits & splat(2**15 - 1, _RUN, "int16")))
    largest = T.Bind(T.reinterpret("float16", reduce_lanes(top[every], T.max)).astype("float32"))
    put(unit, 0, largest / _LARGEST)
    factor = T.Bind(_LARGEST / largest)
    with T.serial(runs) as run:
        values = x[lanes(run * _RUN, _RUN)].astype(f"float32x{_RUN}")
        rounded = T.reinterpret(f"int32x{_RUN}", values * factor + ROUNDER)
        whole = T.Bind(rounded - T.reinterpret("int32", T.float32(ROUNDER)))
        for part, value in enumerate([(whole + 128) >> splat(8, _RUN, "int32"), whole]):
            ordered = tirx.Shuffle([value.astype(f"int8x{_RUN}")], _unpacked_order(form))
            put(records, lanes(run * stride + 8 * part, 8), T.reinterpret("int32x8", ordered))
        put(records, run * stride + 16, reduce_lanes(whole) * -form.zero)


def _codes(four: list[Expr]) -> list[Expr]:
    """Unpacks a run of some rows, to eight vectors with four of a row's codes in each lane.

    Each block of four lanes of vector n has the words of one row: n, n + 4, and so on.
    """
    count = lane_count(four[0])
    low = splat(0x0F0F0F0F, count, "uint32")
    return [
        T.Bind((word >> splat(shift, count, "uint32")) & low)
        for word in transposed(four)
        for shift in (0, 4)
    ]


@InnerLoop
def _multiply(isa: Isa, quantization: str, columns: int) -> None:
    """Fills each token's 32 sums, a block of runs at a time.

    The second half of the rows begin `apart` after the first, and the next task's `ahead`.
    """
    dtypes = ("float32", "int32", "uint32", "uint32")
    counts = ("apart", "ahead", "stride", "tokens")
    sums, records, words, scales, apart, ahead, stride, tokens = c_arguments(dtypes, counts)
    grouped, count = FORMATS[quantization].layout != "ft", isa.lanes
    runs, row_words = columns // _RUN, columns // 8
    block = 4 if runs % 4 == 0 else 2
    # Such rows compete for a set of the cache, so a whole line of each is first copied to a panel.
    copied = grouped and 4 * row_words % _CONFLICTING_BYTES == 0
    panel, factors = on_stack(block * _ROWS * WORDS, "uint32"), on_stack(block * _ROWS)

    def first_row(place: Expr) -> Expr:
        return T.Bind(wide(place // HALF) * apart + place % HALF)

    def load(place: Expr, run: Expr, length: int) -> list[list[Expr]]:
        """The words of some runs of a vector of rows, in the order that `_codes` takes them."""
        # In `ft`, four rows take turns, each with two runs.
        within = run * WORDS if grouped else ((run >> 1) * 8 + (run & 1)) * WORDS
        start, pitch = T.Bind(first_row(place) * row_words + within), row_words if grouped else 8
        quartets = range(0, count * row_words, 4 * row_words)
        return [
            [words[lanes(start + (quartet + n * pitch), length * WORDS)] for quartet in quartets]
            for n in range(4)
        ]

    def prepare(place: Expr, run: Expr) -> None:
        """Widens a block's scales for a vector of rows, and copies its words if need be."""
        for n, rows in enumerate(load(place, run, block) if copied else []):
            for number, vector in enumerate(regrouped(rows, block)):
                put(panel, lanes((number * _ROWS + place) * WORDS + n * count, count), vector)
        at = T.Bind((first_row(place) * runs + run) >> 1)
        starts = [at + row * runs // 2 for row in range(count)]
        rows = [scales[lanes(own, block // 2) if block > 2 else own] for own in starts]
        for pair, both in enumerate(regrouped(rows, block // 2)):
            for odd in range(2):
                bits = (both >> splat(16 * odd, count, "uint32")).astype(f"uint16x{count}")
                scale = T.reinterpret(f"float16x{count}", bits).astype(f"float32x{count}")
                put(factors, lanes((2 * pair + odd) * _ROWS + place, count), scale)

    def stored(place: Expr, run: Expr, number: Expr) -> list[Expr]:
        if not copied:
            return [concat(*rows) for rows in load(place, run, 1)]
        at = (number * _ROWS + place) * WORDS
        return [T.Bind(panel[lanes(at + n * count, count)]) for n in range(4)]

    def add(places: list[Expr], run: Expr, number: Expr) -> None:
        """Adds a run's products with every token, for some vectors of rows."""
        codes = [_codes(stored(place, run, number)) for place in places]
        with T.serial(tokens) as token:
            record = run * stride + token * _RECORD
            inputs = [T.Bind(splat(records[record + n], count)) for n in range(_RECORD)]
            for place, own in zip(places, codes, strict=True):
                high = isa.dot(splat(0, count, "int32"), own, inputs[:8])
                low = isa.dot(inputs[16], own, inputs[8:16])
                product = (high * 256 + low).astype(f"float32x{count}")
                if grouped:
                    product *= factors[lanes(number * _ROWS + place, count)]
                at = lanes(token * _ROWS + place, count)
                put(sums, at, product + sums[at])

    with T.serial(tokens) as token:
        put(sums, lanes(token * _ROWS, _ROWS), splat(0, _ROWS, "float32"))
    with T.serial(wide(runs // block)) as step:
        if grouped:
            with T.serial(_ROWS // count) as vector:
                prepare(vector * count, step * block)
        with T.serial(block) as number:
            run = T.Bind(step * block + number)
            # The CPU's own prefetcher cannot follow this many rows, so we fetch the next task's.
            for later in (ahead, apart + ahead):
                for line in range(4):
                    prefetch(words[later * row_words + run * HALF * WORDS + 16 * line])
                if grouped:
                    prefetch(scales[later * (runs // 2) + run * (HALF // 2)])
            with T.serial(_ROWS // (isa.vectors * count)) as tile:
                add([(tile * isa.vectors + n) * count for n in range(isa.vectors)], run, number)


class Gemm:
    """Quantizes the tokens, and then gives each task its rows' products with them."""

    def __init__(self, on: Operands) -> None:
        layer = on.layer
        self.tasks = task_count(layer)
        self._name, self._stride = _NAMES[layer.form], on.tokens * _RECORD
        self._records = T.alloc_buffer((layer.runs * self._stride,), "int32")
        self._units = T.alloc_buffer((on.tokens,), "float32")

        def quantize(token: Expr) -> None:
            firsts = on.x[token * layer.columns], self._records[token * _RECORD], self._units[token]
            _quantize.call([self._name], firsts, [layer.runs, self._stride])

        with T.If(on.tokens <= _SERIAL_TOKENS):
            with T.Then(), T.serial(on.tokens) as token:
                quantize(token)
            with T.Else(), T.parallel(on.tokens) as token:
                quantize(token)

    def emit(self, on: Operands, task: Expr) -> None:
        layer, sums = on.layer, on_stack(_PASS * _ROWS)
        firsts, apart = task_rows(layer, task)
        weights = on.weights[on.word_index(firsts[0], 0)], on.scales[on.scale_index(firsts[0], 0)]
        with T.serial((on.tokens + _PASS - 1) // _PASS) as number:
            done = T.Bind(number * _PASS)
            count = T.Bind(T.min(on.tokens - done, _PASS))
            pointers = sums[0], self._records[on.token(done) * _RECORD], *weights
            counts = apart, len(firsts) * HALF, self._stride, count
            if layer.form.layout == "tiles":
                multiply_tiles.call([layer.form.bits, layer.runs, _RECORD], pointers, counts)
            else:
                _multiply.call([self._name, layer.columns], pointers, counts)
            with T.serial(count) as token, T.serial(len(firsts) * HALF // LANES) as vector:
                first = tirx.Select(vector < HALF // LANES, firsts[0], firsts[-1])
                output = T.Bind(first + vector * LANES % HALF)
                at = token * _ROWS + vector * LANES
                finish = partial(self._finish, on, done + token, output, sums, at)
                with when(output < layer.outputs) if layer.padding else nullcontext():
                    lora.with_terms(on, done + token, output, finish)

    def _finish(
        self, on: Operands, token: Expr, output: Expr, sums: Buffer, at: Expr, terms: Buffer
    ) -> None:
        layer, unit = on.layer, T.Bind(self._units[on.token(token)])
        # erf has no vector form.
        has_erf = layer.activation == "gelu" and not layer.of_encoder
        count = T.min(layer.outputs - output, LANES) if layer.padding else LANES
        with (T.serial if has_erf or layer.padding else T.vectorized)(count) as i:
            totals = [sums[at + side * HALF + i] * unit for side in range(layer.sides)]
            if layer.form.layout == "ft":
                rows = (output + i + side * layer.outputs for side in range(layer.sides))
                totals = [total * on.scale(row, 0) for total, row in zip(totals, rows, strict=True)]
            on.finish(token, output + i, lora.plus_terms(totals, terms, i), exp2)
