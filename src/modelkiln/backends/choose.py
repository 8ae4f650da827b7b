"""The backends, and which of them does what. There is no falling back from one to another."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from modelkiln import __version__
from modelkiln._util.gpu import find_gpu, misfit
from modelkiln._util.machine import installed_version
from modelkiln.backends import refusals
from modelkiln.backends.base import Backend, Compiler, Converter
from modelkiln.backends.mlc import installation as mlc
from modelkiln.backends.mlc.compiler import MlcCompiler
from modelkiln.backends.mlc.converter import READS, MlcConverter
from modelkiln.backends.native import installation as native
from modelkiln.backends.native.compiler import NativeCompiler
from modelkiln.backends.native.converter import NativeConverter
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.target_choice import TargetChoice
from modelkiln.settings import Settings
from modelkiln.source import Source, packed
from modelkiln.source.adapted import AdaptedSource
from modelkiln.targets import Target, default_targets, host_cpu

BACKENDS = [
    Backend(MlcConverter, MlcCompiler, mlc.describe),
    Backend(NativeConverter, NativeCompiler, native.describe),
]
"""The first that claims a model converts it. So it is with a target, under `auto`."""


def local_toolchain(settings: Settings) -> Toolchain:
    """What this machine has installed."""
    fields: dict[str, object] = {
        "modelkiln": __version__,
        "cpu": host_cpu(),
        "quality": all(map(installed_version, ("torch", "transformers"))),
        "default_compiler": settings.compiler,
        "default_targets": default_targets(host_cpu()),
        "gpu": find_gpu(),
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
    """The compiler that was asked for, or else the builder's default for that target."""
    known = all_compilers(toolchain, settings)
    name = asked if asked and asked != "auto" else toolchain.default_compiler
    chosen = known.get(name) or next(c for c in known.values() if c.claims(target))
    chosen.require_target(target)
    return chosen


def can_compile(
    compiler: Compiler, target: Target, spec: BuildSpec, config: dict[str, Any]
) -> bool:
    """Whether the compiler accepts that target for the model of `config`, as `spec` asks for it."""
    try:
        compiler.require_target(target)
        compiler.require_model(config, spec.quantization, spec.effective_overrides, target)
    except InputError:
        return False
    return compiler.in_our_engine or not refusals.beyond_mlc(spec, config)


def gpu_libraries(
    present: Mapping[Target, Compiler],
    toolchain: Toolchain,
    settings: Settings,
    accepts: Callable[[Compiler, Target], bool] = lambda *_: True,
) -> dict[Target, Compiler]:
    """The libraries that a builder could add to `present` for a GPU of its own, the best first.

    The compiler of the other GPUs comes first, since it decides which runtimes load them. Then
    come the oldest CUDA and GPU, which the most devices can run.
    """
    asked = toolchain.default_compiler if settings.compiler == "auto" else settings.compiler
    usual = {compiler.name for target, compiler in present.items() if target.sm}
    compilers = all_compilers(toolchain, settings).values()
    found: dict[Target, Compiler] = {}
    for compiler in sorted(compilers, key=lambda compiler: compiler.name not in usual):
        for target in sorted(compiler.targets(), key=Target.rank):
            fits = target.sm and target.cpu == toolchain.cpu and target not in present
            if fits and asked in ("auto", compiler.name) and accepts(compiler, target):
                found.setdefault(target, compiler)
    return found


def target_to_add(
    present: Iterable[Target], candidates: Iterable[Target], toolchain: Toolchain
) -> Target | None:
    """The first of `candidates` that runs on the builder's GPU, unless one of `present` does."""

    def runs(target: Target) -> bool:
        return bool(target.sm) and not misfit(target, toolchain.gpu, toolchain.cpu)

    return None if any(map(runs, present)) else next(filter(runs, candidates), None)


def builder_targets(toolchain: Toolchain, settings: Settings) -> list[TargetChoice]:
    """The builder's default targets, with one for its own GPU if none of those runs on it."""
    choices = [TargetChoice(target=target) for target in toolchain.default_targets]
    candidates = gpu_libraries({}, toolchain, settings)
    if own := target_to_add(map(Target.parse, toolchain.default_targets), candidates, toolchain):
        choices.append(TargetChoice(target=str(own), compiler=candidates[own].name))
    return choices


def design_compiler(toolchain: Toolchain, settings: Settings) -> Compiler:
    """The compiler that makes a library for this CPU from any Design."""
    return NativeCompiler(toolchain, settings)


def named_converter(name: str) -> type[Converter]:
    return next(backend.converter for backend in BACKENDS if backend.converter.name == name)


def claiming_converter(source: Source, quantization: str, settings: Settings) -> Converter:
    """The converter that claims a model, whether or not it can read the source's weights."""
    candidates = (backend.converter(source, quantization, settings) for backend in BACKENDS)
    return next(converter for converter in candidates if converter.claims())


def choose_converter(source: Source, quantization: str, settings: Settings) -> Converter:
    """The converter that claims a model. It must be able to read the source."""
    chosen = claiming_converter(source, quantization, settings)
    if isinstance(source, AdaptedSource) and not chosen.merges:
        raise refusals.cannot_merge(quantization)
    if (earlier := packed.method(source.config)) and not chosen.reads(earlier):
        other = f", or the quantization {READS[earlier]} with mlc-llm" if earlier in READS else ""
        raise InputError(
            f"{source.label} is already quantized with {earlier}, which cannot be turned into "
            f"{quantization}. Use the base model that it was made from{other}. If its weights are "
            "floats again, remove the quantization keys from config.json."
        )
    return chosen
