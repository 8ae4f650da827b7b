"""The converter's vector kernels, written with TVM's IR builder and compiled to plain C functions.

Each takes (source, codes, scales, rows, columns), as pointers and 64-bit integers. Every step
rounds to the model's dtype, as mlc-llm's do. Working in float32 and rounding afterwards gives the
same bits, because float32 has more than twice float16's precision.
"""

from functools import partial
from pathlib import Path
from typing import Any

from modelkiln._util.linker import link
from modelkiln.targets import host_cpu
from modelkiln.tir import (
    Buffer,
    Expr,
    T,
    c_arguments,
    cpu_target,
    lanes,
    local,
    put,
    splat,
    tirx,
    write_c_functions,
)
from modelkiln.weights.formats import CAST_STEP, QUANTIZATIONS, WORDS, Format

_BITS = {"bfloat16": "uint16", "float16": "uint16", "float32": "uint32"}
_MAGNITUDE = {"uint16": 0x7FFF, "uint32": 0x7FFFFFFF}


def _arguments(*dtypes: str) -> list[Any]:
    return c_arguments(dtypes, ("rows", "columns"))


def _magnitude(bits: Expr, kind: str, count: int) -> Expr:
    """Floats' bits without the sign, which order like absolute values, with NaN highest."""
    return bits & splat(_MAGNITUDE[kind], count, kind)


def _lane_max(vector: Expr, count: int) -> Expr:
    while count > 1:
        vector, count = T.Bind(vector), count // 2
        halves = [tirx.Shuffle([vector], list(range(at, at + count))) for at in (0, count)]
        vector = T.max(*halves)
    return vector


def _cast(source_dtype: str, dtype: str) -> None:
    """Casts `columns` values, and leaves the bits of the largest magnitude in the third buffer."""
    kind, step = _BITS[dtype], CAST_STEP
    source, out, peak, _, count = _arguments(_BITS[source_dtype], kind, kind)
    best = local(step, kind)
    put(best, lanes(0, step), splat(0, step, kind))
    with T.serial(count // step) as i:
        bits = source[lanes(i * step, step)]
        if source_dtype == "bfloat16":
            shifted = bits.astype(f"uint32x{step}") << splat(16, step, "uint32")
            values = T.reinterpret(f"float32x{step}", shifted)
        else:
            values = T.reinterpret(f"{source_dtype}x{step}", bits)
        result = T.Bind(T.reinterpret(f"{kind}x{step}", values.astype(f"{dtype}x{step}")))
        put(out, lanes(i * step, step), result)
        put(best, lanes(0, step), T.max(best[lanes(0, step)], _magnitude(result, kind, step)))
    put(peak, 0, _lane_max(best[lanes(0, step)], step))


def _rounded(value: Expr, dtype: str, count: int) -> Expr:
    if dtype == "float32":
        return value
    return T.Bind(value.astype(f"float16x{count}")).astype(f"float32x{count}")


def _quantize(form: Format) -> None:
    """The kernel that writes codes and scales by row. `columns` is a multiple of the run."""
    kind, run = _BITS[form.dtype], form.run
    source, codes, scales, rows, columns = _arguments(kind, "uint32", form.dtype)
    runs = columns // run
    best = local(8, kind)

    def scale_of(start: Expr, count: Expr) -> Expr:
        put(best, lanes(0, 8), splat(0, 8, kind))
        with (T.unroll if isinstance(count, int) else T.serial)(count // 8) as i:
            bits = _magnitude(source[lanes(start + i * 8, 8)], kind, 8)
            put(best, lanes(0, 8), T.max(best[lanes(0, 8)], bits))
        largest = T.reinterpret(form.dtype, _lane_max(best[lanes(0, 8)], 8)).astype("float32")
        return T.Bind(tirx.Div(largest, tirx.const(form.largest, "float32")).astype(form.dtype))

    with T.serial(rows) as row:
        if form.layout == "ft":
            scale = scale_of(row * columns, columns)
            put(scales, row, scale)
            with T.serial(runs) as i:
                word = row // 4 * (columns // 2) + i // 2 * 32 + row % 4 * 8 + i % 2 * WORDS
                _pack(form, source, row * columns + i * run, scale, codes, word)
        else:
            with T.serial(row * runs, (row + 1) * runs) as i:
                put(scales, i, scale_of(i * run, run))
            with T.serial(row * runs, (row + 1) * runs) as i:
                _pack(form, source, i * run, scales[i], codes, i * WORDS)


def _pack(form: Format, source: Buffer, start: Expr, scale: Expr, codes: Buffer, at: Expr) -> None:
    run = form.run

    def constant(value: int) -> Expr:
        return splat(value, run, "float32")

    values = T.reinterpret(f"{form.dtype}x{run}", source[lanes(start, run)])
    ratio = tirx.Div(values.astype(f"float32x{run}"), splat(scale.astype("float32"), run))
    ratio = _rounded(ratio, form.dtype, run)
    # ft rounds before it adds the zero's code, and the other formats after.
    later = form.zero if form.layout == "ft" else 0
    code = T.Bind(ratio if later else _rounded(ratio + constant(form.zero), form.dtype, run))
    # In this order, the NaN of an all-zero run becomes the code 0, as in mlc-llm.
    low, high = constant(-later), constant(form.zero + form.largest - later)
    code = T.Bind(tirx.Select(code > low, code, low))
    code = tirx.Select(code < high, code, high)
    # Adding 2**23 rounds to a whole number, ties to even, and leaves it in the lowest bits.
    code = T.reinterpret(f"int32x{run}", code + constant(2**23 + later))
    code = T.Bind(code & splat(2**form.bits - 1, run, "int32"))

    def gather(vector: Expr, places: list[tuple[int, int]]) -> Expr:
        return tirx.Shuffle([vector], [form.position(word, slot) for word, slot in places])

    if form.bits == 4:
        small = T.Bind(code.astype(f"uint8x{run}"))
        ordered = gather(small, [(word, slot) for word in range(WORDS) for slot in range(8)])
        pairs = T.Bind(T.reinterpret("uint16x16", ordered))
        packed = (pairs | (pairs >> splat(4, 16, "uint16"))).astype("uint8x16")
    else:
        packed = splat(0, WORDS, "int32")
        for slot in range(form.per_word):
            column = gather(code, [(word, slot) for word in range(WORDS)])
            packed = packed | (column << splat(slot * form.bits, WORDS, "int32"))
    put(codes, lanes(at, WORDS), T.reinterpret(f"uint32x{WORDS}", packed))


def compile_kernels(output: Path) -> None:
    bodies = {
        f"cast_{source}_{dtype}": partial(_cast, source, dtype)
        for source in _BITS
        for dtype in ("float16", "float32")
    } | {f.kernel: partial(_quantize, f) for f in QUANTIZATIONS.values() if f.bits}
    write_c_functions(bodies, cpu_target(host_cpu()), output.with_suffix(".o"))
    link([output.with_suffix(".o")], output, host_cpu())
