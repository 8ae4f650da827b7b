"""Compares the stored weights with the source model, token by token."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from modelkiln._util.tensors import Array, Tensor
from modelkiln.errors import CheckError
from modelkiln.reference.layerwise import (
    TABLE_ROWS,
    Network,
    source_reader,
    start_torch,
    stored_reader,
)
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import Settings
from modelkiln.weights.design import Design
from modelkiln.weights.kernels import Kernels


class _Distribution:
    """A softmax at every position, taken a slice of the vocabulary at a time."""

    def __init__(self, targets: torch.Tensor) -> None:
        self.targets = targets
        lowest = torch.full(targets.shape, -torch.inf, dtype=torch.float64, device=targets.device)
        self.log_total, self.best, self.at_target = lowest, lowest, lowest
        self.top = torch.zeros_like(targets)

    def add(self, logits: torch.Tensor, start: int) -> None:
        self.log_total = torch.logaddexp(self.log_total, logits.logsumexp(1).double())
        best, where = logits.max(1)
        self.top = torch.where(best > self.best, where + start, self.top)
        self.best = torch.maximum(self.best, best)
        column = self.targets - start
        picked = logits.gather(1, column.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
        self.at_target = torch.where(
            (column >= 0) & (column < logits.shape[1]), picked, self.at_target
        )

    @property
    def perplexity(self) -> float:
        return float((self.log_total - self.at_target).mean().clamp(max=80).exp())


def measure(
    config: Mapping[str, Any],
    design: Design,
    folder: Path,
    tensors: Mapping[str, Tensor] | None,
    sequences: list[list[int]],
    probe_length: int,
    settings: Settings,
) -> tuple[dict[str, float] | None, Array]:
    """The figures, if there is a source, and the logits after the first `probe_length` tokens."""
    device, decoder = start_torch(settings.thread_count), design.decoder
    network = Network(config, decoder, device, design.limits.context)
    stored = stored_reader(read_shards(folder), design.quantization)
    ids = torch.tensor(sequences if tensors else [sequences[0][:probe_length]], device=device)
    ours = network.hidden_states(stored, ids)
    at_probe = ours[0, probe_length - 1][None]
    ours, targets = ours[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
    source = source_reader(decoder, tensors, Kernels(settings.cache)) if tensors else None
    theirs = network.hidden_states(source, ids)[:, :-1].flatten(0, 1) if source else ours

    got, expected = _Distribution(targets), _Distribution(targets)
    gap = torch.zeros(len(targets), dtype=torch.float64, device=device)
    probe = []
    for start in range(0, decoder.vocab_size, TABLE_ROWS):
        logits = network.logits(stored, torch.cat([at_probe, ours]), start)
        probe.append(logits[0].clone())
        if source:
            reference = network.logits(source, theirs, start)
            before = expected.log_total
            got.add(logits[1:], start)
            expected.add(reference, start)
            # The mean of (source logit - our logit) under the source's distribution so far.
            weights = (reference - expected.log_total.float()[:, None]).exp_()
            gap = gap * (before - expected.log_total).exp() + (
                weights * (reference - logits[1:])
            ).sum(1)
    probe_logits = torch.cat(probe).cpu().numpy()
    if not source:
        return None, probe_logits
    kl = (gap - expected.log_total + got.log_total).mean()
    if not kl.isfinite():
        raise CheckError(
            "The stored weights give logits that are not finite. Try q4f32_1 or q0f32."
        )
    figures = {
        "tokens": len(targets),
        "perplexity": got.perplexity,
        "source_perplexity": expected.perplexity,
        "kl": max(float(kl), 0),
        "top1": float((got.top == expected.top).double().mean()),
    }
    return figures, probe_logits
