"""Decides one build: to reuse a version, to make one by a BuildPlan, or to refuse."""

from modelkiln.checks import gate
from modelkiln.pipeline import changes
from modelkiln.pipeline.changes import Change, Policy
from modelkiln.pipeline.decisions import Decision
from modelkiln.pipeline.drift import MAX_DRIFT
from modelkiln.pipeline.plan import calibration_policy, download, explain, reuse, targets
from modelkiln.pipeline.plan.fits import fits
from modelkiln.pipeline.plan.resolved import ResolvedBuild
from modelkiln.pipeline.plan.stages import plan_build, plan_check
from modelkiln.store import releases
from modelkiln.store.mlc_limits import only_our_libraries
from modelkiln.store.records import Version, Weights


def decide(build: ResolvedBuild) -> Decision:
    """Reuse the store's version or plan a new one. Any refusal but a device's is raised."""
    devices, misfit = fits(build)
    if misfit:
        return Decision(name=build.spec.name, action="refuse", why=misfit, devices=devices)
    decision = _reuse_or_build(build)
    decision.devices = devices
    if build.spec.devices and not devices:
        decision.notes.append("Only mlc-llm knows this model, so its fit to a device is unknown.")
    return decision


def _reuse_or_build(build: ResolvedBuild) -> Decision:
    key = build.key(build.compilers)
    found = build.find(key)
    cause = found and build.why_outdated(found, build.assignments)
    if found and not cause:
        return _reuse(build, found)
    build.require_unstopped(key)
    model = build.model
    library_keys = {str(t): build.library_key(t, c) for t, c in build.compilers.items()}
    if not found and (earlier := _built_before_a_correction(build)):
        current = not build.why_outdated(earlier, build.assignments)
        if current and reuse.is_untouched(earlier, model, set(library_keys.values())):
            return _reuse(build, earlier)
        cause = "the reading of its source was corrected"

    plan, compilers = plan_build(build, found), build.compilers.values()
    cause = "forced" if build.context.options.force else cause
    differences = explain.differences_of_plan(build, plan)
    cause = cause or explain.what_changed(build, differences, library_keys)
    names = {str(target): compiler.name for target, compiler in build.compilers.items()}
    return Decision(
        name=build.spec.name,
        action="build",
        change=_change(build, build.weights, names, None),
        policy=_policy(build, build.weights),
        cases=len(build.cases) or None,
        differences=differences,
        why=f"{cause}: {explain.work(plan)}",
        key=key,
        replaces=plan.stages[-1].replaces,
        fetch_bytes=download.estimate(build, plan, build.served) if build.served else None,
        warnings=_warnings(build, *model.warnings(compilers), *plan.adapter_warnings),
        notes=model.notes(compilers),
        memory=model.serving_memory(compilers, build.extras),
        weights=str(build.weights),
        tool_calls=model.prompt.tool_calls,
        calibration_seconds=None if plan.reuse_weights else build.choice.seconds,
        job=plan,
        builders=[stage.builder for stage in plan.stages if stage.builder],
    )


def _built_before_a_correction(build: ResolvedBuild) -> Version | None:
    """The latest version of this request under an earlier revision of reading sources."""
    revisions = range(build.toolchain.source_revision - 1, 0, -1)
    found = (build.find(build.key(build.compilers, revision)) for revision in revisions)
    return next(filter(None, found), None)


def _reuse(build: ResolvedBuild, found: Version) -> Decision:
    reuse.require_limits(found, build.spec)
    if build.spec.gpu_memory:
        _ = build.model
    current = build.published is not None and build.published.version == found.version
    if not current:
        build.context.lease(found.prefix)
    why = "up to date" if current else f"already built, as {found.version}"
    check = plan_check(build, found) if build.lacks_results(found) else None
    if check:
        why = f"its cases are yet to be run: reuse {found.version}"
    # Today's reason for plain weights may not be the one that they were built for.
    reason = build.choice.plain_because or found.weights.plain_because
    change = _change(build, found.weights, changes.compilers_of(found), found, checks=bool(check))
    return Decision(
        name=build.spec.name,
        action="check" if check else "reuse",
        change=change,
        fetch_bytes=found.bytes_to_fetch(build.served) if change and build.served else None,
        policy=_policy(build, found.weights),
        cases=len(build.cases) or None,
        differences=explain.differences_of_version(build, found),
        why=why,
        key=found.key,
        warnings=_warnings(build, *found.warnings, only_our_libraries(found)),
        notes=found.notes,
        memory=found.memory,
        weights=str(found.weights.model_copy(update={"plain_because": reason})),
        tool_calls=found.tool_calls,
        job=check,
    )


def _warnings(build: ResolvedBuild, *of_version: str | None) -> list[str]:
    """The task's and the version's warnings, and one for each target that will not last."""
    lasting = [choice.target for choice in build.spec.targets or []] or build.settings.targets
    passing = (
        f"The next run without an override withdraws {choice.target}. To keep it, list it "
        "with the task's targets."
        for choice in build.context.options.targets
        if lasting and choice.target not in build.spec.with_devices(lasting)
    )
    return list(dict.fromkeys(filter(None, [*build.spec.warnings, *of_version, *passing])))


def _policy(build: ResolvedBuild, weights: Weights) -> Policy:
    spec, settings = build.spec, build.settings
    plain = not weights.calibrated and calibration_policy.declined_because(spec, settings)
    return Policy(
        may_be_degraded=bool(plain) or gate.allows_degraded(spec.quality),
        may_withdraw=targets.names_targets(spec, build.context.options.targets, settings),
        cases=build.case_gate,
        max_drift=MAX_DRIFT if spec.quality.max_drift is None else spec.quality.max_drift,
    )


def _change(
    build: ResolvedBuild,
    weights: Weights,
    compilers: changes.Compilers,
    found: Version | None,
    *,
    checks: bool = False,
) -> Change | None:
    """What publishing would change: with the version `found`, or with one yet to be built.

    Where the run `checks` the version's cases, what they will show is not foreseen.
    """
    name, index, served = build.spec.name, build.context.index, build.served
    version = found.version if found else None
    if version in index.rejected.get(name, []) or (served and served.version == version):
        return None
    policy = _policy(build, weights)
    counts = None if checks else policy.counts(build.context.store, found, served)
    held = policy.objection(
        served, compilers, found, counts, policy.drift(build.context.store, found, served)
    )
    held = held or releases.hold_reason(index, name, version, hold=build.settings.hold)
    return Change.of(served, version, compilers, held)
