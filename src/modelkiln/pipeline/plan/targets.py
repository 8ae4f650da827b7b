"""Shares a build out among builders, which work one after another.

The default builder makes the weights, the config and its own libraries. Each named builder then
copies that version, and adds its libraries. Only the last version is published.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from modelkiln.backends.base import Compiler
from modelkiln.backends.choose import (
    all_compilers,
    can_compile,
    choose_compiler,
    gpu_libraries,
    target_to_add,
)
from modelkiln.backends.refusals import compiler_for
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.target_choice import TargetChoice
from modelkiln.settings import Settings
from modelkiln.store.records import Library
from modelkiln.targets import Target

Builders = Mapping[str, Toolchain | str]
"""Each named builder's toolchain, or why that is not known."""


@dataclass(frozen=True)
class Assignment:
    """The libraries of a build that one builder makes, each with its compiler."""

    builder: str | None
    toolchain: Toolchain
    compilers: dict[Target, Compiler]


def names_targets(spec: BuildSpec, instead: list[TargetChoice], settings: Settings) -> bool:
    """Whether the build has a lasting list of targets, which withdraws those that it lacks."""
    return bool(spec.targets or settings.targets) and not instead


def takes_defaults(spec: BuildSpec, instead: list[TargetChoice], settings: Settings) -> bool:
    """Whether nobody named the build's targets, so that they are its builder's defaults."""
    return not (instead or spec.targets or settings.targets)


def assigned_compilers(assignments: list[Assignment]) -> dict[Target, Compiler]:
    """The targets of all these builders together, each with its compiler."""
    return {target: c for each in assignments for target, c in each.compilers.items()}


def assign(
    spec: BuildSpec,
    config: dict[str, Any],
    instead: list[TargetChoice],
    published: list[Library],
    toolchain: Toolchain,
    builders: Builders,
    settings: Settings,
) -> list[Assignment]:
    """Share out the libraries of the model of `config`, the default builder's first.

    `instead` is one run's override of the task's targets, which keep the compilers and builders
    that it names. An override, like the builder's defaults, adds to the `published` libraries.
    """
    named = {choice.target: choice for choice in spec.targets or []}
    asked = [choice.target for choice in instead or spec.targets or []] or settings.targets
    kept = {}
    if not names_targets(spec, instead, settings):
        kept = _still_possible(published, named, spec, config, toolchain, settings)
    known = named | kept if instead else named
    wanted = asked or toolchain.default_targets
    choices = {
        target: known.get(target) or TargetChoice(target=target)
        for target in (wanted if instead else spec.with_devices(wanted))
    }
    choices |= {target: choice for target, choice in kept.items() if target not in choices}

    assignments = []
    for builder in (None, *sorted({c.builder for c in choices.values() if c.builder})):
        tools = _toolchain_of(builder, builders, settings) if builder else toolchain
        own = {
            Target.parse(choice.target): _compiler(spec, config, choice, tools, settings)
            for choice in choices.values()
            if choice.builder == builder
        }
        assignments.append(assignment := Assignment(builder, tools, own))
        if not asked and tools.gpu:
            possible = for_own_gpu(assignment, spec, config, settings)
            if added := target_to_add(own, possible, tools):
                own[added] = possible[added]
    return assignments


def _compiler(
    spec: BuildSpec,
    config: dict[str, Any],
    choice: TargetChoice,
    toolchain: Toolchain,
    settings: Settings,
) -> Compiler:
    target, asked = Target.parse(choice.target), choice.compiler or settings.compiler
    name = compiler_for(
        spec, config, toolchain.default_compiler if asked == "auto" else asked, target
    )
    return choose_compiler(target, name, toolchain, settings)


def for_own_gpu(
    assignment: Assignment, spec: BuildSpec, config: dict[str, Any], settings: Settings
) -> dict[Target, Compiler]:
    """The libraries of this model that a builder could add for a GPU of its own, the best first."""
    accepts = partial(can_compile, spec=spec, config=config)
    return gpu_libraries(assignment.compilers, assignment.toolchain, settings, accepts)


def _still_possible(
    published: list[Library],
    named: Mapping[str, TargetChoice],
    spec: BuildSpec,
    config: dict[str, Any],
    toolchain: Toolchain,
    settings: Settings,
) -> dict[str, TargetChoice]:
    """The published targets that the task names, or that the default builder can make as before."""
    compilers, found = all_compilers(toolchain, settings), {}
    for library in published:
        target, compiler = Target.find(library.target), compilers.get(library.compiler)
        if library.target in named:
            found[library.target] = named[library.target]
        elif target and compiler and can_compile(compiler, target, spec, config):
            found[library.target] = TargetChoice(target=library.target, compiler=compiler.name)
    return found


def _toolchain_of(name: str, builders: Builders, settings: Settings) -> Toolchain:
    if name not in builders:
        settings.of_builder(name)
    found = builders.get(name, f"Give `kiln plan` its toolchain, with --builder {name}=FILE.")
    if isinstance(found, str):
        raise InputError(f"What the builder {name} can make is not known. {found}")
    return found
