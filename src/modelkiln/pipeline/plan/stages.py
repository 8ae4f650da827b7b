"""Writes a BuildPlan: what each stage makes and reuses, and how large its pod is."""

from collections.abc import Mapping

from modelkiln.backends import refusals
from modelkiln.backends.base import Compiler
from modelkiln.cases.gate import NO_LIBRARY
from modelkiln.errors import InputError
from modelkiln.pipeline import keys
from modelkiln.pipeline.build_plan import (
    BuildPlan,
    Conversion,
    DraftPlan,
    LibraryPlan,
    PromptFormat,
    Stage,
)
from modelkiln.pipeline.plan import calibration_policy, resources, reuse, targets
from modelkiln.pipeline.plan.cases import plan_cases
from modelkiln.pipeline.plan.offline import about_draft
from modelkiln.pipeline.plan.resolved import ResolvedBuild
from modelkiln.pipeline.plan.targets import Assignment, assigned_compilers
from modelkiln.source.adapted import AdaptedSource
from modelkiln.store.records import Origin, Quality, Version
from modelkiln.targets import Target
from modelkiln.weights.tower import map_tower


def plan_build(build: ResolvedBuild, found: Version | None) -> BuildPlan:
    """The plan of a version that replaces `found`."""
    if base := _same_base(build):
        return _plan_adapters(build, base, found)
    adapters = {name: each.plan(build.model, reuse=False) for name, each in build.adapters.items()}
    with about_draft(build.spec):
        draft = _plan_draft(build.draft) if build.draft else None
    of_draft = {stage.builder: stage for stage in draft.plan.stages} if draft and draft.plan else {}
    plan = _plan(build, _stages(build, build.assignments, found, of_draft))
    return plan.model_copy(update={"draft": draft, "adapters": adapters})


def _same_base(build: ResolvedBuild) -> Version | None:
    """A version in the index that differs from the build only in its adapters, and is sound."""
    wanted = keys.base_of(build.key(build.compilers))
    for entry in build.context.index.state(build.spec.name).entries if build.adapters else ():
        found = build.find(entry.key) if keys.base_of(entry.key) == wanted else None
        if not found or build.why_outdated(found, build.assignments):
            continue
        if build.has_basis(found.weights, found.prefix, found.weights.basis):
            return found
    return None


def _plan_adapters(build: ResolvedBuild, base: Version, found: Version | None) -> BuildPlan:
    """The plan that copies `base` with all its libraries, and makes only the adapters it lacks."""
    reuse.require_limits(base.model_copy(update={"adapters": {}}), build.spec)
    build.context.lease(base.prefix)
    had = {name: adapter.key for name, adapter in base.adapters.items()}
    adapters = {
        name: each.plan(build.model, reuse=had.get(name) == each.key)
        for name, each in build.adapters.items()
    }
    stage = Stage(
        builder=None,
        fingerprint=build.toolchain.fingerprint,
        extends=None,
        keeps_base_of=base.key,
        libraries=[
            LibraryPlan(target=each.target, compiler=each.compiler, key=each.key, reuse=True)
            for each in base.libraries
        ],
        key=build.key(build.compilers),
        replaces=found.version if found else None,
        memory_bytes=resources.memory_for_adapters(build.model, measure=build.measures),
        disk_bytes=resources.disk(build.model, fetching=True) + 3 * build.extras.adapter_bytes,
    )
    return _plan(build, [stage]).model_copy(update={"adapters": adapters})


def _plan_draft(build: ResolvedBuild) -> DraftPlan:
    found = build.find(key := build.key(build.compilers))
    if found and not build.why_outdated(found, build.assignments):
        build.context.lease(found.prefix)
        return DraftPlan(name=build.spec.name, key=key, plan=None)
    build.require_unstopped(key)
    return DraftPlan(name=build.spec.name, key=key, plan=plan_build(build, found))


def plan_check(build: ResolvedBuild, found: Version) -> BuildPlan:
    """The plan that only runs the task's cases on `found`."""
    adapters = {name: each.plan(build.model, reuse=True) for name, each in build.adapters.items()}
    return _plan(build, [_checking(build, found)]).model_copy(update={"adapters": adapters})


def _checking(build: ResolvedBuild, version: Version) -> Stage:
    build.context.lease(version.prefix)
    if not build.design and all(x.not_run for x in version.libraries if not x.builder):
        raise InputError(NO_LIBRARY)
    return Stage(
        builder=None,
        fingerprint=build.toolchain.fingerprint,
        extends=None,
        builds=False,
        libraries=[],
        key=version.key,
        replaces=None,
        memory_bytes=0,
        disk_bytes=0,
    )


def _plan(build: ResolvedBuild, stages: list[Stage]) -> BuildPlan:
    spec, creates = build.spec, stages[0].builds and not stages[0].extends
    converts = creates and not (spec.gen_config_only or stages[0].keeps_base_of)
    weights = build.weights
    reuse_weights = not converts or (
        build.can_reuse(weights) and build.context.reserve(weights.key)
    )
    if converts:
        build.converter.require_weights()
        if build.tower and (tensors := build.source.preview()):
            map_tower(build.tower, tensors)
    return BuildPlan(
        spec=spec,
        store=build.context.store.address,
        manifest_commit=build.context.manifest_commit,
        origin=_origin(build),
        pins=dict(build.source.pins),
        converter=build.converter.name,
        conversions=_conversions(build),
        reuse_weights=reuse_weights,
        prompt=PromptFormat.of(build.model.prompt),
        measure=creates and build.measures,
        baseline=_baseline(build),
        cases=plan_cases(build, stages[0]),
        require_run=build.settings.require_run,
        default_targets=build.default_targets,
        stages=stages,
    )


def _stages(
    build: ResolvedBuild,
    assignments: list[Assignment],
    found: Version | None,
    of_draft: Mapping[str | None, Stage],
) -> list[Stage]:
    """The last assignment's stage, which replaces `found`, after the earlier ones still to do.

    A builder that has a stage `of_draft` to do needs one of the model's, in whose pod that runs.
    """
    earlier, stages, extends = assignments[:-1], [], None
    if earlier:
        base = build.find(extends := build.key(assigned_compilers(earlier)))
        waits = any(each.builder in of_draft for each in earlier)
        if base and not (waits or build.why_outdated(base, earlier)):
            reuse.require_limits(base, build.spec)
            build.context.lease(base.prefix)
            stages = [_checking(build, base)] if build.lacks_results(base) else []
        else:
            build.require_unstopped(extends)
            stages = _stages(build, earlier, base, of_draft)
    last, key = assignments[-1], build.key(assigned_compilers(assignments))
    libraries = [_library(build, target, compiler) for target, compiler in last.compilers.items()]
    stage = Stage(
        builder=last.builder,
        fingerprint=last.toolchain.fingerprint,
        extends=extends,
        libraries=libraries,
        key=key,
        replaces=found.version if found else None,
        for_own_gpu=_for_own_gpu(build, last),
        memory_bytes=_memory(build, last, libraries, extends=bool(extends)),
        disk_bytes=resources.disk(build.model, fetching=not extends),
    )
    stage.disk_bytes += 3 * build.extras.adapter_bytes  # as they are stored, and in float32
    if before := of_draft.get(last.builder):
        stage.memory_bytes = max(stage.memory_bytes, before.memory_bytes)
        stage.disk_bytes += before.disk_bytes
    elif build.draft:
        stage.disk_bytes += build.draft.converter.weight_bytes
    return [*stages, stage]


def _library(build: ResolvedBuild, target: Target, compiler: Compiler) -> LibraryPlan:
    spec, config = build.spec, build.source.config
    compiler.require_model(config, spec.quantization, spec.effective_overrides, target)
    if build.settings.require_run:
        refusals.require_runs_on_cpu(target, compiler.toolchain.cpu)
    reused = build.context.reserve(build.library_key(target, compiler))
    return _library_plan(build, target, compiler, reuse=reused)


def _library_plan(
    build: ResolvedBuild, target: Target, compiler: Compiler, *, reuse: bool
) -> LibraryPlan:
    return LibraryPlan(
        target=str(target),
        compiler=compiler.name,
        key=build.library_key(target, compiler),
        reuse=reuse,
        key_without_bits=build.key_without_bits(target, compiler) if build.weights.budget else None,
    )


def _for_own_gpu(build: ResolvedBuild, assignment: Assignment) -> dict[str, LibraryPlan]:
    """The libraries for a pod to choose from. None are left if the planner saw the build's GPU."""
    saw_gpu = assignment.toolchain.gpu and not build.settings.worker_image
    if saw_gpu or not build.default_targets:
        return {}
    possible = targets.for_own_gpu(assignment, build.spec, build.source.config, build.settings)
    return {
        build.key(build.compilers | {target: compiler}): _library_plan(
            build, target, compiler, reuse=not build.context.options.force
        )
        for target, compiler in possible.items()
    }


def _memory(
    build: ResolvedBuild, assignment: Assignment, libraries: list[LibraryPlan], *, extends: bool
) -> int:
    own = list(assignment.compilers.values())
    working = [c for c, library in zip(own, libraries, strict=True) if not library.reuse]
    if extends:
        return resources.memory_to_extend(build.model, working)
    # With a library for its own GPU added, a build compiles one at a time.
    alone = [[compiler] for compiler in own if build.default_targets]
    return max(
        resources.memory_to_convert(build.model, build.choice, group, measure=build.measures)
        for group in (working, *alone)
    )


def _conversions(build: ResolvedBuild) -> list[Conversion]:
    """The chosen method, and its fallback unless the published weights are better than that."""
    best = build.choice.method
    methods = {best: build.weights}
    published_rank = build.published.weights.rank if build.published else 0
    if (fallback := best.fallback()) and published_rank < build.weights.rank:
        methods[fallback] = build.weights_by(fallback)
    allowed = calibration_policy.ALLOWED_SHARE * build.settings.build_timeout
    return [
        Conversion.of(
            method,
            weights,
            None if calibration_policy.is_insisted_on(build.spec, method) else allowed,
        )
        for method, weights in methods.items()
    ]


def _baseline(build: ResolvedBuild) -> Quality | None:
    """The published figures. Plain weights that were asked for need not match calibrated ones."""
    published = build.published
    declined = calibration_policy.declined_because(build.spec, build.settings)
    if published is None or (published.weights.calibrated and declined):
        return None
    return published.checks.measured


def _origin(build: ResolvedBuild) -> Origin:
    source, merged = build.source, {}
    if isinstance(source, AdaptedSource):
        merged = {
            "base_commit": source.base.commit,
            "adapter": source.adapter.label,
            "adapter_commit": source.adapter.commit,
            "base_license": source.base.license,
            "adapter_license": source.adapter.license,
        }
    return Origin(
        model=build.spec.model,
        commit=source.commit,
        license=build.spec.license or source.license,
        model_type=str(source.config.get("model_type")),
        base_model=source.base_model,
        **merged,
    )
