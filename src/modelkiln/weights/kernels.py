"""Calls the converter's kernels. They are compiled once and cached, so converting needs no TVM."""

import ctypes
import os
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np

from modelkiln._util import text
from modelkiln._util.isolate import isolated
from modelkiln._util.tensors import Array
from modelkiln.errors import InputError
from modelkiln.targets import host_cpu
from modelkiln.weights.formats import CAST_STEP, Format
from modelkiln.weights.packing import packed_rows


def _compile(output: Path) -> None:
    from modelkiln.weights.kernel_source import compile_kernels

    compile_kernels(output)


@cache
def _load(cache_folder: Path) -> ctypes.CDLL:
    if host_cpu() == "x86_64" and " avx2" not in Path("/proc/cpuinfo").read_text():
        raise InputError("Converting needs an x86-64 CPU with AVX2. Use a newer machine.")
    sources = ("kernel_source.py", "formats.py", "../tir.py")
    version = text.digest([text.file_sha256(Path(__file__).parent / name) for name in sources])
    library = cache_folder / f"kernels-{host_cpu()}-{version}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            fresh = Path(folder) / library.name
            isolated(partial(_compile, fresh), "Compiling the conversion kernels")
            os.replace(fresh, library)
    return ctypes.CDLL(str(library.absolute()))


def _padded(values: Array, multiple: int) -> Array:
    extra = -values.shape[-1] % multiple
    if extra:
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, extra)])
    return np.ascontiguousarray(values)


class Kernels:
    def __init__(self, cache_folder: Path) -> None:
        self._library = _load(cache_folder)

    def _call(self, name: str, arrays: tuple[Array, Array, Array], rows: int, columns: int) -> None:
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        getattr(self._library, name)(*pointers, ctypes.c_int64(rows), ctypes.c_int64(columns))

    def cast(self, values: Array, source_dtype: str, dtype: str) -> tuple[Array, bool]:
        """`values` in `dtype`, and whether they are all finite there."""
        source = _padded(values.reshape(-1), CAST_STEP)
        result, peak = np.empty(source.size, dtype), np.empty(1, dtype)
        self._call(f"cast_{source_dtype}_{dtype}", (source, result, peak), 1, source.size)
        return result[: values.size].reshape(values.shape), bool(np.isfinite(peak[0]))

    def quantize(self, values: Array, form: Format) -> tuple[Array, Array]:
        """The words and the scales of some rows, a row each. In `ft`, rows go in fours."""
        rows, columns = values.shape
        runs = form.runs(columns)
        if form.layout == "tiles":
            groups = values.reshape(rows, -1, form.group).astype(np.float32)
            steps = (np.abs(groups).max(2, keepdims=True) / form.largest).astype(form.dtype)
            ratios = np.divide(groups, steps, out=np.zeros_like(groups), where=steps != 0)
            codes = np.rint(ratios).clip(-form.zero, form.largest) + form.zero
            return packed_rows(codes.reshape(rows, columns), steps[:, :, 0], form)
        words = np.empty((rows, runs * form.run // form.per_word), np.uint32)
        scales = np.empty((rows, 1 if form.layout == "ft" else runs), form.dtype)
        self._call(form.kernel, (_padded(values, form.run), words, scales), rows, runs * form.run)
        if used := columns % form.run:
            # mlc-llm leaves the slots past the end of a row empty.
            for word in range(1, 5):
                filled = min(max(used - (4 - word) * form.per_word, 0), form.per_word)
                words[:, -word] &= np.uint32(2 ** (filled * form.bits) - 1)
        return words, scales
