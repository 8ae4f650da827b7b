"""How much device memory a model takes to serve."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pydantic import BaseModel

from modelkiln._util.tensors import width
from modelkiln._util.text import size
from modelkiln.errors import InputError
from modelkiln.families import Limits, Transformer
from modelkiln.families.layer import TABLES, Attention, GatedDelta, Layer, Mixer
from modelkiln.families.transformer import MAX_BATCH
from modelkiln.manifest.devices import GPU_SHARE
from modelkiln.runtime.engine.cache_sizes import CHECKPOINTS, PAGE, pool_pages
from modelkiln.targets import MAX_RANK
from modelkiln.weights import mix
from modelkiln.weights.cache_layout import CacheLayout, by_layer, in_mlc
from modelkiln.weights.design import Design
from modelkiln.weights.formats import main_format

_CACHE_BUFFERS = 48 * 2**20
_PAGE_TABLE = 1.25
"""Bytes for each token of the KV cache."""
_SHORTEST_CHUNK = 512
"""The shortest prefill chunk to suggest, since each chunk reads all the weights again."""
_WORTH_SAYING = 64 * 2**20


class Memory(BaseModel):
    """Bytes, for one sequence that fills the context."""

    weights: int
    kv_cache: int
    workspace: int
    draft: int = 0
    """All three for a draft model."""
    adapters: int = 0
    vision: int = 0
    """An image tower's weights and workspace."""

    @property
    def total(self) -> int:
        return sum(self.model_dump().values())


class Extras(NamedTuple):
    """What is served beside a model."""

    draft: Design | None = None
    adapter_bytes: int = 0


_NO_EXTRAS = Extras()


def _mixer_values(mixer: Mixer) -> int:
    """One token's values between a mixer's input and its output."""
    if isinstance(mixer, Attention):
        gates = mixer.query_width if mixer.gate == "columns" else 0
        return mixer.query_width + 2 * mixer.key_width + gates
    # A GPU has the delta rule's output in float32 first, and its gate.
    return mixer.inputs + (3 * mixer.width if isinstance(mixer, GatedDelta) else 0)


def _layer_bytes(layer: Layer, hidden: int, narrow: int) -> int:
    """The bytes of one token's activations in a layer."""
    mlp, heads = layer.mlp, _mixer_values(layer.mixer) + layer.mixer.width
    inner = (2 + mlp.gated) * mlp.intermediate * mlp.copies
    routed = mlp.copies * hidden * (narrow + 4) if mlp.experts else 0
    return (max(heads, inner) + 2 * hidden) * narrow + 4 * 4 * hidden + routed


def _lean_layer_bytes(layer: Layer, transformer: Transformer) -> int:
    """One token's activations in a dense float16 layer whose linear kernels fuse activation."""
    mixer, hidden, heads = layer.mixer, transformer.hidden, _mixer_values(layer.mixer)
    narrow = max(hidden, mixer.width) + max(heads, layer.mlp.intermediate)
    if isinstance(mixer, Attention) and not transformer.has_fused_rope:
        narrow += heads + mixer.key_width
    states = 2 + ("mlp_post_norm" in layer.parts) + layer.parallel_residual
    return 2 * narrow + 4 * states * hidden


def _beside_layers(design: Design) -> int:
    """One token's values that the layers read beside the stream, or that a pool needs."""
    attentions, transformer = design.transformer.attentions, design.transformer
    owners = {own.keys_from for own in attentions.values()} - {None}
    shared = sum(_mixer_values(own) for number, own in attentions.items() if number in owners)
    pooled = max((attentions[n].query_width for n in by_layer(design).pooled), default=0)
    return shared + 2 * pooled + 4 * (transformer.input_width - transformer.hidden)


def _cache_bytes(design: Design, layout: CacheLayout) -> int:
    """The keys, values and states of one sequence that fills the context, with its checkpoints."""
    attentions, context = design.transformer.attentions, design.limits.context
    item, chunk = width(main_format(design.quantization).dtype), design.limits.prefill_chunk

    def token(layers: Iterable[int]) -> int:
        return 2 * item * sum(attentions[number].key_width for number in layers)

    pools = (
        token(own) * PAGE * pool_pages(w, 1, context, chunk) for w, own in layout.pools.items()
    )
    paged = math.ceil((token(layout.paged) + _PAGE_TABLE) * context)
    return paged + sum(pools) + (1 + CHECKPOINTS) * layout.state_bytes


def scratch(design: Design, *, lean: bool) -> int:
    """A bound on the activations that are alive at once in a full chunk, and a batch's logits.

    `lean` is for our own libraries. The other bound leaves room for mlc-llm's.
    """
    transformer, narrow = design.transformer, width(main_format(design.quantization).dtype)
    if lean and narrow == 2 and not transformer.has_experts:
        token = max(_lean_layer_bytes(layer, transformer) for layer in transformer.layers)
    else:
        token = max(_layer_bytes(layer, transformer.hidden, narrow) for layer in transformer.layers)
    token += narrow * _beside_layers(design)
    if design.lora:  # the results of A, for three modules and for the one before them
        token += 4 * 4 * MAX_RANK
    logits = 4 * transformer.vocab_size * (1 if lean and not transformer.logit_cap else 2)
    picked = 10 * transformer.hidden if lean else 0  # each sequence's last state, and its norm
    return max(design.limits.prefill_chunk, MAX_BATCH) * token + MAX_BATCH * (logits + picked)


def encoder_scratch(design: Design) -> int:
    """A bound on the activations of a model that keeps no cache, and on their float32 copies."""
    transformer, narrow = design.transformer, width(main_format(design.quantization).dtype)
    return design.step_tokens * max(
        _layer_bytes(layer, transformer.hidden, narrow) + 4 * layer.mlp.intermediate
        for layer in transformer.layers
    )


def _of_encoder(design: Design) -> Memory:
    return Memory(weights=design.weight_bytes, kv_cache=0, workspace=encoder_scratch(design))


def _engine_buffers(design: Design) -> int:
    """What MLC's engine sets aside for one sequence, as `EstimateMemoryUsageOnMode` adds it up."""
    transformer, chunk = design.transformer, design.limits.prefill_chunk
    attention = max(transformer.attentions.values(), key=lambda a: a.query_width)
    narrow = width(main_format(design.quantization).dtype)
    heads = 8 * (attention.heads + 1) + 2 * narrow * (attention.query_width + attention.key_width)
    cache = _CACHE_BUFFERS + 2 * 88 + chunk * heads
    model = 4 * (chunk + 1) + (2 * chunk + 1) * attention.query_width * narrow
    return cache + model + 20 + math.ceil(16.125 * transformer.vocab_size)


def estimate(design: Design, *, lean: bool = False, extras: Extras = _NO_EXTRAS) -> Memory:
    """The sum that MLC's engine makes in `interactive` mode, which doubles a library's scratch.

    The engine takes every cache and buffer for float16, and this counts float32 ones in full.
    `lean` is for our own libraries, whose cache is counted as `kiln serve` lays it out.
    """
    if design.pooling:
        return _of_encoder(design)
    layout, limits = (not lean and in_mlc(design)) or by_layer(design), design.limits
    return Memory(
        weights=design.weight_bytes,
        kv_cache=_cache_bytes(design, layout),
        workspace=2 * scratch(design, lean=lean) + _engine_buffers(design),
        draft=_of_draft(extras.draft, limits.context) if extras.draft else 0,
        adapters=extras.adapter_bytes,
        vision=_of_encoder(design.of_tower).total if design.tower else 0,
    )


def _of_draft(draft: Design, context: int) -> int:
    context = min(context, draft.transformer.context)
    return _with_limits(draft, context, draft.limits.prefill_chunk, lean=True).total


def _with_limits(
    design: Design, context: int, chunk: int, lean: bool, extras: Extras = _NO_EXTRAS
) -> Memory:
    limits = Limits(context, context if design.pooling else min(chunk, context))
    return estimate(replace(design, limits=limits), lean=lean, extras=extras)


def _shorter_chunks(
    design: Design, lean: bool, extras: Extras = _NO_EXTRAS
) -> Iterator[tuple[int, Memory]]:
    """Each shorter prefill chunk that is a power of two, longest first, with its memory."""
    chunk = 2 ** (design.limits.prefill_chunk - 1).bit_length() // 2
    while chunk >= _SHORTEST_CHUNK:
        yield chunk, _with_limits(design, design.limits.context, chunk, lean, extras)
        chunk //= 2


def chunk_advice(design: Design, *, lean: bool) -> str | None:
    """Suggests the longest prefill chunk that adds at most a tenth to the model's memory."""
    asked, least = estimate(design, lean=lean), _with_limits(design, design.limits.context, 1, lean)
    if asked.total <= 1.1 * least.total:
        return None
    for chunk, needed in _shorter_chunks(design, lean):
        if needed.total <= 1.1 * least.total or chunk == _SHORTEST_CHUNK:
            advice = (
                f"A prefill_chunk_size of {chunk} would cut the workspace from "
                f"{size(asked.workspace)} to {size(needed.workspace)}."
            )
            return advice if asked.total - needed.total >= _WORTH_SAYING else None
    return None


def longest_context(
    design: Design, budget: float, *, lean: bool, extras: Extras = _NO_EXTRAS
) -> int:
    """The longest context, up to the model's own or the one asked for, that fits `budget` bytes."""
    limits = design.limits
    fits, too_long = 0, max(limits.context, design.transformer.context) + 1
    while too_long - fits > 1:
        middle = (fits + too_long) // 2
        needed = _with_limits(design, middle, limits.prefill_chunk, lean, extras)
        fits, too_long = (middle, too_long) if needed.total <= budget else (fits, middle)
    return fits


def _about_the_budget(design: Design, left: int) -> str:
    if left >= (smallest := mix.size_range(design.transformer)[0]):
        return f' Or lower max_size to "{left // 1000}kB".'
    return (
        f" As it is, {size(max(left, 0))} is left for the weights, and the smallest "
        f"{design.quantization} has {size(smallest)}."
    )


def misfit(
    design: Design, budget: float, room: str, *, lean: bool, extras: Extras = _NO_EXTRAS
) -> str | None:
    """Why the limits do not fit `budget` bytes, and what would. `room` says whose those are."""
    if (asked := estimate(design, lean=lean, extras=extras)).total <= budget:
        return None
    advice = (
        f"The largest context that fits is {fits}: set max_total_length or context_window_size."
        if (fits := longest_context(design, budget, lean=lean, extras=extras))
        else "No context fits: choose a smaller quantization or model."
    )
    shorter = _shorter_chunks(design, lean, extras)
    if chunks := [n for n, needed in shorter if needed.total <= budget]:
        advice += (
            f" Or keep the context, with a max_input_length or prefill_chunk_size of {chunks[0]}."
        )
    if design.budget:
        advice += _about_the_budget(design, int(budget) - asked.total + asked.weights)
    others = {"draft model": asked.draft, "adapters": asked.adapters, "image tower": asked.vision}
    more = "".join(f", {label} {size(count)}" for label, count in others.items() if count)
    return (
        f"A context of {design.limits.context} needs {size(asked.total)} (weights "
        f"{size(asked.weights)}, KV cache {size(asked.kv_cache)}, workspace "
        f"{size(asked.workspace)}{more}), and {room}. {advice}"
    )


def require_fit(
    design: Design, gpu_memory: int, *, lean: bool, extras: Extras = _NO_EXTRAS
) -> None:
    budget = gpu_memory * GPU_SHARE
    room = f"the engine uses {size(budget)} of a gpu_memory of {size(gpu_memory)}"
    if cause := misfit(design, budget, room, lean=lean, extras=extras):
        raise InputError(cause)


def bytes_a_token(design: Design) -> int:
    """The bytes of weights that decoding one token must read. It only looks a row up in a table."""
    transformer, total = design.transformer, 0
    looked_up = [role for role in TABLES if role != "embed" or "head" in transformer.parts]
    for param in transformer.params():
        if param.role not in looked_up:
            whole = sum(t.loaded_bytes for t in design.format_of(param).stored(param))
            total += whole * transformer.used_weights(param) // math.prod(param.shape)
    # Widths that are still open are taken to grow evenly.
    return total * design.weight_bytes // sum(tensor.loaded_bytes for tensor in design.stored)
