"""Holds the engine's shortcuts to plain decoding, on the machine that will take them."""

from collections.abc import Sequence

import numpy as np

from modelkiln.errors import CheckError
from modelkiln.runtime.engine.draws import Draw
from modelkiln.runtime.engine.model import PAGE, Model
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
    decoded = np.array([model.decode(token, 0, adapter) for token in cycled[-_DRAFT:]])
    model.pop_tokens(0, _DRAFT)
    verified = model.step("verify", {0: cycled[-_DRAFT:]}, (), {0: adapter})
    drawn = model.sample([(row, Draw()) for row in range(_DRAFT)]) if model.samples else []
    model.remove_sequence()
    if not np.isfinite(decoded).all():
        return  # which the check of the logits themselves explains
    advice = "Report it, with the library's target and this machine's driver."
    if not (error := relative_error(verified, decoded)) <= MAX_LOGIT_ERROR:
        raise CheckError(f"The logits of a verified draft are {error:.1%} off. {advice}")
    for own, row in zip(drawn, verified, strict=False):
        if not own or own.token != row[: model.vocab_size].argmax():
            raise CheckError(f"The GPU's sampler did not take the likeliest token. {advice}")
