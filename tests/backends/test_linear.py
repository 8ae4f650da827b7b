"""The linear kernels against NumPy, at sizes and with values that the small models lack."""

import numpy as np
import pytest

from modelkiln.backends.native.cpu import linear as cpu_linear
from modelkiln.backends.native.cuda import linear as cuda_linear
from modelkiln.backends.native.ops.linear import Linear
from modelkiln.runtime.engine.model import FEW_TOKENS
from modelkiln.runtime.probe import relative_error
from modelkiln.weights.formats import FORMATS
from support import CPU, CUDA
from support.kernels import run_kernel

ROWS, COLUMNS = 144, 2240
"""No whole number of a CPU's blocks, of a warp's steps or of a GPU's tiles."""
MIXED = [f"q4f16_mix_{bits}" for bits in (3, 4, 5, 6, 8)]


def matrix(quantization):
    """Its stored tensors, and its values by the format's definition."""
    random, (n, k) = np.random.default_rng(0), np.indices((ROWS, COLUMNS))
    bits = FORMATS[quantization].bits
    words = random.integers(0, 2**32, ROWS * COLUMNS * bits // 32, "uint32")
    codes, scales = FORMATS[quantization].shapes(ROWS, COLUMNS)
    scales = (random.uniform(0.002, 0.01, scales) * 2.0 ** (4 - bits)).astype("float16")
    if "mix" in quantization:
        run, four, code, start = n // 16 * (COLUMNS // 32) + k // 32, k % 32 // 4, 0, 0
        for plane in {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}[bits]:
            word = words[(run * bits + start + four % plane) * 16 + n % 16]
            code += (word >> k % 4 * 8 + four // plane * plane) % 2**plane << start
            start += plane
        values = (code - 2.0 ** (bits - 1) + 1) * scales.flat[run // 2 * 16 + n % 16]
        return [words.reshape(codes), scales], values
    if quantization == "q4f16_ft":
        word = n // 4 * (COLUMNS // 2) + k // 64 * 32 + n % 4 * 8 + k % 64 // 32 * 4 + k % 8 // 2
        values = ((words[word] >> 4 * (k % 32 // 8 + 4 * (k % 2)) & 15) - 8.0) * scales[0, n]
        return [words.view("int8").reshape(codes), scales], values
    words = words.reshape(codes)
    return [words, scales], ((words[n, k // 8] >> 4 * (k % 8) & 15) - 7.0) * scales[n, k // 32]


def multiply(folder, target, quantization, batches, **more):
    layer = Linear(FORMATS[quantization], ROWS, COLUMNS, "float32", None, False, **more)
    module, (stored, _) = cuda_linear if target == CUDA else cpu_linear, matrix(quantization)
    calls = [[x, *stored, np.zeros((len(x), layer.outputs), "float32")] for x in batches]
    return [out for *_, out in run_kernel(lambda: module.kernel(layer), target, folder, calls)]


def inputs(tokens):
    return np.random.default_rng(1).normal(size=(tokens, COLUMNS)).astype("float16")


@pytest.mark.parametrize("quantization", ["q4f16_1", "q4f16_ft", *MIXED])
@pytest.mark.parametrize("target", [CPU, CUDA])
def test_any_float16_input_keeps_its_accuracy_and_an_overflow_shows(tmp_path, target, quantization):
    x = inputs(70)
    x[1], x[2], x[3], x[4, 7] = 65504 * np.sign(x[1]), x[2] / 500, 0, 20000
    x[5, 9], x[6, 2000] = np.inf, np.nan
    expected = x[:5].astype(float) @ matrix(quantization)[1].T
    *alone, few, many = multiply(tmp_path, target, quantization, [*x[:7, None], x[:7], x])
    for out in (np.concatenate(alone), few, many):
        assert max(relative_error(out[n], expected[n]) for n in (0, 1, 2, 4)) < 0.001
        assert not out[3].any()
        assert not np.isfinite(out[5:7]).any()
    assert relative_error(many[7:], x[7:].astype(float) @ matrix(quantization)[1].T) < 0.001


@pytest.mark.parametrize("quantization", ["q4f16_1", "q4f16_ft", "q4f16_mix_6"])
@pytest.mark.parametrize(("target", "most"), [(CPU, 131), (CUDA, FEW_TOKENS)])
def test_a_token_has_the_same_bits_in_any_batch(tmp_path, monkeypatch, target, most, quantization):
    if quantization in MIXED:  # whose gates are whole tiles
        monkeypatch.setitem(globals(), "ROWS", 160)
    x, gated = inputs(most), {"activation": "silu", "gated": True}
    batches = [x[-count:] for count in (1, 2, 7, 8, 9, most)]
    *parts, whole = multiply(tmp_path, target, quantization, batches, **gated)
    for part in parts:
        np.testing.assert_array_equal(part, whole[-len(part) :])
    gate, up = np.split(x.astype(float) @ matrix(quantization)[1].T, 2, 1)
    assert relative_error(whole, gate / (1 + np.exp(-gate)) * up) < 0.001


@pytest.mark.parametrize("columns", [4096, 2176], ids=["copied to a panel", "in fours"])
def test_a_cpu_multiplies_rows_of_whole_cache_lines(tmp_path, monkeypatch, columns):
    monkeypatch.setitem(globals(), "COLUMNS", columns)
    (out,) = multiply(tmp_path, CPU, "q4f16_1", [x := inputs(3)])
    assert relative_error(out, x.astype(float) @ matrix("q4f16_1")[1].T) < 0.001


@pytest.mark.parametrize(("form", "rows"), [("q4f16_1", 27), ("q4f16_mix_5", 16)])
@pytest.mark.parametrize("target", [CPU, CUDA])
def test_each_expert_gives_the_bits_of_its_own_matrix(tmp_path, target, form, rows):
    """Their rows are no whole number of tasks, and one has no token."""
    x, counts = inputs(18), [10, 0, 1, 5, 2]
    (tmp_path / "whole").mkdir()
    (whole,) = multiply(tmp_path / "whole", target, form, [x])
    layer = Linear(FORMATS[form], rows, COLUMNS, "float32", None, False, len(counts))
    stored = [a[: len(counts) * rows].reshape(len(counts), rows, -1) for a in matrix(form)[0]]
    chosen = np.repeat(np.arange(len(counts), dtype="int32"), counts)
    call = [x, *stored, np.cumsum([0, *counts], dtype="int32"), chosen, np.zeros((18, rows), "f4")]
    module = cuda_linear if target == CUDA else cpu_linear
    ((*_, out),) = run_kernel(lambda: module.kernel(layer), target, tmp_path, [call])
    expected = np.take_along_axis(whole, chosen[:, None] * rows + np.arange(rows), 1)
    np.testing.assert_array_equal(out, expected)
