"""Ends a run: publishes what the store shows to be built, and reports on everything."""

import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from modelkiln.errors import CheckError
from modelkiln.manifest import BuildSpec
from modelkiln.pipeline import keys
from modelkiln.pipeline.changes import Change, Policy, compilers_of
from modelkiln.pipeline.decisions import Decision, Options, Plan
from modelkiln.pipeline.summary import Outcome, Summary
from modelkiln.store import Store, builds, listings, releases
from modelkiln.store.index import read_index
from modelkiln.store.index_records import Author, Index
from modelkiln.store.records import Entry, Turn, now
from modelkiln.store.status import Pruning, Report, Status, change_status, read_status
from modelkiln.store.writer import touch, update

_NOTES = {
    "held": "waits for `kiln promote`",
    "rejected": "it was rejected, so it is not offered. Change the task, or run with force",
    "superseded": "a newer run has dealt with this name since, and what it decided stays",
}
_FAILURES = {
    "foreign": "Another manifest published this name first. Give this build another destination.",
    "gone": "Its files were deleted from the store before they could be published. Run again.",
}
_NO_TRACE = (
    "Its task committed nothing and left no cause, so it was probably killed. See the task's log."
)


def _entry(store: Store, plan: Plan, decision: Decision) -> Entry | str | None:
    """The version that a decision led to, if the store has it, or why its cases stop it."""
    found = builds.find_build(store, decision.name, decision.key) if decision.key else None
    if found is None or found.version == decision.replaces:
        return None
    if gate := decision.policy.cases:
        if not (summary := gate.summary(store, found)):
            return None
        try:
            gate.require(found, summary)
        except CheckError as error:
            return str(error)
    generation, at = plan.turn_of(decision)
    run = {"manifest": plan.manifest, "planned_from": generation, "planned_at": at}
    return Entry.model_validate(found.model_dump(exclude={"settings"}) | run)


def preview(plan: Plan) -> Summary:
    results = {
        "build": "would build",
        "check": "would check",
        "reuse": "reused",
        "refuse": "failed",
    }
    outcomes = [
        Outcome.model_validate(
            {
                "name": d.name,
                "result": results[d.action],
                "detail": d.why,
                "change": d.change,
                "warnings": d.warnings,
                "weights": d.weights,
            }
        )
        for d in plan.decisions
    ]
    return Summary(
        manifest=plan.manifest,
        store=plan.store,
        generation=plan.generation,
        outcomes=outcomes,
        dry_run=True,
        would_prune=plan.prunes,
        spared=plan.spares,
    )


def is_settled(store: Store, manifest: str, spec: BuildSpec, turn: Turn) -> bool:
    """Whether that run or a later one has delivered what the manifest now asks for."""
    report = read_status(store, manifest).builds.get(spec.name)
    if not report or report.cause or report.request != keys.request(spec):
        return False
    return report.turn == turn or report.is_after(turn)


@dataclass
class _Publication:
    """A run's change to the index, which gives way to what newer runs have decided.

    A run with nothing to do writes no index, so each claims its names in the manifest's status.
    It does so after reading the index, and notes there that it may write. Either an older run then
    sees the claim, or the newer one sees the note, and writes so that the older must read again.
    """

    store: Store
    plan: Plan
    entries: list[Entry]
    keep: set[str]
    hold: bool
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    verdicts: dict[str, releases.Verdict] = field(default_factory=dict)
    changes: dict[str, Change] = field(default_factory=dict)
    pruned: list[str] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)

    def namesakes_models(self, status: Status) -> set[str]:
        file = self.plan.listing
        return listings.namesakes_models(status.files, file) if file else set()

    def _claim(self, status: Status, index: Index) -> None:
        generation = index.generation
        if self.plan.listing:
            in_index = {entry.name for entry in index.entries()}
            status.listings = listings.updated(status.files, self.plan.listing, in_index)
        turns = [*status.claims.values(), *([status.pruning.turn] if status.pruning else [])]
        if any(turn[0] > generation for turn in turns):
            status.forget_after(read_index(self.store).generation)
        for entry in self.entries:
            status.claims[entry.name] = max(entry.turn, status.claims.get(entry.name, entry.turn))
        if self.plan.options.prune and not (
            status.pruning and status.pruning.turn > self.plan.turn
        ):
            keep = self.keep | self.namesakes_models(status)
            status.pruning = Pruning(turn=self.plan.turn, keep=sorted(keep))
        status.writing = {k: read for k, read in status.writing.items() if read >= generation}
        status.writing[self.token] = generation

    def change(self, index: Index) -> None:
        plan = self.plan
        status = change_status(self.store, plan.manifest, lambda status: self._claim(status, index))
        if any(k != self.token and read == index.generation for k, read in status.writing.items()):
            touch(index)
        self.changes, policies = {}, {d.name: d.policy for d in plan.decisions}
        for entry in self.entries:
            if status.is_overtaken(entry.name, entry.turn):
                served = index.models.get(entry.name)
                same = served and served.version == entry.version
                self.verdicts[entry.name] = "published" if same else "superseded"
            else:
                releases.hand_over(index, entry, plan.file_name)
                self.verdicts[entry.name] = self._offer(index, entry, policies[entry.name])
        if plan.options.prune:
            unlisted = releases.prunable(index, plan.manifest, self.keep, plan.turn)
            unlisted = [n for n in unlisted if status.claims.get(n, plan.turn) <= plan.turn]
            self.pruned = listings.may_prune(status.files, plan.listing, unlisted)
            self.spared = [name for name in unlisted if name not in self.pruned]
            releases.remove(index, self.pruned)

    def _offer(self, index: Index, entry: Entry, policy: Policy) -> releases.Verdict:
        served, targets = index.models.get(entry.name), compilers_of(entry)
        entry.cases = policy.counts(self.store, entry, served)
        entry.drift = policy.drift(self.store, entry, served)
        held = policy.objection(served, targets, entry, entry.cases, entry.drift)
        held = held or releases.hold_reason(index, entry.name, entry.version, hold=self.hold)
        verdict = releases.offer(self.store, index, entry, hold=held is not None)
        if verdict in ("published", "held") and not (served and served.version == entry.version):
            self.changes[entry.name] = Change.of(served, entry.version, targets, held)
        return verdict


def publish(
    store: Store,
    plan: Plan,
    specs: Mapping[str, BuildSpec],
    causes: Mapping[str, str],
    run_id: str,
    *,
    hold: bool,
    by: str = "Airflow",
) -> Summary:
    """Publish what the store has of a plan's builds, and report on each.

    `specs` are all of the manifest's builds. `causes` only explain failures that the store shows.
    """
    if plan.options.dry_run:
        return preview(plan)
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda d: (d.name, _entry(store, plan, d)), plan.decisions)
        by_name = dict(found)
    entries = {name: entry for name, entry in by_name.items() if isinstance(entry, Entry)}
    causes = {**causes, **{name: why for name, why in by_name.items() if isinstance(why, str)}}
    run = _Publication(store, plan, list(entries.values()), {*specs, *plan.listed}, hold)
    updated = update(store, run.change, f"run of {plan.manifest}", Author(by=by, why=run_id))
    outcomes = [
        _outcome(d, entries.get(d.name), run.verdicts.get(d.name, ""), causes)
        for d in plan.decisions
    ]

    def report(status: Status) -> None:
        """Record each build's outcome in the manifest's status, for the Models page."""
        status.writing.pop(run.token, None)
        status.toolchains = status.toolchains | plan.toolchains
        for decision, outcome in zip(plan.decisions, outcomes, strict=True):
            last, turn = status.builds.get(outcome.name), plan.turn_of(decision)
            if outcome.name not in specs or (last and last.is_after(turn)):
                continue
            assert decision.request, "the planner gives every decision its request"
            if _is_task_state(plan.options, outcome, decision.request, last):
                status.builds[outcome.name] = Report(
                    request=decision.request,
                    cause=outcome.detail if outcome.result == "failed" else None,
                    run_id=run_id,
                    at=now(),
                    turn=turn,
                    version=outcome.version,
                    devices=decision.devices,
                )
        listed = {*specs, *run.namesakes_models(status)}
        status.builds = {
            name: found
            for name, found in status.builds.items()
            if name in listed or found.is_after(plan.turn)
        }

    reports = change_status(store, plan.manifest, report).builds
    for decision, outcome in zip(plan.decisions, outcomes, strict=True):
        name, turn = outcome.name, plan.turn_of(decision)
        outcome.change, held = run.changes.get(name), updated.index.held.get(name)
        outcome.waits = run.verdicts.get(name) == "held" and bool(held and held.turn == turn)
        _note_later_changes(outcome, decision, specs.get(name), reports.get(name), turn)
    return Summary(
        manifest=plan.manifest,
        store=plan.store,
        generation=updated.index.generation,
        index_changed=updated.changed,
        outcomes=outcomes,
        pruned=run.pruned,
        spared=run.spared,
    )


def _is_task_state(options: Options, outcome: Outcome, request: str, last: Report | None) -> bool:
    """Whether an outcome is the state of the manifest's task, and not of one run's override."""
    delivered = last is not None and last.request == request and not last.cause
    return not options.targets and not (options.force and delivered and outcome.result == "failed")


def _note_later_changes(
    outcome: Outcome, decision: Decision, spec: BuildSpec | None, report: Report | None, turn: Turn
) -> None:
    """Add to an outcome what has happened to its task since the plan."""
    if outcome.result != "failed":
        if spec and decision.request != keys.request(spec):
            outcome.detail += "; its task was edited during the run, and the next run builds that"
    elif spec is None:
        outcome.result, outcome.detail = "skipped", "the manifest no longer has it"
    elif report and not report.cause and report.is_after(turn):
        outcome.result, outcome.detail = "skipped", "a later run has delivered it"


def _outcome(
    decision: Decision, version: Entry | None, verdict: str, causes: Mapping[str, str]
) -> Outcome:
    name = decision.name
    if decision.action == "refuse":
        return Outcome(name=name, result="failed", detail=decision.why)
    if version is None or verdict in _FAILURES:
        unexplained = _FAILURES["gone"] if decision.action == "reuse" else _NO_TRACE
        return Outcome(
            name=name,
            result="failed",
            detail=_FAILURES.get(verdict) or causes.get(name) or unexplained,
        )
    built = decision.action == "build"
    return Outcome(
        name=name,
        result="built" if built else "checked" if decision.action == "check" else "reused",
        detail="; ".join(filter(None, [decision.why, _NOTES.get(verdict)])),
        version=version.version,
        size=version.size,
        quality=version.checks.figures,
        weights=str(version.weights) if built else decision.weights,
        degraded=version.degraded,
        cases=version.cases,
        steps=version.steps if built else [],
        warnings=list(dict.fromkeys([*decision.warnings, *version.warnings])),
    )
