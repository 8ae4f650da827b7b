import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from modelkiln.kit.attention import SCALE, Heads
from modelkiln.kit.checks import ACTIVE
from modelkiln.kit.kernels import attention_kernel
from modelkiln.kit.models import LIMITS
from modelkiln.runtime.probe import relative_error
from modelkiln.targets import Target
from support import CPU, CUDA, cuda_emulator, reference
from support.cuda_emulator import counting
from support.kernels import run_kernels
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


def expected(heads, kind, entries, arguments):
    """The means of the values and their log weights, by the definition."""
    arrays = [a.astype(float) if a.dtype.kind == "f" else a for a in arguments if np.ndim(a)]
    queries, means, log_weights = iter(arrays[0]), [], []
    for entry, (count, length) in enumerate(entries):
        if kind == "fresh":
            stored = np.array(arrays[2:4])[:, arrays[1][entry] :].swapaxes(1, 2)
        else:
            pages, starts, table = arrays[-8:-5]
            stored = pages[table[starts[entry] : starts[entry + 1]]].transpose(1, 2, 0, 3, 4)
            stored = stored.reshape(2, heads.kv_heads, -1, heads.width)
        stored = stored.repeat(heads.heads // heads.kv_heads, 1)
        for stop in range(length - count + 1, length + 1):
            keys, values = stored[:, :, max(stop - (heads.window or stop), 0) : stop]
            scores = np.einsum("hkd,hd->hk", keys, next(queries)) * SCALE
            weights = np.exp(np.tanh(scores / heads.cap) * heads.cap if heads.cap else scores)
            mass = weights.sum(1) if stop else np.ones(heads.heads)
            means.append(np.einsum("hk,hkd->hd", weights, values) / mass[:, None])
            log_weights.append(np.log2(mass) if stop else mass * -1e30)
    return np.array(means), np.array(log_weights)


CASES = [
    ("decode", [(1, 2049)]),
    ("decode", [(1, 1), (1, 0), (1, 2300)]),
    ("decode", [(1, 70 + n) for n in range(33)]),
    ("prefill", [(8, 2052), (1, 3), (3, 66)]),
    ("prefill", [(35, 131), (2, 17)]),
    ("fresh", [(3, 3), (70, 70), (1, 1)]),
]


@pytest.mark.parametrize("target", [CPU, CUDA])
@pytest.mark.parametrize(
    "heads",
    [
        Heads("grouped", 8, 4, 128),
        Heads("odd", 7, 1, 40, window=45, cap=3.0),
        Heads("two_blocks", 1, 1, 200, window=2000),
        Heads("too_wide", 2, 1, 264, window=100),
    ],
    ids=lambda heads: heads.name,
)
def test_every_kernel_attends_to_contexts_of_any_length_and_verifies_as_it_decodes(
    tmp_path, target, heads
):
    calls = [(kind, heads.arguments(kind, entries)) for kind, entries in CASES]
    # The third of the eight queries that were verified, alone, with the later keys not yet there.
    queries, _, pages, _, table, *_ = calls[3][1]
    numbers = [np.int32(a) for a in ([0, 128], table[:128], [15], [0], [2046])]
    calls.append(("decode", [queries[2:3], pages, *numbers, *calls[0][1][-6:]]))
    makers = {kind: partial(attention_kernel, heads, kind, gpu=target == CUDA) for kind, _ in CASES}
    *results, decoded = run_kernels(makers, target, tmp_path, calls)
    for (*_, means, log_weights), case, (_, arguments) in zip(results, CASES, calls, strict=False):
        wanted = expected(heads, *case, arguments)
        np.testing.assert_allclose(means, wanted[0], atol=0.004, err_msg=str(case))
        np.testing.assert_allclose(log_weights, wanted[1], rtol=1e-5, atol=1e-4, err_msg=str(case))
    for alone, verified in zip(decoded[-2:], results[3][-2:], strict=True):
        np.testing.assert_array_equal(alone[0], verified[2])
    if target == CUDA and heads.name == "grouped":
        launches = counting.read(tmp_path / "log")
        assert launches[0].blocks == 4 * 32, "one sequence is cut into slices"
        assert all(launch.on_tensor_cores for launch in launches)
