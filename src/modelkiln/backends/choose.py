"""The backends, and which of them does what. There is no falling back from one to another."""

from modelkiln import __version__
from modelkiln._util.machine import installed_version
from modelkiln.backends import mlc, native, reach
from modelkiln.backends.base import Compiler, Converter
from modelkiln.backends.mlc.converter import READS
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.settings import Settings
from modelkiln.source import Source, gptq
from modelkiln.source.adapted import AdaptedSource
from modelkiln.targets import Target, default_targets, host_cpu

BACKENDS = (native.BACKEND, mlc.BACKEND)
"""The first that claims a model converts it. Under `auto`, the last that claims a target has it."""


def local_toolchain(settings: Settings) -> Toolchain:
    fields: dict[str, object] = {
        "modelkiln": __version__,
        "cpu": host_cpu(),
        "quality": all(map(installed_version, ("torch", "transformers"))),
        "default_compiler": settings.compiler,
        "default_targets": default_targets(host_cpu()),
    }
    for backend in BACKENDS:
        fields |= backend.describe(settings)
    if settings.targets:
        fields["default_targets"] = settings.targets
    return Toolchain.model_validate(fields)


def all_compilers(toolchain: Toolchain, settings: Settings) -> dict[str, Compiler]:
    return {b.compiler.name: b.compiler(toolchain, settings) for b in BACKENDS}


def choose_compiler(
    target: Target, asked: str | None, toolchain: Toolchain, settings: Settings
) -> Compiler:
    """The one that was asked for, or else the builder's default."""
    known = all_compilers(toolchain, settings)
    name = asked if asked and asked != "auto" else toolchain.default_compiler
    chosen = known.get(name) or next(c for c in reversed(known.values()) if c.claims(target))
    chosen.require_target(target)
    return chosen


def design_compiler(toolchain: Toolchain, settings: Settings) -> Compiler:
    """The one that makes a library for this CPU from any Design."""
    return native.BACKEND.compiler(toolchain, settings)


def choose_converter(source: Source, quantization: str, settings: Settings) -> Converter:
    candidates = (backend.converter(source, quantization, settings) for backend in BACKENDS)
    chosen = next(converter for converter in candidates if converter.claims())
    if isinstance(source, AdaptedSource) and not chosen.merges:
        raise reach.cannot_merge(quantization)
    if (earlier := gptq.method(source.config)) and not chosen.reads(earlier):
        other = f", or the quantization {READS[earlier]} with mlc-llm" if earlier in READS else ""
        raise InputError(
            f"{source.label} is already quantized with {earlier}, which cannot be turned into "
            f"{quantization}. Use the base model that it was made from{other}. If its weights are "
            "floats again, remove the quantization keys from config.json."
        )
    return chosen
