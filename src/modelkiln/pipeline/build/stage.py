"""Runs one stage of a BuildPlan: fetch, convert, compile, check, commit, and run the cases."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from modelkiln._util import text
from modelkiln.backends.base import CompileInput
from modelkiln.backends.choose import (
    all_compilers,
    design_compiler,
    local_toolchain,
    named_converter,
    target_to_add,
)
from modelkiln.backends.memory import Extras
from modelkiln.backends.toolchain import Toolchain
from modelkiln.checks.library_answers import runnable_libraries
from modelkiln.errors import CheckError, InputError, about
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.names import NEUTRAL_OVERRIDES
from modelkiln.pipeline import keys
from modelkiln.pipeline.build import checks
from modelkiln.pipeline.build.adapters import add_adapters
from modelkiln.pipeline.build.attempt import Attempt, new_attempt
from modelkiln.pipeline.build.cases import check_cases, inherit_results
from modelkiln.pipeline.build.commit import commit
from modelkiln.pipeline.build.draft import stored_draft, take_draft
from modelkiln.pipeline.build.libraries import Libraries
from modelkiln.pipeline.build.weights import (
    add_tower,
    basis_of,
    make_weights,
    weights_of,
    with_basis_of,
    with_stored_bits,
)
from modelkiln.pipeline.build_plan import BuildPlan, DraftPlan, Stage
from modelkiln.pipeline.model import SourceModel
from modelkiln.runtime.chat.chat_config import CHAT_CONFIG
from modelkiln.settings import Settings
from modelkiln.source import open_model
from modelkiln.store import Store, builds, open_store
from modelkiln.store.builds import Part, Stop
from modelkiln.store.records import PROVENANCE, Version, now
from modelkiln.targets import Target

log = logging.getLogger(__name__)


def run_stage(plan: BuildPlan, settings: Settings, number: int = 0) -> Version:
    """Make the version of a plan's stage, commit it to the store, and run its cases."""
    name, store, planned = plan.spec.name, open_store(plan.store, settings), plan.stages[number]
    toolchain = local_toolchain(settings)
    if toolchain.fingerprint != planned.fingerprint:
        raise InputError(
            f"This build was planned for the toolchain {planned.fingerprint}, and here is "
            f"{toolchain.fingerprint}: the image or installation changed since. Start a new run, "
            "and pin the image by digest."
        )
    model, version = cache(partial(_open_model, plan, settings)), _finished(store, name, planned)
    if not version and planned.keeps_base_of:
        version = _change_adapters(plan, planned, model(), store, toolchain)
    if not version:
        draft = _draft(plan.draft, planned.builder, store, settings) if plan.draft else None
        version = _build(plan, planned, model(), store, toolchain, draft)
    if plan.cases and planned.extends and (base := _base_version(store, name, planned)):
        inherit_results(store, base, version, plan.cases.gate.digest)
    elif plan.cases:
        check_cases(plan, model(), version, store, toolchain)
    return version


def _finished(store: Store, name: str, stage: Stage) -> Version | None:
    """The stage's version, if it was there at planning or an earlier try has committed it."""
    done = builds.find_build(store, name, stage.key)
    if not (done or stage.builds):
        raise InputError(f"The version of {name} that was to be checked is gone. Start a new run.")
    if not done or done.version == stage.replaces:
        return None
    if stage.builds:
        log.info("%s: an earlier try already committed %s", name, done.version)
    return done


def _draft(draft: DraftPlan, builder: str | None, store: Store, settings: Settings) -> Version:
    """The draft model's version, once this builder has done its stage of that."""
    if draft.plan and builder in (builders := [stage.builder for stage in draft.plan.stages]):
        with about(f"Its draft, {draft.plan.spec.model}"):
            return run_stage(draft.plan, settings, builders.index(builder))
    return stored_draft(store, draft, builder)


def _build(
    plan: BuildPlan,
    planned: Stage,
    model: SourceModel,
    store: Store,
    toolchain: Toolchain,
    draft: Version | None,
) -> Version:
    name, settings = plan.spec.name, model.converter.settings
    base = _base_version(store, name, planned)
    stage = _with_own_gpu(planned, toolchain)
    # The pod's memory was sized without a library for its own GPU.
    threads = settings.thread_count if stage is planned else 1
    room = base.size if base else model.converter.weight_bytes
    with (
        new_attempt(store, name, settings.scratch, room) as attempt,
        _remembering_stops(store, plan.spec, planned.key),
    ):
        libraries = Libraries(plan, stage, model, attempt, toolchain, threads)
        record = take_draft(attempt, draft, libraries.records, weights=not base) if draft else None
        if base:
            version = _extend(base, stage, attempt, libraries, toolchain)
        else:
            version = _create(plan, stage, model, attempt, libraries, toolchain)
        version.manifest_commit, version.draft = plan.manifest_commit, record
        if draft and draft.memory and version.memory:
            version.memory = version.memory | {"draft": sum(draft.memory.values())}
        return commit(attempt, version, planned)


def _change_adapters(
    plan: BuildPlan, stage: Stage, model: SourceModel, store: Store, toolchain: Toolchain
) -> Version:
    """Copy a version with its checks and all its libraries, and give it the task's adapters."""
    name, settings = plan.spec.name, model.converter.settings
    if not (base := builds.find_build(store, name, stage.keeps_base_of or "")):
        raise InputError(f"The version of {name} whose base was to stay is gone. Start a new run.")
    model = model.with_bits(base.weights.bits)
    with (
        new_attempt(store, name, settings.scratch, base.size) as attempt,
        _remembering_stops(store, plan.spec, stage.key),
        model.source.steady(),
    ):
        attempt.take(Part(prefix=base.prefix, files=base.base_files), "the base model")
        libraries = runnable_libraries(base, all_compilers(toolchain, settings))
        if not libraries:  # one is made just for the checks
            here, compiler = Target(toolchain.cpu), design_compiler(toolchain, settings)
            inputs = CompileInput(model.design, attempt.folder / CHAT_CONFIG, {})
            compiler.compile(inputs, here, attempt.folder / here.library)
            libraries[here] = compiler
        version = _successor(base, stage, attempt)
        version.manifest_commit, version.settings = plan.manifest_commit, plan.spec.settings
        outdated = {warning for adapter in base.adapters.values() for warning in adapter.warnings}
        version.warnings = [warning for warning in base.warnings if warning not in outdated]
        add_adapters(version, plan, model, attempt, libraries, base)
        version.files, version.steps = attempt.finish(), attempt.steps
        return commit(attempt, version, stage)


def _successor(base: Version, stage: Stage, attempt: Attempt) -> Version:
    """A copy of a version's record, as that of an attempt which has taken its weights."""
    changes = {
        "version": attempt.version,
        "prefix": attempt.prefix,
        "key": stage.key,
        "built_at": now(),
        "weights": with_basis_of(weights_of(base), base.weights, attempt),
    }
    return base.model_copy(update=changes, deep=True)


def _open_model(plan: BuildPlan, settings: Settings) -> SourceModel:
    source = open_model(plan.spec.whereabouts, settings, plan.pins)
    if source.commit != plan.origin.commit:
        raise InputError(f"{source.label} has changed since the plan. Start a new run.")
    converter = named_converter(plan.converter)(source, plan.spec.quantization, settings)
    converter.budget = plan.weights.budget
    return SourceModel.read(plan.spec, converter, plan.prompt)


def _base_version(store: Store, name: str, stage: Stage) -> Version | None:
    """The version that a stage extends, if it extends one."""
    base = builds.find_build(store, name, stage.extends) if stage.extends else None
    if stage.extends and base is None:
        raise InputError(
            f"The builder before {stage.builder} has not delivered its part of {name}. Clear the "
            "model's first task with those that follow it, or start a new run."
        )
    return base


def _with_own_gpu(stage: Stage, toolchain: Toolchain) -> Stage:
    """The stage, with the planned library for this machine's GPU if it has none that runs there."""
    keys_by_target = {Target.parse(x.target): key for key, x in stage.for_own_gpu.items()}
    present = [Target.parse(library.target) for library in stage.libraries]
    if (target := target_to_add(present, keys_by_target, toolchain)) is None:
        return stage
    log.info("Adding %s, for this builder's GPU", target)
    libraries = [*stage.libraries, stage.for_own_gpu[key := keys_by_target[target]]]
    return stage.model_copy(update={"libraries": libraries, "key": key})


def _create(
    plan: BuildPlan,
    stage: Stage,
    model: SourceModel,
    attempt: Attempt,
    libraries: Libraries,
    toolchain: Toolchain,
) -> Version:
    """Make a version's config, weights and first libraries, and check them."""
    spec, compilers = plan.spec, libraries.compilers.values()
    for warning in (warnings := model.warnings(compilers)):
        log.warning("%s: %s", spec.name, warning)
    with model.source.steady():
        for name in model.write_config(attempt.folder):
            attempt.send(attempt.folder / name)
        with libraries.making() as set_bits:
            weights, reused = make_weights(plan, model, attempt)
            weights = with_stored_bits(weights, model, attempt)
            set_bits(weights.bits)
            model = model.with_bits(weights.bits)
            if model.design and model.design.tower:
                add_tower(model, model.design, basis_of(weights, attempt), attempt)
        results = checks.check_version(plan, model, weights, attempt, libraries.runnable, reused)
    results.source_revision = 1 if spec.gen_config_only else toolchain.source_revision
    config = text.read_json(attempt.folder / CHAT_CONFIG)
    limits = ("context_window_size", "prefill_chunk_size", *NEUTRAL_OVERRIDES)
    version = Version(
        name=spec.name,
        version=attempt.version,
        prefix=attempt.prefix,
        key=stage.key,
        built_at=now(),
        model_id=spec.model_id,
        source=plan.origin,
        quantization=spec.quantization,
        task=model.task,
        vision=bool(model.image_processor),
        conv_template=plan.prompt.name,
        tool_calls=model.prompt.tool_calls,
        limits={key: config.get(key, NEUTRAL_OVERRIDES.get(key)) for key in limits},
        compat_hash=spec.compat_hash,
        memory=model.serving_memory(compilers, Extras()),
        weights=weights,
        libraries=libraries.records,
        checks=results,
        tools=toolchain.versions,
        warnings=[*warnings, *attempt.warnings],
        notes=model.notes(compilers),
        only_our_libraries=model.only_our_libraries,
        settings=spec.settings,
        files=[],
    )
    if plan.adapters:
        with model.source.steady():
            add_adapters(version, plan, model, attempt, libraries.runnable)
    version.files, version.steps = attempt.finish(), attempt.steps
    return version


def _extend(
    base: Version, stage: Stage, attempt: Attempt, libraries: Libraries, toolchain: Toolchain
) -> Version:
    """Copy a version, add this stage's libraries to it, and check those."""
    weights = weights_of(base)
    rest = [file for file in base.files if file not in weights.files and file.path != PROVENANCE]
    attempt.take(Part(prefix=base.prefix, files=rest), base.version)
    with libraries.making() as set_bits:
        set_bits(base.weights.bits)
        attempt.take(weights, "weights")
    runs = [*base.checks.runs, *checks.check_added(attempt, libraries.runnable, base.adapters)]
    files, where = attempt.finish(), f" on {stage.builder}"
    steps = [step.model_copy(update={"name": step.name + where}) for step in attempt.steps]
    changes = {
        "libraries": [*base.libraries, *libraries.records],
        "checks": base.checks.model_copy(update={"runs": runs}),
        "tools": base.tools | {tool + where: v for tool, v in toolchain.versions.items()},
        "warnings": [*base.warnings, *attempt.warnings],
        "steps": [*base.steps, *steps],
        "files": files,
    }
    return _successor(base, stage, attempt).model_copy(update=changes)


@contextmanager
def _remembering_stops(store: Store, spec: BuildSpec, key: str) -> Iterator[None]:
    """Record a failed check, so that later plans start no pod for a build that is bound to fail."""
    try:
        yield
    except CheckError as error:
        stop = Stop(cause=str(error), limits=keys.limits(spec))
        store.write(builds.stop_key(spec.name, key), stop.to_bytes())
        raise
