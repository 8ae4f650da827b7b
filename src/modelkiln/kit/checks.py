"""Calls a library's functions as MLC's engine does, and checks them against NumPy or the CPU."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.kit.encoders import POOLING, check_encoder, check_tower
from modelkiln.kit.tolerance import require_close
from modelkiln.runtime.engine.checks import require_mlc_functions_agree
from modelkiln.runtime.engine.draws import EDIT, SAMPLER, Draw
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.vm import to_numpy
from modelkiln.runtime.probe import relative_error
from modelkiln.targets import adapters_among

ACTIVE = 500
"""The tokens of the small models that are not padding."""
PROMPTS = {1: list(range(5, 75)), 2: [9, 8, 7], 3: [400]}
_DRAWS = 12
_FORK = 66
_MORE = [3, 4, 5, 6, 7]
_STEPS = ["batch_prefill"] * 3 + ["prefill"] + ["batch_decode"] * 3 + ["decode"]


def steps(model: Model) -> Array:
    """Logits through each of the linear kernels and each of the attention kernels."""
    together = model.step("batch_prefill", PROMPTS)
    more = model.step("prefill", {1: _MORE})
    batch = model.step("batch_decode", {sequence: [sequence] for sequence in PROMPTS})
    single = model.step("decode", {2: [11]})
    for sequence in PROMPTS:
        model.remove_sequence(sequence)
    return np.concatenate([together, more, batch, single])


def check_batches(model: Model, batched: Array) -> None:
    """Checks that single and forked sequences give the logits that `steps` gave in batches."""
    model.prefill(PROMPTS[1][:_FORK], 1)
    model.checkpoint(1, "fork")
    rests = PROMPTS | {1: PROMPTS[1][_FORK:]}
    alone = [model.prefill(prompt, sequence) for sequence, prompt in rests.items()]
    alone += [model.prefill(_MORE, 1), *(model.decode(s, s) for s in PROMPTS), model.decode(11, 2)]
    # The engine forks sequences that share a prefix, which copies a page.
    model.fork(1, 4, _FORK, "fork")
    require_close("A forked sequence", model.prefill(rests[1], 4), alone[0], 0.005)
    model.prefill(_MORE, 4)
    child, *_ = model.step("batch_decode", {4: [1], 1: [12], 2: [12]})
    require_close("A forked sequence, beside its parent,", child, alone[4], 0.005)
    _check_verifying(model)
    for sequence in (4, *PROMPTS):
        model.remove_sequence(sequence)
    for name, got, expected in zip(_STEPS, batched, alone, strict=True):
        require_close(f"{name}, against single steps,", got, expected, 0.005)


def _check_verifying(model: Model) -> None:
    """Checks a draft that crosses into another page, beside a sequence that has none.

    Most of it is then rejected, and decoded after all.
    """
    drafts, kept = {2: [20], 1: [21, 22, 23, 24, 25]}, {2: 0, 1: 2}
    verified = model.step("verify", drafts)[[0, 3, 4, 5]]
    for sequence, tokens in drafts.items():
        model.pop_tokens(sequence, len(tokens) - kept[sequence])
    decoded = [model.decode(token, s) for s in drafts for token in drafts[s][kept[s] :]]
    if not np.array_equal(verified, decoded):
        error = relative_error(verified, np.array(decoded))
        raise CheckError(f"A verified draft lacks the bits of decoding it, and is {error:.2g} off.")


def adapter_steps(model: Model, adapters: Sequence[str | None]) -> Array:
    """Logits through each of the kernels, for sequences that take these adapters in turn."""
    chosen = dict(zip(PROMPTS, cycle(adapters)))
    steps: list[tuple[str, Mapping[int, list[int]]]] = [
        ("batch_prefill", PROMPTS),
        ("batch_decode", {sequence: [sequence] for sequence in PROMPTS}),
        ("verify", {2: [20], 1: [21, 22], 3: [23]}),
        *(("decode", {sequence: [11]}) for sequence in PROMPTS),
    ]
    logits = np.concatenate([model.step(*step, (), chosen) for step in steps])
    for sequence in PROMPTS:
        model.remove_sequence(sequence)
    return logits


def check_adapters(gpu: Model, cpu: Model, names: Sequence[str]) -> float:
    """Holds batches of mixed adapters to the CPU's, and returns the greatest error."""
    base, errors = adapter_steps(cpu, [None]), []
    for chosen in ([*names, None], [None, *names], names[-1:]):
        expected = adapter_steps(cpu, chosen)
        if not relative_error(base, expected) > 0.1:
            raise CheckError("The adapters have no effect on the CPU's logits.")
        for got, row in zip(adapter_steps(gpu, chosen), expected, strict=True):
            errors.append(require_close("A step with adapters, against the CPU's,", got, row, 0.01))
    return max(errors)


def _call(model: Model, name: str, *arrays: Any) -> Any:
    """Calls a library's function, and returns its result, or its first argument if in place."""
    tensors = [
        model.vm.tensor(a, "float32" if np.asarray(a).dtype.kind == "f" else "int32")
        for a in arrays
    ]
    result = model.vm[name](*tensors) or tensors[0]
    return list(map(to_numpy, result)) if isinstance(result, list) else to_numpy(result)


def _expect(model: Model, expected: Any, name: str, *arrays: Any) -> None:
    assert_allclose(_call(model, name, *arrays), expected, rtol=1e-6, err_msg=name)


def _logit_count(model: Model) -> int:
    """The whole vocabulary, with its padding. A stored table may have more rows still."""
    count: int = model.step("prefill", {0: [3]}).shape[-1]
    model.remove_sequence(0)
    return count


def check_logit_functions(model: Model) -> None:
    vocab = _logit_count(model)
    logits = np.random.default_rng(0).normal(0, 3, (3, vocab)).astype(np.float32)
    logits[:, ACTIVE:], logits[0, [7, 9]] = 99, 50

    probs = np.zeros_like(logits)
    warm = np.exp(logits[1:, :ACTIVE] / [[0.7], [2.0]])
    probs[0, [7, 9]], probs[1:, :ACTIVE] = 0.5, warm / warm.sum(1, keepdims=True)
    got = _call(model, "softmax_with_temperature", logits[:, None], [0.0, 0.7, 2.0])[:, 0]
    assert_allclose(got, probs, rtol=1e-4, err_msg="softmax_with_temperature")

    expected = logits.copy()
    expected[[2, 0], [5, 6]] += [1.5, -2]
    _expect(model, expected, "apply_logit_bias_inplace", logits, [2, 0], [5, 6], [1.5, -2.0])

    logits[2, 3], logits[1, 4] = 8, -1
    expected, penalties = logits.copy(), [[0.5, 0.25, 2.0], [1.0, 0.0, 3.0]]
    expected[2, 3], expected[1, 4] = (8 - 0.5 - 2 * 0.25) / 2, (-1 - 1) * 3
    seen, none = ([0, 1], [3, 4], [2, 1]), np.zeros(0, int)
    _expect(model, expected, "apply_penalty_inplace", logits, [2, 1], *seen, penalties)
    _expect(model, logits, "apply_penalty_inplace", logits, [2, 1], none, none, none, penalties)

    mask = np.zeros((3, -(-vocab // 32)), np.int32)
    mask[1, :2] = [-(2**31), 0b101]
    expected = logits.copy()
    expected[1] = np.where(np.isin(range(vocab), [31, 32, 34]), logits[1], np.finfo(np.float32).min)
    _expect(model, expected, "apply_bitmask_inplace", logits, [1], mask)


def check_sampler(model: Model) -> None:
    vocab, random = _logit_count(model), np.random.default_rng(1)
    probs = random.dirichlet(np.full(vocab, 0.2), 3).astype(np.float32)
    rows, uniform, top_p = [2, 0, 1, 1], np.array([0.1, 0.5, 0.73, 0.95]), np.array([0.3, 0.9, 1.0])
    drawn = [np.searchsorted(probs[row].cumsum(), u) for row, u in zip(rows, uniform, strict=True)]
    _expect(model, drawn, "multinomial_from_uniform", probs, uniform, rows)

    short = np.zeros((1, vocab))
    short[0, [3, 8]] = 0.5, 0.499
    _expect(model, [3, 8], "multinomial_from_uniform", short, [0.0, 0.9999], [0, 0])

    values, ids = _call(model, "argsort_probs", probs)
    for got in (values, np.take_along_axis(probs, ids, 1)):
        assert_array_equal(got, -np.sort(-probs), err_msg="argsort_probs")

    for offsets in (np.array([0, 1, 2 * vocab + 4]), np.zeros(0, int)):
        taken = _call(model, "sampler_take_probs", probs, ids, rows, drawn, offsets)
        wanted = (probs[rows, drawn], values.ravel()[offsets], ids.ravel()[offsets])
        for got, expected in zip(taken, wanted, strict=True):
            assert_array_equal(got, expected, err_msg="sampler_take_probs")

    inside = values.cumsum(1, dtype=float) - values < np.where(top_p < 1, top_p, 2)[:, None]
    nucleus = values * inside / (values * inside).sum(1, keepdims=True)
    cut = _call(model, "renormalize_by_top_p", probs, top_p, np.zeros((3, 3)))
    assert_allclose(
        np.take_along_axis(cut, ids, 1), nucleus, 1e-4, 1e-12, err_msg="renormalize_by_top_p"
    )
    drawn = [
        ids[row, np.searchsorted(nucleus[row].cumsum(), u)]
        for row, u in zip(rows, uniform, strict=True)
    ]
    _expect(model, drawn, "sample_with_top_p", values, ids, uniform, rows, top_p)


def check_draws(model: Model) -> None:
    """Checks the engine's own sampler, on the logits of a step, at evenly spread random numbers."""
    logits = model.step("batch_prefill", {0: [3, 4]}, [0])[1, : model.vocab_size].astype(float)
    ranked, edits = np.argsort(-logits), np.zeros(2, EDIT)
    edits[:] = [(ranked[0], -np.inf, 1, 0), (ranked[9], 1, 1.3, -0.5)]
    allowed = np.arange(len(logits)) != ranked[1]
    edited = logits[ranked[9]] + 1
    logits[ranked[:2]], logits[ranked[9]] = -np.inf, edited * (1.3 if edited < 0 else 1 / 1.3) + 0.5
    best = np.argsort(-logits)[:6]
    probs = np.exp((logits[best] - logits.max()) / 0.5)
    probs *= probs.cumsum() - probs < 0.8 * probs.sum()
    draws = [Draw(0.5, 6, 0.8, 0, u, edits, allowed) for u in (np.arange(_DRAWS) + 0.5) / _DRAWS]
    greedy, *drawn = model.sample([(1, draw) for draw in [Draw(), *draws]])
    model.remove_sequence()
    counts = [sum(bool(own and own.token == token) for own in drawn) for token in best]
    assert_array_equal([greedy and greedy.token, sum(counts)], [ranked[0], _DRAWS], SAMPLER)
    assert_allclose(counts, _DRAWS * probs / probs.sum(), atol=1, err_msg=SAMPLER)


def check_model(folder: Path, threads: int) -> float:
    """Holds cuda.so to cpu.so, and returns the greatest error of its logits."""
    if (folder / POOLING).exists():
        return check_encoder(folder, threads)
    adapters = adapters_among(sorted(path.name for path in folder.iterdir()))
    load = partial(Model, folder, threads=threads, sequences=4, adapters=adapters)
    cpu, gpu = load(folder / "cpu.so"), load(folder / "cuda.so", gpu=True)
    logits = steps(gpu)
    errors = [
        require_close(f"{name}, against the CPU's,", got, expected, 0.01)
        for name, got, expected in zip(_STEPS, logits, steps(cpu), strict=True)
    ]
    check_batches(gpu, logits)
    require_mlc_functions_agree(gpu, PROMPTS[1])
    if adapters:
        errors.append(check_adapters(gpu, cpu, adapters))
    if "vision" in gpu.metadata:
        errors.append(check_tower(gpu, cpu))
    try:
        check_logit_functions(gpu)
        check_sampler(gpu)
        check_draws(gpu)
    except AssertionError as error:
        raise CheckError(" ".join(str(error).split())[:600]) from None
    return max(errors)
