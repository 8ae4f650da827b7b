"""Calls a library's functions as MLC's engine does, on any device, and checks them against NumPy.

python -m support.engine FOLDER   compares FOLDER/cuda.so on the GPU with FOLDER/cpu.so
"""

import sys
from pathlib import Path

import numpy as np

from modelkiln.checks.smoke import relative_error
from modelkiln.runtime.loading import load_cuda_runtime
from support import THREADS

ACTIVE = 500
PROMPTS = {1: list(range(5, 75)), 2: [9, 8, 7], 3: [400]}


def steps(model):
    """Logits through each of the linear kernels and each of the attention kernels."""
    together = model.step("batch_prefill", PROMPTS)
    more = model.step("prefill", {1: [3, 4, 5, 6, 7]})
    batch = model.step("batch_decode", {sequence: [sequence] for sequence in PROMPTS})
    single = model.step("decode", {2: [11]})
    for sequence in PROMPTS:
        model.forget(sequence)
    return np.concatenate([together, more, batch, single])


def check_batches(model):
    alone = [model.prefill(prompt, sequence) for sequence, prompt in PROMPTS.items()]
    alone += [
        model.prefill([3, 4, 5, 6, 7], 1),
        *(model.decode(s, s) for s in PROMPTS),
        model.decode(11, 2),
    ]
    for sequence in PROMPTS:
        model.forget(sequence)
    assert max(map(relative_error, steps(model), alone)) < 0.005

    # The engine forks sequences that share a prefix, which copies a page.
    from modelkiln.weights.ir import tvm

    model.prefill(PROMPTS[1], 1)
    tvm.get_global_func("vm.builtin.kv_state_fork_sequence")(model.cache, 1, 2, 40)
    model._started.add(2)
    assert relative_error(model.prefill(PROMPTS[1][40:], 2), alone[0]) < 0.005
    for sequence in (1, 2):
        model.forget(sequence)


def call(model, name, *arrays):
    """Returns the result or, from a function that works in place, its first argument."""
    from modelkiln.weights.ir import tvm

    tensors = [
        model.tensor(a, "float32" if np.asarray(a).dtype.kind == "f" else "int32") for a in arrays
    ]
    function = model.vm.module.get_function(name, query_imports=True)
    result = function(*tensors) or tensors[0]
    return (
        result.numpy()
        if isinstance(result, tvm.runtime.Tensor)
        else [part.numpy() for part in result]
    )


def check_logit_functions(model):
    vocab = model.metadata["params"][0]["shape"][0]
    logits = np.random.default_rng(0).normal(0, 3, (3, vocab)).astype(np.float32)
    logits[:, ACTIVE:], logits[0, [7, 9]] = 99, 50

    probs = call(model, "softmax_with_temperature", logits[:, None], [0.0, 0.7, 2.0])[:, 0]
    warm = np.exp(logits[1:, :ACTIVE] / [[0.7], [2.0]])
    np.testing.assert_allclose(probs[1:, :ACTIVE], warm / warm.sum(1, keepdims=True), rtol=1e-4)
    assert (np.flatnonzero(probs[0]).tolist(), probs[0, 7]) == ([7, 9], 0.5)
    assert not probs[:, ACTIVE:].any()

    expected = logits.copy()
    expected[[2, 0], [5, 6]] += [1.5, -2]
    np.testing.assert_allclose(
        call(model, "apply_logit_bias_inplace", logits, [2, 0], [5, 6], [1.5, -2.0]), expected
    )

    logits[2, 3], logits[1, 4] = 8, -1
    expected, penalties = logits.copy(), [[0.5, 0.25, 2.0], [1.0, 0.0, 3.0]]
    expected[2, 3], expected[1, 4] = (8 - 0.5 - 2 * 0.25) / 2, (-1 - 1) * 3
    assert np.array_equal(
        call(model, "apply_penalty_inplace", logits, [2, 1], [0, 1], [3, 4], [2, 1], penalties),
        expected,
    )
    none = np.zeros(0, int)
    assert np.array_equal(
        call(model, "apply_penalty_inplace", logits, [2, 1], none, none, none, penalties), logits
    )

    mask = np.zeros((3, -(-vocab // 32)), np.int32)
    mask[1, :2] = [-(2**31), 0b101]
    expected = logits.copy()
    expected[1] = np.where(np.isin(range(vocab), [31, 32, 34]), logits[1], np.finfo(np.float32).min)
    assert np.array_equal(call(model, "apply_bitmask_inplace", logits, [1], mask), expected)


def check_sampler(model):
    vocab, random = model.metadata["params"][0]["shape"][0], np.random.default_rng(1)
    probs = random.dirichlet(np.full(vocab, 0.2), 3).astype(np.float32)
    rows, uniform, top_p = [2, 0, 1, 1], np.array([0.1, 0.5, 0.73, 0.95]), np.array([0.3, 0.9, 1.0])
    drawn = [np.searchsorted(probs[row].cumsum(), u) for row, u in zip(rows, uniform, strict=True)]
    assert call(model, "multinomial_from_uniform", probs, uniform, rows).tolist() == drawn

    short = np.zeros((1, vocab))
    short[0, [3, 8]] = 0.5, 0.499
    assert call(model, "multinomial_from_uniform", short, [0.0, 0.9999], [0, 0]).tolist() == [3, 8]

    values, ids = call(model, "argsort_probs", probs)
    assert np.array_equal(values, -np.sort(-probs))
    assert np.array_equal(np.take_along_axis(probs, ids, 1), values)

    taken = call(model, "sampler_take_probs", probs, ids, rows, drawn, [0, 1, 2 * vocab + 4])
    ranks = ([0, 0, 2], [0, 1, 4])
    assert [part.tolist() for part in taken] == [
        probs[rows, drawn].tolist(),
        values[ranks].tolist(),
        ids[ranks].tolist(),
    ]

    taken = call(model, "sampler_take_probs", probs, ids, rows, drawn, np.zeros(0, int))
    assert [len(part) for part in taken] == [4, 0, 0]

    inside = values.cumsum(1, dtype=float) - values < np.where(top_p < 1, top_p, 2)[:, None]
    nucleus = values * inside / (values * inside).sum(1, keepdims=True)
    cut = call(model, "renormalize_by_top_p", probs, top_p, np.zeros((3, 3)))
    np.testing.assert_allclose(np.take_along_axis(cut, ids, 1), nucleus, rtol=1e-4, atol=1e-12)
    drawn = [
        ids[row, np.searchsorted(nucleus[row].cumsum(), u)]
        for row, u in zip(rows, uniform, strict=True)
    ]
    assert call(model, "sample_with_top_p", values, ids, uniform, rows, top_p).tolist() == drawn


def main(folder):
    load_cuda_runtime()
    from modelkiln.runtime.model import Model

    cpu, gpu = (
        Model(folder, folder / f"{name}.so", threads=THREADS, gpu=name == "cuda", sequences=4)
        for name in ("cpu", "cuda")
    )
    errors = list(map(relative_error, steps(gpu), steps(cpu)))
    assert all(error < 0.01 for error in errors), errors
    check_logit_functions(gpu)
    check_sampler(gpu)
    print(f"CUDA agrees with the CPU to {max(errors):.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
