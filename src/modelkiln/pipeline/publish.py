"""Ends a run: publishes what the store shows to be built, and reports on everything."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from modelkiln.manifest import BuildSpec
from modelkiln.pipeline import keys
from modelkiln.pipeline.plan import Decision, Plan
from modelkiln.pipeline.summary import Outcome, Summary
from modelkiln.store import Store, builds, releases
from modelkiln.store.records import Entry, Index, Version, now
from modelkiln.store.status import Report, read_status, status_key
from modelkiln.store.writer import update

_NOTES = {
    "held": "waits for `kiln promote`",
    "rejected": "it was rejected, so it is not offered. Change the task, or run with force",
    "superseded": "a newer run has published this name since, and its version stays",
}
_FAILURES = {
    "foreign": "Another manifest published this name first. Give this build another destination.",
    "gone": "Its files were deleted from the store before they could be published. Run again.",
}
_NO_TRACE = (
    "Its task committed nothing and left no cause, so it was probably killed. See the task's log."
)


def _finished(store: Store, decision: Decision) -> Version | None:
    found = builds.find_build(store, decision.name, decision.key) if decision.key else None
    return found if found and found.version != decision.replaces else None


def preview(plan: Plan) -> Summary:
    results = {"build": "would build", "reuse": "reused", "refuse": "failed"}
    outcomes = [
        Outcome.model_validate(
            {
                "name": d.name,
                "result": results[d.action],
                "detail": d.why,
                "warnings": d.warnings,
                "weights": d.weights,
            }
        )
        for d in plan.decisions
    ]
    return Summary(
        manifest=plan.manifest, store=plan.store, generation=plan.generation, outcomes=outcomes
    )


def publish(
    store: Store,
    plan: Plan,
    specs: Mapping[str, BuildSpec],
    causes: Mapping[str, str],
    run_id: str,
    *,
    hold: bool,
) -> Summary:
    """`specs` are all of the manifest's. `causes` only explain failures: the store decides them."""
    if plan.options.dry_run:
        return preview(plan)
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda decision: _finished(store, decision), plan.decisions)
        versions = {version.name: version for version in found if version}
    run = {
        "manifest": plan.manifest,
        "planned_from": plan.generation,
        "planned_at": plan.planned_at,
    }
    entries = [Entry.model_validate(version.model_dump() | run) for version in versions.values()]
    verdicts: dict[str, releases.Verdict] = {}
    pruned: list[str] = []

    def change(index: Index) -> None:
        verdicts.update(
            {entry.name: releases.offer(store, index, entry, hold=hold) for entry in entries}
        )
        if plan.options.prune:
            pruned[:] = releases.prune(
                index, plan.manifest, set(specs), (plan.generation, plan.planned_at)
            )

    updated = update(store, change, f"run of {plan.manifest}")
    outcomes = [
        _outcome(d, versions.get(d.name), verdicts.get(d.name, ""), causes) for d in plan.decisions
    ]
    _report(store, plan, outcomes, specs, run_id)
    return Summary(
        manifest=plan.manifest,
        store=plan.store,
        generation=updated.index.generation,
        index_changed=updated.changed,
        outcomes=outcomes,
        pruned=pruned,
    )


def _outcome(
    decision: Decision, version: Version | None, verdict: str, causes: Mapping[str, str]
) -> Outcome:
    name = decision.name
    if decision.action == "refuse":
        return Outcome(name=name, result="failed", detail=decision.why)
    if version is None or verdict in _FAILURES:
        unexplained = _NO_TRACE if decision.action == "build" else _FAILURES["gone"]
        return Outcome(
            name=name,
            result="failed",
            detail=_FAILURES.get(verdict) or causes.get(name) or unexplained,
        )
    built = decision.action == "build"
    return Outcome(
        name=name,
        result="built" if built else "reused",
        detail="; ".join(filter(None, [decision.why, _NOTES.get(verdict)])),
        version=version.version,
        size=version.size,
        quality=version.checks.measured,
        weights=str(version.weights) if built else decision.weights,
        degraded=version.degraded,
        steps=version.steps if built else [],
        warnings=list(dict.fromkeys([*decision.warnings, *version.warnings])),
    )


def _report(
    store: Store, plan: Plan, outcomes: list[Outcome], specs: Mapping[str, BuildSpec], run_id: str
) -> None:
    """Keep the causes of failures for the Models page, apart from the index that consumers read."""
    status = read_status(store, plan.manifest)
    before = status.to_bytes()
    status.builds = {name: report for name, report in status.builds.items() if name in specs}
    for outcome in [outcome for outcome in outcomes if outcome.name in specs]:
        cause = outcome.detail if outcome.result == "failed" else None
        last, request = status.builds.get(outcome.name), keys.request(specs[outcome.name])
        if cause or not last or (last.request, last.cause) != (request, None):
            status.builds[outcome.name] = Report(
                request=request, cause=cause, run_id=run_id, at=now()
            )
    if status.to_bytes() != before:
        store.write(status_key(plan.manifest), status.to_bytes())
