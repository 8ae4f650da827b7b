"""The linear kernels against NumPy, at sizes and with values that the small models lack."""

import re
import subprocess
from unittest.mock import patch

import numpy as np
import pytest

from modelkiln.backends.native import linear_cpu, linear_cuda, vectors
from modelkiln.backends.native.linear import Linear
from modelkiln.runtime.probe import relative_error
from modelkiln.targets import host_cpu
from modelkiln.weights.formats import QUANTIZATIONS
from support import CPU, CUDA, tool
from support.kernels import run_kernel

ROWS, COLUMNS = 144, 2240
"""No whole number of a CPU's blocks, of a warp's steps or of a GPU's tiles."""


def matrix(quantization):
    """Its stored tensors, and its values by the format's definition."""
    random, (n, k) = np.random.default_rng(0), np.indices((ROWS, COLUMNS))
    words = random.integers(0, 2**32, ROWS * COLUMNS // 8, "uint32")
    codes, scales = QUANTIZATIONS[quantization].shapes(ROWS, COLUMNS)
    scales = random.uniform(0.002, 0.01, scales).astype("float16")
    if quantization == "q4f16_ft":
        word = n // 4 * (COLUMNS // 2) + k // 64 * 32 + n % 4 * 8 + k % 64 // 32 * 4 + k % 8 // 2
        values = ((words[word] >> 4 * (k % 32 // 8 + 4 * (k % 2)) & 15) - 8.0) * scales[0, n]
        return [words.view("int8").reshape(codes), scales], values
    words = words.reshape(codes)
    return [words, scales], ((words[n, k // 8] >> 4 * (k % 8) & 15) - 7.0) * scales[n, k // 32]


def multiply(folder, target, quantization, batches, **more):
    layer = Linear(QUANTIZATIONS[quantization], ROWS, COLUMNS, "float32", None, False, **more)
    module, (stored, _) = linear_cuda if target == CUDA else linear_cpu, matrix(quantization)
    calls = [[x, *stored, np.zeros((len(x), layer.outputs), "float32")] for x in batches]
    return [out for *_, out in run_kernel(lambda: module.kernel(layer), target, folder, calls)]


def inputs(tokens):
    return np.random.default_rng(1).normal(size=(tokens, COLUMNS)).astype("float16")


@pytest.mark.parametrize("quantization", ["q4f16_1", "q4f16_ft"])
@pytest.mark.parametrize("target", [CPU, CUDA])
def test_any_float16_input_keeps_its_accuracy_and_an_overflow_shows(tmp_path, target, quantization):
    x = inputs(10)
    x[1], x[2], x[3], x[4, 7] = 65504 * np.sign(x[1]), x[2] / 500, 0, 20000
    x[5, 9], x[6, 2000] = np.inf, np.nan
    expected = x[:5].astype(float) @ matrix(quantization)[1].T
    *alone, few, many = multiply(tmp_path, target, quantization, [*x[:7, None], x[:7], x])
    for out in (np.concatenate(alone), few, many):
        assert max(relative_error(out[n], expected[n]) for n in (0, 1, 2, 4)) < 0.001
        assert not out[3].any()
        assert not np.isfinite(out[5:7]).any()


@pytest.mark.parametrize("quantization", ["q4f16_1", "q4f16_ft"])
@pytest.mark.parametrize(("target", "most"), [(CPU, 19), (CUDA, 8)])
def test_a_token_has_the_same_bits_in_any_batch(tmp_path, target, most, quantization):
    x, gated = inputs(most), {"activation": "silu", "gated": True}
    batches = [x[-count:] for count in range(1, most + 1)]
    *parts, whole = multiply(tmp_path, target, quantization, batches, **gated)
    for part in parts:
        np.testing.assert_array_equal(part, whole[-len(part) :])
    gate, up = np.split(x.astype(float) @ matrix(quantization)[1].T, 2, 1)
    assert relative_error(whole, gate / (1 + np.exp(-gate)) * up) < 0.001


@pytest.mark.skipif(host_cpu() != "x86_64", reason="It needs an x86-64 CPU.")
def test_x86_needs_only_avx2_and_the_code_for_other_cpus_gives_the_same_bits(tmp_path):
    (ours,) = multiply(tmp_path, CPU, "q4f16_1", [inputs(9)])
    code = subprocess.check_output([tool("objdump"), "-d", tmp_path / "kernel.so"], text=True)
    assert "vpmaddwd" in code
    assert not re.search(r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)|vpdp", code)
    with patch.object(vectors, "has_avx2", lambda: False):
        (portable,) = multiply(tmp_path, CPU, "q4f16_1", [inputs(9)])
    np.testing.assert_array_equal(portable, ours)
