"""The memory and scratch disk that a stage's pod asks for."""

import math
from collections.abc import Iterable

from modelkiln.backends import memory
from modelkiln.backends.base import Compiler
from modelkiln.pipeline.model import SourceModel
from modelkiln.pipeline.plan.calibration_policy import Choice
from modelkiln.quantization import Plain
from modelkiln.reference.pretrained import is_dequantized
from modelkiln.store.records import Version
from modelkiln.weights.design import Design

_GIB = 2**30


def memory_to_extend(model: SourceModel, compilers: Iterable[Compiler]) -> int:
    """The bytes for a stage that converts nothing, and runs each of `compilers` once."""
    compiling = sum(compiler.memory for compiler in compilers)
    running = model.converter.weight_bytes * 5 // 4 + _GIB + _tower_bytes(model.design)
    return _GIB + max(compiling, running)


def _tower_bytes(design: Design | None) -> int:
    return memory.estimate(design).vision if design and design.tower else 0


def _to_run_the_source(design: Design) -> int:
    transformer = design.transformer
    if design.pooling:  # sentence-transformers has the whole model in float32
        return 6 * sum(math.prod(param.shape) for param in transformer.params()) + 2 * _GIB
    tower = 3 * _tower_bytes(design) + 2 * _GIB if design.tower else 0
    # transformers copies experts as it loads them, and leaves other weights in their files.
    experts = sum(2 * math.prod(param.shape) for param in transformer.params() if param.experts)
    return 16 * transformer.largest_layer + experts + tower + 2 * _GIB


def memory_to_convert(
    model: SourceModel, choice: Choice, compilers: Iterable[Compiler], *, measure: bool
) -> int:
    """The bytes for a stage that makes the weights.

    The compilers run beside the conversion. The checks come after both, one at a time.
    """
    compiling = sum(compiler.memory for compiler in compilers)
    if model.design is None:
        return 2 * _GIB + compiling + model.source.weight_bytes * 3 // 2
    transformer = model.design.transformer
    running = memory.estimate(model.design).weights * 5 // 4 + _GIB + _tower_bytes(model.design)
    measuring = _to_run_the_source(model.design) if measure else 0
    # A pod that has fitted a node so far must still fit it, so it asks for no more than that.
    on_gpu = choice.on_gpu and not model.spec.calibrate
    converting = measuring if on_gpu else choice.method.memory(transformer)
    return _GIB + max(compiling + converting, running, measuring)


def memory_for_adapters(model: SourceModel, *, measure: bool) -> int:
    """The bytes for a stage that keeps the weights and libraries, and checks adapters with them."""
    return memory_to_convert(model, Choice(Plain()), [], measure=measure)


def _source_bytes(model: SourceModel) -> int:
    """The source's files and, if they are packed, the copy in floats that the checks read."""
    config, design = model.source.config, model.design
    if not (design and is_dequantized(config)):
        return model.source.weight_bytes
    width = 4 if config.get("dtype", config.get("torch_dtype")) == "float32" else 2
    floats = width * sum(math.prod(param.shape) for param in design.transformer.params())
    return model.source.weight_bytes + floats + _GIB  # an image tower is copied too


def disk(model: SourceModel, *, fetching: bool) -> int:
    stored = model.converter.weight_bytes + _tower_bytes(model.design)
    return _GIB + stored + (_source_bytes(model) if fetching else 0)


def _larger_weights(model: SourceModel, served: Version | None) -> int:
    return max(model.converter.weight_bytes, served.size if served else 0)


def memory_for_cases(
    model: SourceModel, longest: int, served: Version | None, *, with_source: bool
) -> int:
    """The bytes to answer cases of up to `longest` tokens, with one model loaded at a time."""
    if model.design is None:
        return 2 * _GIB + _larger_weights(model, served) * 3 // 2
    needs = memory.estimate(model.design)
    cache = needs.kv_cache * longest // model.context
    running = max(needs.weights, _larger_weights(model, served)) * 5 // 4 + _GIB + cache
    return _GIB + max(running, _to_run_the_source(model.design) + 2 * cache if with_source else 0)


def disk_for_cases(model: SourceModel, served: Version | None) -> int:
    return _GIB + _larger_weights(model, served) + _source_bytes(model)
