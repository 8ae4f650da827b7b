"""How much device memory a model takes to serve."""

from dataclasses import replace

from pydantic import BaseModel

from modelkiln._util.tensors import width
from modelkiln._util.text import size
from modelkiln.errors import InputError
from modelkiln.families import Decoder, Limits
from modelkiln.families.decoder import MAX_BATCH
from modelkiln.families.layer import Layer
from modelkiln.weights.design import Design
from modelkiln.weights.formats import main_format, stored_tensors

USABLE = 0.85
"""The share of a device's memory that MLC's engine uses by default."""
_ENGINE = 48 * 2**20


class Memory(BaseModel):
    """Bytes, for one sequence that fills the context."""

    weights: int
    kv_cache: int
    workspace: int

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.workspace


def _layer_bytes(layer: Layer, hidden: int, narrow: int) -> int:
    """Of one token's activations."""
    attention, mlp = layer.attention, layer.mlp
    heads = 2 * (attention.query_width + attention.key_width)
    inner = (2 + mlp.gated) * mlp.intermediate * mlp.copies
    routed = mlp.copies * hidden * (narrow + 4) if mlp.experts else 0
    return (max(heads, inner) + 2 * hidden) * narrow + 4 * 4 * hidden + routed


def scratch(decoder: Decoder, dtype: str, limits: Limits) -> int:
    """A bound on the activations that are alive at once in a full chunk, and a batch's logits."""
    token = max(_layer_bytes(layer, decoder.hidden, width(dtype)) for layer in decoder.layers)
    return max(limits.prefill_chunk, MAX_BATCH) * token + 2 * 4 * MAX_BATCH * decoder.vocab_size


def estimate(design: Design) -> Memory:
    """The engine charges twice the scratch memory that a library declares, so this does too."""
    decoder, quantization, limits = design.decoder, design.quantization, design.limits
    dtype = main_format(quantization).dtype
    token = 2 * sum(layer.attention.key_width for layer in decoder.layers) * width(dtype)
    return Memory(
        weights=sum(tensor.loaded_bytes for tensor in stored_tensors(decoder, quantization)),
        kv_cache=token * limits.context,
        workspace=2 * scratch(decoder, dtype, limits) + _ENGINE,
    )


def require_fit(design: Design, gpu_memory: int) -> None:
    limits = design.limits

    def needed(context: int) -> Memory:
        return estimate(replace(design, limits=Limits(context, min(limits.prefill_chunk, context))))

    budget, asked = gpu_memory * USABLE, needed(limits.context)
    if asked.total <= budget:
        return
    fits, too_long = 0, limits.context
    while too_long - fits > 1:
        middle = (fits + too_long) // 2
        fits, too_long = (middle, too_long) if needed(middle).total <= budget else (fits, middle)
    advice = (
        f"The largest context that fits is {fits}: set max_total_length or context_window_size."
        if fits
        else "No context fits: choose a smaller quantization or model."
    )
    raise InputError(
        f"A context of {limits.context} needs {size(asked.total)} (weights {size(asked.weights)}, "
        f"KV cache {size(asked.kv_cache)}, workspace {size(asked.workspace)}), and the engine "
        f"uses {size(budget)} of a gpu_memory of {size(gpu_memory)}. {advice}"
    )
