"""Greedy decoding of the source, in batches, since each step reads every layer."""

import inspect
from collections.abc import Collection, Iterator

import torch
import transformers

from modelkiln.reference.layerwise import TABLE_ROWS, Loaded
from modelkiln.reference.original import Original
from modelkiln.weights.design import Design

Asked = tuple[list[int], int]
"""A prompt's tokens, and the most that its answer may have."""
_BATCH_TOKENS = 1024
_ARGUMENTS = inspect.signature(transformers.LlamaModel.forward).parameters
_CACHE = "cache" if "cache" in _ARGUMENTS else "past_key_values"
"""The name of the KV cache's argument, which changed within transformers 5."""


def _batches(asked: list[Asked]) -> Iterator[list[Asked]]:
    longest = max((len(prompt) + limit for prompt, limit in asked), default=1)
    size = max(_BATCH_TOKENS // longest, 1)
    return (asked[start : start + size] for start in range(0, len(asked), size))


def answers(
    source: Loaded | Original,
    design: Design,
    asked: list[Asked],
    stops: Collection[int],
    device: torch.device,
) -> Iterator[list[int]]:
    for batch in _batches(asked):
        width = max(len(prompt) for prompt, _ in batch)
        padded = torch.tensor([[-1] * (width - len(p)) + p for p, _ in batch], device=device)
        ids, mask, cache = padded.clamp(min=0), (padded >= 0).long(), transformers.DynamicCache()
        said: list[list[int]] = [[] for _ in batch]
        going = set(range(len(batch)))
        while going:
            positions = (mask.cumsum(1) - 1).clamp(0, design.limits.context - 1)
            options = {"attention_mask": mask, "position_ids": positions[:, -ids.shape[1] :]}
            last = source.hidden_states(ids, **options, **{_CACHE: cache})[:, -1]
            starts = range(0, design.decoder.vocab_size, TABLE_ROWS)
            logits = torch.cat([source.logits(last, start) for start in starts], 1)
            ids = logits[:, : design.active_vocab_size].argmax(1, keepdim=True)
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
            for row, token in enumerate(ids[:, 0].tolist()):
                if row in going and token not in stops:
                    said[row].append(token)
                if token in stops or len(said[row]) == batch[row][1]:
                    going.discard(row)
        yield from said
