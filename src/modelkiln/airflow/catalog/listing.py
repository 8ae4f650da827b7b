"""Joins the manifests with the store, into one row for each build."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.manifest import BuildSpec, load_folder
from modelkiln.manifest.reader import InvalidManifestError
from modelkiln.pipeline import keys
from modelkiln.store import Store
from modelkiln.store.index import read_index
from modelkiln.store.records import Entry, Index, Rollout
from modelkiln.store.releases import owner
from modelkiln.store.status import Report, read_status

STATES = (
    "failed",
    "broken manifest",
    "rollout stopped",
    "rolling out",
    "held",
    "rolled back",
    "pinned",
    "rejected",
    "out of date",
    "never built",
    "published",
    "degraded",
    "warned",
    "unknown",
)


@dataclass(frozen=True)
class Row:
    name: str
    manifest: str
    states: dict[str, str]
    """All that apply, in the order of STATES, each with what there is to say about it."""
    spec: BuildSpec | None = None
    served: Entry | None = None
    held: Entry | None = None
    report: Report | None = None
    rollout: Rollout | None = None

    @property
    def entry(self) -> Entry | None:
        return self.served or self.held or (self.rollout.entry if self.rollout else None)

    def matches(self, words: str) -> bool:
        known = [self.name, self.manifest, self.spec.model if self.spec else "", *self.states]
        if entry := self.entry:
            known += [entry.source.commit, entry.compat_hash or "", entry.weights.kind]
            known += [library.target for library in entry.libraries]
        haystack = " ".join(known).casefold()
        return all(word in haystack for word in words.casefold().split())


SORTS: dict[str, Callable[[Row], Any]] = {
    "name": lambda row: row.name.casefold(),
    "state": lambda row: (
        STATES.index(next(iter(row.states))),
        *(state not in row.states for state in STATES),
    ),
    "size": lambda row: row.entry and row.entry.size,
    "context": lambda row: row.entry and row.entry.limits.get("context_window_size"),
    "quality": lambda row: row.entry and row.entry.checks.measured and row.entry.checks.measured.kl,
    "age": lambda row: row.entry and -row.entry.built_at.timestamp(),
}


def ordered(rows: list[Row], sort: str, *, descending: bool) -> list[Row]:
    """Rows without the figure come last, in either direction."""
    key = SORTS[sort]
    rows = sorted(rows, key=SORTS["name"])
    known = sorted((row for row in rows if key(row) is not None), key=key, reverse=descending)
    return known + [row for row in rows if key(row) is None]


@dataclass
class Catalog:
    rows: list[Row] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    store: Store | None = None
    index: Index | None = None
    """None where the store could not be read."""

    def find(self, name: str, manifest: str = "") -> Row | None:
        """Of several manifests that ask for one name, by default the one that owns it."""
        rows = [row for row in self.rows if row.name == name and manifest in ("", row.manifest)]
        return max(rows, key=lambda row: row.entry is not None, default=None)


def load_catalog(folder: Path, connect: Callable[[], Store]) -> Catalog:
    sound, errors = load_folder(folder)
    broken = [error.remains for error in errors if isinstance(error, InvalidManifestError)]
    specs = {m.name: {spec.name: spec for spec in m.builds} for m in (*broken, *sound)}
    suspects = {m.name for m in broken} - {m.name for m in sound}
    catalog = Catalog(problems=[str(error) for error in errors])
    try:
        catalog.store = store = connect()
        index = read_index(store)
        manifests = [
            _Rows(name, specs.get(name, {}), index, store, broken=name in suspects)
            for name in sorted({*specs, *(entry.manifest for entry in index.entries())})
        ]
        catalog.rows = [row for rows in manifests for row in rows]
        catalog.index = index
    except KilnError as error:
        catalog.problems.append(f"The store cannot be read, so no build's state is known. {error}")
        catalog.rows = [
            Row(name, manifest, {"unknown": ""}, spec)
            for manifest, listed in specs.items()
            for name, spec in listed.items()
        ]
    return catalog


@dataclass
class _Rows:
    """Those of one manifest. What it no longer lists, or cannot be read for, the store knows."""

    manifest: str
    specs: dict[str, BuildSpec]
    index: Index
    store: Store
    broken: bool

    @cached_property
    def reports(self) -> dict[str, Report]:
        return read_status(self.store, self.manifest).builds

    def __iter__(self) -> Iterator[Row]:
        own = [entry.name for entry in self.index.entries() if entry.manifest == self.manifest]
        for name in dict.fromkeys([*self.specs, *own, *(self.reports if self.broken else ())]):
            ours = owner(self.index, name) in (None, self.manifest)
            index = self.index if ours else Index(format_version=0, generation=0, models={})
            found = dict(self._states(name, index))
            states = {state: found[state] for state in STATES if state in found}
            served, held = index.models.get(name), index.held.get(name)
            spec, report = self.specs.get(name), self.reports.get(name)
            yield Row(
                name,
                self.manifest,
                states,
                spec,
                served,
                held,
                report,
                index.live_rollouts.get(name),
            )

    def _states(self, name: str, index: Index) -> Iterator[tuple[str, str]]:
        served, held = index.models.get(name), index.held.get(name)
        pending = list(self._pending(name, index))
        yield from pending
        if self.broken:
            yield "broken manifest", ""
        if served and not pending:
            listed = self.broken or name in self.specs
            yield "published", "" if listed else "No manifest here lists it."
        elif not (served or pending):
            yield "never built", ""
        versions = {"": served, "The held version: ": held}
        for state, said in (
            ("degraded", [label + e.degraded for label, e in versions.items() if e and e.degraded]),
            ("warned", [label + w for label, e in versions.items() if e for w in e.warnings]),
        ):
            if said:
                yield state, "\n".join(said)

    def _pending(self, name: str, index: Index) -> Iterator[tuple[str, str]]:
        """Why consumers may not be getting what the manifest asks for."""
        spec, report = self.specs.get(name), self.reports.get(name)
        if report and report.cause:
            yield "failed", report.cause
        if rollout := index.live_rollouts.get(name):
            state = "rollout stopped" if rollout.stopped else "rolling out"
            yield state, rollout.stopped or f"{rollout.entry.version} reaches {rollout}."
        held = index.held.get(name)
        if held and not (rollout and rollout.entry.version == held.version):
            recall = index.recall_of(name, held.version)
            before = f" It was {recall}" if recall else ""
            yield "held", f"{held.version} waits to be promoted or rejected.{before}"
        if name in index.pinned and not rollout:
            state = "rolled back" if index.is_rolled_back(name) else "pinned"
            yield state, "No run changes what is served, until it is promoted."
        if report and report.version in index.rejected.get(name, []):
            yield "rejected", f"The manifest asks for {report.version}, which was rejected."
        if report and spec and not self.broken and report.request != keys.request(spec):
            yield "out of date", "The manifest has changed since the last run."
