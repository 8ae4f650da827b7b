"""What calibrating a model takes. It is counted, not timed, so that every plan decides alike."""

import math

from modelkiln.families import Param, Transformer
from modelkiln.weights.cache_layout import matrix_bytes

WRITTEN_LENGTH = 128
CORE_SPEED = 20e9
"""A core's operations a second: two thirds of what one with only AVX2 was seen to do."""
GPU_SPEED = 2e12
"""A GPU's operations a second: a quarter of a T4's peak in float32. It has not been timed."""
_PER_WEIGHT = 3000
"""What searching a scale, rounding and packing cost, counted as operations of a product."""
_CACHE_BYTES = 2**31
_HEAP_GAPS = 3 * 2**29
"""The most that the heap wastes between the states that a backward pass keeps."""
_TORCH_BYTES = 2 * 2**30


def _matrices(transformer: Transformer) -> list[Param]:
    return [p for p in transformer.params() if p.layer is not None and len(p.shape) == 2]


def _tables(transformer: Transformer) -> int:
    return transformer.vocab_size * transformer.hidden * (1 + ("head" in transformer.parts))


def surveyed(tokens: int) -> int:
    """How many of the calibration tokens a tied embedding is quantized for."""
    return min(max(tokens // 4, 2048), tokens)


def work(transformer: Transformer, given: int, written: int, *, mix: bool) -> dict[str, float]:
    """The operations of each phase, for so many tokens of text and of the model's own writing."""
    matrices, tokens, hidden = _matrices(transformer), given + written, transformer.hidden
    shapes = [param.shape for param in matrices]
    body, tables = sum(map(math.prod, shapes)), _tables(transformer)
    used = sum(map(transformer.used_weights, matrices))
    solving = sum((4 * rows + columns / 2) * columns**2 for rows, columns in shapes)
    choosing = surveyed(tokens) * (8 * used + 2 * tables) + 4 * hidden * body
    return {
        "writing": 3 * written * (used + transformer.vocab_size * hidden),
        "survey": 0
        if "head" in transformer.parts
        else used * (2 * (surveyed(tokens) + 1024) + 200),
        "sensitivity": choosing if mix else 0,
        "tables": tables * (4 * hidden + _PER_WEIGHT),
        "layers": used * 7 * tokens + body * (2 * hidden + _PER_WEIGHT) + solving,
    }


def _cache_bytes(transformer: Transformer) -> int:
    """What the layers keep of one sequence that is being written."""
    keys = sum(8 * WRITTEN_LENGTH * own.key_width for own in transformer.attentions.values())
    return keys + sum(map(matrix_bytes, transformer.recurrents.values()))


def writing_batch(transformer: Transformer) -> int:
    return max(_CACHE_BYTES // _cache_bytes(transformer), 1)


def memory(transformer: Transformer, given: int, written: int, *, mix: bool) -> int:
    """Calibration's peak bytes: for a layer with its Hessian, or for the whole model in 8 bits."""
    widest = max(layer.mlp.intermediate for layer in transformer.layers)
    states = 4 * (given + written) * (9 * transformer.hidden + widest)
    states += 2 * (given + written) * (transformer.input_width - transformer.hidden)
    rounding = 24 * transformer.largest_layer + 24 * widest**2 + states
    whole = sum(math.prod(param.shape) for param in _matrices(transformer)) + 2 * _tables(
        transformer
    )
    caches = min(written // WRITTEN_LENGTH, writing_batch(transformer)) * _cache_bytes(transformer)
    writing = whole + caches + 8 * transformer.largest_layer if written else 0
    # The backward pass keeps every layer's input, and all of one layer's activations.
    sampled = 4 * surveyed(given + written)
    inputs = sampled * len(transformer.layers) * transformer.hidden
    kept = inputs + min(3 * inputs, _HEAP_GAPS) + sampled * (24 * transformer.hidden + 12 * widest)
    backward = rounding - states + kept if mix else 0
    return _TORCH_BYTES + max(rounding, writing, backward)
