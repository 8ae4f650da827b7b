import os
import subprocess
import sys

import numpy as np
import pytest

from modelkiln.backends.native.cpu import attention as cpu_attention
from modelkiln.backends.native.cuda import attention_decode
from modelkiln.families.layer import Attention
from modelkiln.kit.checks import ACTIVE
from modelkiln.kit.models import LIMITS
from modelkiln.runtime.probe import relative_error
from modelkiln.targets import Target
from support import CPU, CUDA, cuda_emulator, reference
from support.cuda_emulator import counting
from support.kernels import run_kernel
from support.libraries import shared_library
from support.models import converted, edit_tensors
from support.shapes import prepare

STEP = """
import sys, pathlib, numpy
from modelkiln.runtime.engine.model import Model
folder = pathlib.Path(sys.argv[1])
model = Model(folder, folder / "library.so", threads=1, gpu="sm" in sys.argv[2])
numpy.save(folder / "logits", [model.prefill([7] * 3), model.prefill([7] * 2), model.decode(7)])
"""


@pytest.mark.parametrize("target", [CPU, CUDA])
def test_scores_far_below_zero_still_attend_as_pythias_do(tmp_path, target):
    def oppose(tensors):
        layer = "model.layers.0.self_attn.{}_proj.weight"
        tensors[layer.format("q")] *= 1024
        tensors[layer.format("k")] = -tensors[layer.format("q")]

    design, source = prepare(tmp_path, "llama-q0f32"), tmp_path / "source"
    edit_tensors(source, oppose)
    converted(source, "q0f32", tmp_path / "opposed", ACTIVE, **LIMITS)
    shared_library(design, Target.parse(target), tmp_path / "opposed" / "library.so")
    driver = cuda_emulator.build_driver(tmp_path / "driver", 126) if target == CUDA else {}
    command = [sys.executable, "-c", STEP, tmp_path / "opposed", target]
    subprocess.run(command, env=os.environ | driver, check=True)
    expected = reference.logits(reference.source_model(source), [7] * 6)[[2, 4, 5]]
    assert relative_error(np.load(tmp_path / "opposed" / "logits.npy"), expected) < 1e-4


def paged(attention, lengths):
    """A decoding kernel's arguments, for sequences whose pages are scattered, and its results."""
    random, width = np.random.default_rng(0), attention.head_dim
    starts = np.cumsum([0, *(-(-length // 16) for length in lengths)])
    table = random.permutation(starts[-1])
    pages = random.normal(size=(starts[-1], 2, attention.kv_heads, 16, width)).astype("float16")
    queries = random.normal(size=(len(lengths), attention.heads, width)).astype("float16")
    mixed, log_weights = np.zeros(queries.shape), np.full(queries.shape[:2], -1e30)
    for entry, length in enumerate(lengths):
        rows = (
            pages[table[starts[entry] : starts[entry + 1]]].astype(float).transpose(1, 2, 0, 3, 4)
        )
        rows = rows.reshape(2, attention.kv_heads, -1, width)[:, :, :length]
        rows = rows.repeat(attention.heads // attention.kv_heads, 1)
        keys, values = rows[:, :, -(attention.window or length) :]
        if length:
            weights = np.exp(np.einsum("hkd,hd->hk", keys, queries[entry]) * 0.3)
            mixed[entry] = np.einsum("hk,hkd->hd", weights, values) / weights.sum(1)[:, None]
            log_weights[entry] = np.log2(weights.sum(1))
    last = np.array(lengths) - 1
    numbers = [np.array(a, "int32") for a in (starts, table, last % 16 + 1, last * 0, last)]
    outputs = [np.zeros_like(queries), np.zeros(queries.shape[:2], "float32")]
    scale = -0.3 if attention.window else 0.3
    return [queries, pages, *numbers, *outputs, 0, 1.0, 1.0, scale], mixed, log_weights


@pytest.mark.parametrize("target", [CPU, CUDA])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "window"),
    [(8, 2, 128, None), (7, 1, 40, 3000), (2, 1, 320, None)],
)
def test_decoding_attends_to_contexts_of_any_length(
    tmp_path, target, heads, kv_heads, width, window
):
    attention = Attention(heads=heads, kv_heads=kv_heads, head_dim=width, rope=None, window=window)
    cases = [paged(attention, lengths) for lengths in ([2032], [2049], [1, 0, 9300], [70, 0, 3])]

    def make():
        if target == CUDA:
            return attention_decode.kernel(attention, "float16")
        return cpu_attention.kernel(attention, "float16", "decode")

    results = run_kernel(make, target, tmp_path, [arguments for arguments, *_ in cases])
    for (*_, got, got_weights), (_, mixed, log_weights) in zip(results, cases, strict=True):
        np.testing.assert_allclose(got, mixed, atol=0.002)
        np.testing.assert_allclose(got_weights, log_weights, rtol=1e-5, atol=1e-4)
    if target == CUDA:
        short, long, _, longer, _, few = (
            launch.blocks for launch in counting.read(tmp_path / "log")
        )
        assert (long, longer, few) == (2 * short, 3 * 3 * short, 3 * short)
