"""The backends, and which of them does what. There is no falling back from one to another."""

from collections.abc import Iterable, Mapping
from typing import Any

from modelkiln import __version__
from modelkiln._util.gpu import Gpu, find_gpu, runs_on
from modelkiln._util.machine import installed_version
from modelkiln.backends import capabilities, mlc, native
from modelkiln.backends.base import Compiler, Converter
from modelkiln.backends.mlc.converter import READS
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.target_choice import TargetChoice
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
    """The one that was asked for, or else the builder's default."""
    known = all_compilers(toolchain, settings)
    name = asked if asked and asked != "auto" else toolchain.default_compiler
    chosen = known.get(name) or next(c for c in reversed(known.values()) if c.claims(target))
    chosen.require_target(target)
    return chosen


def can_compile(
    compiler: Compiler, target: Target, spec: BuildSpec, config: dict[str, Any]
) -> bool:
    """Whether the compiler accepts that target for the model of `config`, as `spec` asks for it."""
    try:
        compiler.require_target(target)
        compiler.require_model(config, spec.quantization, capabilities.overrides_of(spec), target)
    except InputError:
        return False
    return True


def _fits(target: Target, cpu: str, gpu: Gpu) -> bool:
    if not (target.cpu == cpu and target.cuda and target.sm):
        return False
    return runs_on(target.sm, gpu.sm) and target.cuda // 10 <= gpu.cuda // 10


def _gpu_candidates(
    targets: Iterable[Target], toolchain: Toolchain, settings: Settings
) -> list[tuple[Target, Compiler]]:
    """The libraries that would run on the builder's GPU, best first, if none of `targets` does."""
    cpu, gpu = toolchain.cpu, toolchain.gpu
    if gpu is None or any(_fits(target, cpu, gpu) for target in targets):
        return []
    asked = toolchain.default_compiler if settings.compiler == "auto" else settings.compiler
    return [
        (target, compiler)
        for compiler in reversed(all_compilers(toolchain, settings).values())
        if asked in ("auto", compiler.name)
        # The oldest CUDA and GPU of its generation, which the most devices can run.
        for target in sorted(compiler.targets(), key=Target.rank)
        if _fits(target, cpu, gpu)
    ]


def library_for_gpu(
    libraries: Mapping[Target, Compiler],
    spec: BuildSpec,
    config: dict[str, Any],
    toolchain: Toolchain,
    settings: Settings,
) -> tuple[Target, Compiler] | None:
    """What to add to a model's `libraries`, so that one runs on the builder's own GPU.

    The compiler of their other GPUs comes first, since it decides which runtimes load them.
    """
    usual = {compiler.name for target, compiler in libraries.items() if target.sm}
    candidates = _gpu_candidates(libraries, toolchain, settings)
    candidates.sort(key=lambda candidate: candidate[1].name not in usual)
    return next(((t, c) for t, c in candidates if can_compile(c, t, spec, config)), None)


def builder_targets(toolchain: Toolchain, settings: Settings) -> list[TargetChoice]:
    """The builder's default targets, with one for its own GPU if none of those runs on it."""
    own = _gpu_candidates(map(Target.parse, toolchain.default_targets), toolchain, settings)
    return [
        *(TargetChoice(target=target) for target in toolchain.default_targets),
        *(TargetChoice(target=str(t), compiler=compiler.name) for t, compiler in own[:1]),
    ]


def design_compiler(toolchain: Toolchain, settings: Settings) -> Compiler:
    """The one that makes a library for this CPU from any Design."""
    return native.BACKEND.compiler(toolchain, settings)


def choose_converter(source: Source, quantization: str, settings: Settings) -> Converter:
    candidates = (backend.converter(source, quantization, settings) for backend in BACKENDS)
    chosen = next(converter for converter in candidates if converter.claims())
    if isinstance(source, AdaptedSource) and not chosen.merges:
        raise capabilities.cannot_merge(quantization)
    if (earlier := gptq.method(source.config)) and not chosen.reads(earlier):
        other = f", or the quantization {READS[earlier]} with mlc-llm" if earlier in READS else ""
        raise InputError(
            f"{source.label} is already quantized with {earlier}, which cannot be turned into "
            f"{quantization}. Use the base model that it was made from{other}. If its weights are "
            "floats again, remove the quantization keys from config.json."
        )
    return chosen
