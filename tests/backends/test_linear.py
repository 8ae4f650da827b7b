"""The linear kernels against NumPy, at sizes and with values that the small models lack."""

import re
import subprocess
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from modelkiln.backends.native.cpu import avx512, simd
from modelkiln.backends.native.cpu import linear as cpu_linear
from modelkiln.backends.native.cuda import linear as cuda_linear
from modelkiln.backends.native.ops.linear import Linear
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
    module, (stored, _) = cuda_linear if target == CUDA else cpu_linear, matrix(quantization)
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


x86 = pytest.mark.skipif(host_cpu() != "x86_64", reason="It needs an x86-64 CPU.")
HAS_AVX512 = "avx512_vnni" in Path("/proc/cpuinfo").read_text().split()
with_avx512 = pytest.mark.skipif(not HAS_AVX512, reason="This CPU has no AVX-512 with VNNI.")


def gated_results(folder, quantization):
    """Of batches of every size that a tile has."""
    x, gated = inputs(15), {"activation": "silu", "gated": True}
    x[1], x[2] = 65504 * np.sign(x[1]), x[2] / 500
    batches = [x[-count:] for count in range(1, len(x) + 1)]
    return np.concatenate(multiply(folder, CPU, quantization, batches, **gated))


@with_avx512
@pytest.mark.parametrize("quantization", ["q4f16_1", "q4f16_ft"])
def test_avx512_and_avx2_give_the_same_bits(tmp_path, quantization):
    here = gated_results(tmp_path, quantization)
    with patch.object(avx512, "_FOUND", "0"):
        np.testing.assert_array_equal(gated_results(tmp_path, quantization), here)


@x86
@pytest.mark.parametrize("quantization", ["q4f16_1", "q4f16_ft"])
def test_the_code_for_other_cpus_gives_the_same_bits(tmp_path, quantization):
    here = gated_results(tmp_path, quantization)
    with patch.object(simd, "has_avx2", lambda: False):
        np.testing.assert_array_equal(gated_results(tmp_path, quantization), here)
    assert f"kiln_avx512_{quantization}" not in machine_code(tmp_path)


@x86
@pytest.mark.parametrize(
    "found",
    [pytest.param(avx512._FOUND, marks=with_avx512, id="AVX-512"), pytest.param("0", id="AVX2")],
)
def test_each_expert_gives_the_bits_of_its_own_matrix(tmp_path, monkeypatch, found):
    """Their rows are no whole number of tasks, and one has no token."""
    x, counts, rows = inputs(15), [7, 0, 1, 5, 2], 27
    (whole,) = multiply(tmp_path, CPU, "q4f16_1", [x])
    monkeypatch.setattr(avx512, "_FOUND", found)
    layer = Linear(QUANTIZATIONS["q4f16_1"], rows, COLUMNS, "float32", None, False, len(counts))
    stored = [a[: len(counts) * rows].reshape(len(counts), rows, -1) for a in matrix("q4f16_1")[0]]
    chosen = np.repeat(np.arange(len(counts), dtype="int32"), counts)
    call = [x, *stored, np.cumsum([0, *counts], dtype="int32"), chosen, np.zeros((15, rows), "f4")]
    ((*_, out),) = run_kernel(lambda: cpu_linear.kernel(layer), CPU, tmp_path, [call])
    expected = np.take_along_axis(whole, chosen[:, None] * rows + np.arange(rows), 1)
    np.testing.assert_array_equal(out, expected)


def machine_code(folder):
    """Of each function."""
    text = subprocess.check_output([tool("objdump"), "-d", folder / "kernel.so"], text=True)
    return dict(re.findall(r"<(\S+)>:\n(.*?)(?:\n\n|\Z)", text, re.DOTALL))


@x86
@pytest.mark.parametrize("quantization", ["q4f16_1", "q4f16_ft"])
def test_x86_needs_only_avx2_outside_one_function(tmp_path, quantization):
    multiply(tmp_path, CPU, quantization, [])
    code, newer = machine_code(tmp_path), r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)|vpdp"
    (name,) = (name for name in code if re.search(newer, code[name]))
    assert name == f"kiln_avx512_{quantization}"
    assert re.search(r"vpdpwssd.*%zmm", code.pop(name))
    assert "vpmaddwd" in "".join(code.values())


@x86
@pytest.mark.parametrize("hidden", [False, pytest.param(True, marks=with_avx512)])
def test_avx512_is_used_just_where_the_cpu_has_it(tmp_path, monkeypatch, hidden):
    monkeypatch.setattr(avx512._Pairs, "added", lambda self, total, *_: total)
    if hidden:
        monkeypatch.setattr(avx512, "_FOUND", "0")
    for out in multiply(tmp_path, CPU, "q4f16_1", [inputs(1), inputs(9)]):
        assert out.all() if hidden or not HAS_AVX512 else not out.any()
