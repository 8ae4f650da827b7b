"""Compares the stored weights with the source model, token by token."""

from contextlib import ExitStack
from typing import Any

import torch

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.reference.layerwise import TABLE_ROWS, Loaded
from modelkiln.reference.original import Original


class _Distribution:
    """A softmax at every position, taken a slice of the vocabulary at a time."""

    def __init__(self, targets: torch.Tensor) -> None:
        self.targets = targets
        lowest = torch.full(targets.shape, -torch.inf, dtype=torch.float64, device=targets.device)
        self.log_total, self.best, self.at_target = lowest, lowest, lowest
        self.top = torch.zeros_like(targets)

    def add(self, logits: torch.Tensor, start: int) -> None:
        self.log_total = torch.logaddexp(self.log_total, logits.double().logsumexp(1))
        best, where = logits.max(1)
        self.top = torch.where(best > self.best, where + start, self.top)
        self.best = torch.maximum(self.best, best)
        column = self.targets - start
        picked = logits.gather(1, column.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
        inside = (column >= 0) & (column < logits.shape[1])
        self.at_target = torch.where(inside, picked, self.at_target)

    @property
    def perplexity(self) -> float:
        return float((self.log_total - self.at_target).mean().clamp(max=80).exp())


def measure(
    stored: Loaded, source: Loaded | Original, sequences: list[list[int]]
) -> dict[str, float]:
    ids = torch.tensor(sequences, device=stored.network.device)
    ours, theirs = (model.hidden_states(ids)[:, :-1].flatten(0, 1) for model in (stored, source))
    targets = ids[:, 1:].flatten()
    got, expected = _Distribution(targets), _Distribution(targets)
    gap = torch.zeros(len(targets), dtype=torch.float64, device=ids.device)
    for start in range(0, stored.network.transformer.vocab_size, TABLE_ROWS):
        logits, reference = stored.logits(ours, start), source.logits(theirs, start)
        before = expected.log_total
        got.add(logits, start)
        expected.add(reference, start)
        # The mean of (source logit - our logit) under the source's distribution so far.
        weights = (reference.double() - expected.log_total[:, None]).exp_()
        gap = gap * (before - expected.log_total).exp() + (weights * (reference - logits)).sum(1)
    kl = (gap - expected.log_total + got.log_total).mean()
    if not kl.isfinite():
        raise CheckError(
            "The stored weights give logits that are not finite. Try q4f32_1 or q0f32."
        )
    return {
        "tokens": len(targets),
        "perplexity": got.perplexity,
        "source_perplexity": expected.perplexity,
        "kl": max(float(kl), 0),
        "top1": float((got.top == expected.top).double().mean()),
    }


def logits_at(
    model: Loaded | Original, states: torch.Tensor, ends: list[int], vocab_size: int
) -> torch.Tensor:
    """All logits after each number of tokens in `ends`, for one sequence after another."""
    last = states[:, [end - 1 for end in ends]].flatten(0, 1)
    return torch.cat([model.logits(last, start) for start in range(0, vocab_size, TABLE_ROWS)], 1)


def trial_logits(stored: Loaded, tokens: list[int], ends: list[int]) -> tuple[Array, Array]:
    """The logits after each number of tokens in `ends`: exact, and rounded as in float16."""

    def round_second(_module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and len(output) == 2:
            output[1] = output[1].half()

    network = stored.network
    with ExitStack() as hooks:
        for module in network.model.modules():
            hooks.enter_context(module.register_forward_hook(round_second))
        states = stored.hidden_states(torch.tensor([tokens, tokens], device=network.device))
    exact, rounded = logits_at(stored, states, ends, network.transformer.vocab_size).chunk(2)
    return exact.cpu().numpy(), rounded.half().float().cpu().numpy()
