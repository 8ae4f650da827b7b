"""Has the source model write text of its own, from seeded first tokens."""

from dataclasses import replace

import torch

from modelkiln.families import Param
from modelkiln.quantization.calibrated.cost import WRITTEN_LENGTH, writing_batch
from modelkiln.quantization.calibrated.forward import (
    MATRICES,
    Forward,
    Int8Matrix,
)
from modelkiln.quantization.calibrated.mixers import Tensors
from modelkiln.quantization.calibrated.progress import Progress
from modelkiln.reference.layerwise import TABLE_ROWS


def _int8_table(forward: Forward, param: Param) -> Int8Matrix:
    starts = range(0, param.shape[0], TABLE_ROWS)
    pieces = [Int8Matrix.of(forward.rows(param, start, start + TABLE_ROWS)) for start in starts]
    return Int8Matrix(torch.cat([p.codes for p in pieces]), torch.cat([p.scales for p in pieces]))


def _int8_layer(forward: Forward, number: int) -> Tensors:
    tensors = forward.read(number)
    return tensors | {role: Int8Matrix.of(tensors[role]) for role in MATRICES}


def write(
    forward: Forward, prefix: list[int], active: int, tokens: int, progress: Progress
) -> torch.Tensor:
    """Sample about `tokens` ids below `active`, in sequences that start with `prefix`."""
    transformer, device = forward.transformer, forward.device
    outer = forward.read(None) | {r: _int8_table(forward, p) for r, p in forward.tables.items()}
    layers = [_int8_layer(forward, number) for number in range(len(transformer.layers))]
    length, random = min(WRITTEN_LENGTH, transformer.context), torch.Generator().manual_seed(0)
    ids = torch.zeros(max(tokens // WRITTEN_LENGTH, 1), length, dtype=torch.long)
    # The earlier half of a vocabulary is its commoner half.
    starts = torch.randint(max(active // 2, 1), (len(ids),), generator=random)
    ids[:, : len(prefix)], ids[:, len(prefix)] = torch.tensor(prefix, dtype=torch.long), starts
    ids, draws = ids.to(device), torch.rand(ids.shape, generator=random).to(device)
    size = writing_batch(transformer)
    for batch, chances in zip(ids.split(size), draws.split(size), strict=True):
        past: Tensors = {}
        for at in range(length - 1):
            new = batch[:, at : at + 1]
            x = forward.embed(outer, new, at)
            beside = replace(forward.batch(new), past=past, position=at, length=length)
            for number, tensors in enumerate(layers):
                x = forward.steps(number, tensors, x, beside)[-1]
            if at >= len(prefix):
                last = forward.norm(outer, "final_norm", x[:, 0])
                logits = forward.final_logits(forward.linear(outer, forward.head.role, last))
                totals = logits[:, :active].softmax(1).cumsum(1)
                chosen = torch.searchsorted(totals, chances[:, at, None] * totals[:, -1:])
                batch[:, at + 1] = chosen[:, 0].clamp(max=active - 1)
            progress.advance("writing", len(batch) / len(ids) / (length - 1))
    return ids
