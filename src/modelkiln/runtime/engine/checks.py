"""Holds the engine's shortcuts to plain decoding, on the machine that will take them."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.runtime.engine.cache_sizes import PAGE
from modelkiln.runtime.engine.draws import Draw
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.vm import builtin, shape_of, to_numpy
from modelkiln.runtime.probe import MAX_LOGIT_ERROR, relative_error

_DRAFT = 3
_TOKENS = PAGE + 1 + _DRAFT
"""The tokens of KV cache that the check takes."""


def require_shortcuts_agree(
    model: Model, tokens: Sequence[int], adapter: str | None = None
) -> None:
    """Fail unless verifying some tokens, and sampling on a GPU, agree with decoding them."""
    if not model.verifies or model.max_model_len < _TOKENS or model.chunk < _DRAFT:
        return
    cycled = np.resize(tokens, _TOKENS).tolist()
    model.prefill(cycled[:-_DRAFT], 0, adapter)
    verified = model.step("verify", {0: cycled[-_DRAFT:]}, (), {0: adapter})
    drawn = model.sample([(row, Draw()) for row in range(_DRAFT)]) if model.samples else []
    model.pop_tokens(0, _DRAFT)
    decoded = np.array([model.decode(token, 0, adapter) for token in cycled[-_DRAFT:]])
    model.remove_sequence()
    if not np.isfinite(decoded).all():
        return  # which the check of the logits themselves explains
    advice = "Report it, with the library's target and this machine's driver."
    if not (error := relative_error(verified, decoded)) <= MAX_LOGIT_ERROR:
        raise CheckError(f"The logits of a verified draft are {error:.1%} off. {advice}")
    for own, row in zip(drawn, verified, strict=False):
        if not own or own.token != row[: model.vocab_size].argmax():
            raise CheckError(f"The GPU's sampler did not take the likeliest token. {advice}")


def logits_in_mlc(model: Model, prompts: Sequence[Sequence[int]]) -> Array:
    """The logits after each prompt, by the calls and caches of MLC's engine.

    All but their last tokens are prefilled in one step, and those are then decoded in one.
    """
    vm, sequences, total = model.vm, tuple(range(len(prompts))), sum(map(len, prompts))
    sizes = (len(prompts), total + PAGE * len(prompts), total, PAGE, 0)
    caches = [vm["create_tir_paged_kv_cache"](*((n,) for n in sizes))]
    if model.metadata["kv_state_kind"] == "hybrid":
        caches.append(vm["create_rnn_state"]((len(prompts),), (1,)))

    def step(function: str, parts: list[Sequence[int]], shape: tuple[int, int], *more: Any) -> Any:
        for cache in caches:
            builtin("kv_state_begin_forward")(cache, sequences, tuple(map(len, parts)))
        x = vm["embed"](vm.tensor(np.concatenate(parts), "int32"), model.params)
        x = builtin("reshape")(x, (*shape, shape_of(x)[1]))
        logits = to_numpy(vm[function](x, *more, *caches, model.params)[0])
        for cache in caches:
            builtin("kv_state_end_forward")(cache)
        return logits

    for cache, sequence in product(caches, sequences):
        builtin("kv_state_add_sequence")(cache, sequence)
    lasts = vm.tensor(np.cumsum([len(prompt) - 1 for prompt in prompts]) - 1, "int32")
    step("batch_prefill", [prompt[:-1] for prompt in prompts], (1, total - len(prompts)), lasts)
    return np.asarray(step("batch_decode", [p[-1:] for p in prompts], (len(prompts), 1))[:, 0])


def require_mlc_functions_agree(model: Model, tokens: Sequence[int]) -> None:
    """Fail unless the functions that a library has only for MLC's engine agree with ours."""
    if not model.has_state or model.metadata["kv_state_kind"] == "none" or model.chunk < _TOKENS:
        return
    prompt = np.resize(tokens, _TOKENS).tolist()
    ours = model.logits_after(prompt)
    error = relative_error(logits_in_mlc(model, [prompt])[0], ours)
    if np.isfinite(ours).all() and not error <= MAX_LOGIT_ERROR:
        raise CheckError(
            f"The logits of the functions for MLC's engine are {error:.1%} off. Report it."
        )
