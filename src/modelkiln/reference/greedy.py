"""Decodes with the source, in batches, since each step reads every layer."""

import inspect
from collections.abc import Callable, Collection, Iterator

import torch
import transformers

from modelkiln._util.tensors import Array
from modelkiln.reference.layerwise import TABLE_ROWS, Loaded
from modelkiln.reference.original import Original
from modelkiln.weights.cache_layout import by_layer
from modelkiln.weights.design import Design

Asked = tuple[list[int], int]
"""A prompt's tokens, and the most that its answer may have."""
_STEP_TOKENS = 1024
_CACHE_BYTES = 2**29
_ARGUMENTS = inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if "cache" in _ARGUMENTS else "past_key_values"
"""The name of the KV cache's argument, which changed within transformers 5."""


def batch_size(design: Design, longest: int) -> int:
    """How many sequences of up to `longest` tokens are decoded together."""
    token_bytes = 2 * 4 * sum(own.key_width for own in design.transformer.attentions.values())
    each = token_bytes * longest + by_layer(design).state_bytes
    return min(max(_CACHE_BYTES // each, 1), 64)


def decode(
    source: Loaded | Original,
    design: Design,
    prompts: list[list[int]],
    choose: Callable[[int, Array], int | None],
    device: torch.device,
) -> None:
    """Continue a batch. `choose` takes a prompt's number and logits, and gives a token or ends."""
    width, going = max(map(len, prompts)), list(range(len(prompts)))
    padded = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=device)
    model = source.network.model if isinstance(source, Loaded) else source.model
    mask, cache = padded[:, :0], transformers.DynamicCache(config=model.config)
    while True:
        for ids in padded.split(max(_STEP_TOKENS // len(going), 1), dim=1):
            mask = torch.cat([mask, (ids >= 0).long()], 1)
            positions = (mask.cumsum(1) - 1).clamp(0, design.limits.context - 1)
            options = {"attention_mask": mask, "position_ids": positions[:, -ids.shape[1] :]}
            last = source.hidden_states(ids.clamp(min=0), **options, **{CACHE: cache})[:, -1]
        starts = range(0, design.transformer.vocab_size, TABLE_ROWS)
        logits = torch.cat([source.logits(last, start) for start in starts], 1)
        tokens = list(map(choose, going, logits[:, : design.active_vocab_size].cpu().numpy()))
        if not (kept := [row for row, token in enumerate(tokens) if token is not None]):
            return
        if len(kept) < len(going):
            cache.reorder_cache(torch.tensor(kept, device=device))
            mask, going = mask[kept], [going[row] for row in kept]
        padded = torch.tensor([[tokens[row]] for row in kept], device=device)


def answers(
    source: Loaded | Original,
    design: Design,
    asked: list[Asked],
    stops: Collection[int],
    device: torch.device,
) -> Iterator[list[int]]:
    """The likeliest token at each step, for each prompt."""

    def answer(batch: list[Asked]) -> list[list[int]]:
        said: list[list[int]] = [[] for _ in batch]

        def choose(number: int, logits: Array) -> int | None:
            if (token := int(logits.argmax())) in stops:
                return None
            said[number].append(token)
            return token if len(said[number]) < batch[number][1] else None

        decode(source, design, [prompt for prompt, _ in batch], choose, device)
        return said

    size = batch_size(design, max((len(prompt) + limit for prompt, limit in asked), default=1))
    for start in range(0, len(asked), size):
        yield from answer(asked[start : start + size])
