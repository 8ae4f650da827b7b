"""4-bit dot products for a CPU with AVX-512 and VNNI, which a library looks for where it runs.

A vector holds two rows. Each half adds up as the AVX2 code does, so both give the same bits, and
a build's check of one holds for the other. TVM compiles a module for one kind of CPU, so these are
C functions in an object of their own. Layers of all shapes share them, which keeps compiling short.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from modelkiln.backends.native.cpu import gemv, simd
from modelkiln.backends.native.cpu.simd import LANES, concat, prefetch
from modelkiln.backends.native.cpu.tiles import ROWS, Accumulator, Tile, fitting
from modelkiln.backends.native.ops.linear import Operands
from modelkiln.tir import (
    Expr,
    T,
    c_arguments,
    cpu_target,
    lanes,
    on_stack,
    put,
    wide,
    write_c_functions,
)
from modelkiln.weights.formats import QUANTIZATIONS, WORDS, Format

TILES = (Tile(2, 6, 5), Tile(2, 4, 3), Tile(2, 2, 2), Tile(2, 1, 1))
"""Tiles of pairs of rows. With more tokens, the sums would not stay in registers."""
_NAMES = {QUANTIZATIONS[name]: f"kiln_avx512_{name}" for name in ("q4f16_1", "q4f16_ft")}
_FEATURES = ("avx512f", "avx512bw", "avx512vl", "avx512vnni")
_ASKS = "kiln_has_avx512"
_FOUND = " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in _FEATURES)
"""The C expression for whether the CPU and the operating system support AVX-512."""


def covers(dots: gemv.Gemv) -> bool:
    return isinstance(dots, gemv.IntegerGemv) and simd.has_avx2()


def present() -> Expr:
    return T.call_extern("int32", _ASKS) != 0


def fill(task: Accumulator, on: Operands, dots: gemv.Gemv, left: Expr) -> Expr:
    """Fills a task's sums for some of the tokens that are left, and returns for how many."""
    assert isinstance(dots, gemv.IntegerGemv)
    count, places = T.Bind(T.min(left, TILES[0].tokens)), on_stack(2 * ROWS, "int64")
    with T.serial(ROWS) as place:
        row = T.Bind(wide(task.row(place)))
        put(places, place, on.word_index(row, 0))
        put(places, ROWS + place, row * on.layer.runs)
    inputs = dots.inputs[task.token(0) * on.layer.columns]
    firsts = (task.sums[0], inputs, on.weights[0], on.scales(0, 0), places[0])
    arguments = [*map(T.address_of, firsts), wide(task.steps), count]
    T.evaluate(T.call_extern("int32", _NAMES[on.layer.form], *arguments))
    return count


class _Pairs(Accumulator):
    """The function that `fill` calls. `_places` are where rows begin: their words, then scales."""

    rows, width = ROWS // 2, 2 * LANES

    def __init__(self, form: Format) -> None:
        self._zero, self._grouped = form.zero, form.layout != "ft"
        self.dtype = "float32" if self._grouped else "int32"
        dtypes = ("float32", "int16", "uint32", form.dtype, "int64")
        *pointers, self.steps, self.count = c_arguments(dtypes, ("steps", "count"))
        self.sums, self._inputs, self._words, self._scales, self._places = pointers

    def token(self, place: Expr) -> Expr:
        return T.min(wide(place), self.count - 1)

    def row(self, place: Expr) -> Expr:
        return 2 * place

    def weights(self, row: Expr, step: Expr) -> list[Expr]:
        words, scales, ahead = [], [], gemv.PREFETCH_ROWS * self.steps
        for place in (row, row + 1):
            # In `ft`, four rows take turns.
            at = self._places[place] + step * 2 * WORDS * (1 if self._grouped else 4)
            words.append(self._words[lanes(at, 2 * WORDS)])
            prefetch(self._words[at + ahead * 2 * WORDS])
            if self._grouped:
                at = self._places[ROWS + place] + 2 * step
                scales.append(self._scales[lanes(at, 2)])
                prefetch(self._scales[at + ahead * 2])
        return gemv.unpack_int4(concat(*words), concat(*scales) if scales else None, self._zero)

    def added(self, total: Expr, weights: list[Expr], step: Expr) -> Expr:
        inputs = (T.Bind(self._inputs[lanes(step * gemv.PAIR + 16 * n, 16)]) for n in range(4))
        return gemv.integer_sum(total, weights, [concat(half, half) for half in inputs])


def _function(form: Format) -> None:
    pairs = _Pairs(form)
    for tile in fitting(TILES, pairs.count):
        pairs.fill(tile)


def write_called(callers: Sequence[Path], folder: Path) -> list[Path]:
    """Writes the AVX-512 functions that the object files call, and returns the files to link."""
    code = b"".join(path.read_bytes() for path in callers)
    bodies = {name: partial(_function, f) for f, name in _NAMES.items() if name.encode() in code}
    if not bodies:
        return []
    # LLVM makes one instruction of a product and a sum only where it is told that this is fast.
    target = cpu_target("x86_64", *_FEATURES, "fast-dpwssd")
    write_c_functions(bodies, target, folder / "avx512.o")
    (folder / "asks.c").write_text(f"int {_ASKS}(void) {{ return {_FOUND}; }}\n", encoding="utf-8")
    return [folder / "avx512.o", folder / "asks.c"]
