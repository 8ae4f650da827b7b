"""Joins the manifests with the store, into one row for each build."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from modelkiln.errors import KilnError
from modelkiln.manifest import BuildSpec, Manifest, load_folder
from modelkiln.pipeline import keys
from modelkiln.store import Store
from modelkiln.store.index import read_index
from modelkiln.store.records import Entry, Index
from modelkiln.store.status import Report, read_status

STATES = ("failed", "out of date", "never built", "published", "unknown")


@dataclass(frozen=True)
class Row:
    name: str
    manifest: str
    state: str
    note: str = ""
    spec: BuildSpec | None = None
    entry: Entry | None = None
    log: str | None = None
    """The failed task's log, relative to Airflow's root."""

    def matches(self, words: str) -> bool:
        entry = self.entry
        known = [self.name, self.manifest, self.spec.model if self.spec else ""]
        known += (
            [
                entry.source.commit,
                entry.compat_hash or "",
                entry.weights.kind,
                "degraded" * bool(entry.degraded),
                *(lib.target for lib in entry.libraries),
            ]
            if entry
            else []
        )
        haystack = " ".join(known).casefold()
        return all(word in haystack for word in words.casefold().split())


SORTS: dict[str, Callable[[Row], Any]] = {
    "name": lambda row: row.name.casefold(),
    "state": lambda row: STATES.index(row.state),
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


def load_catalog(folder: Path, connect: Callable[[], Store]) -> Catalog:
    manifests, errors = load_folder(folder)
    catalog = Catalog(problems=[str(error) for error in errors])
    try:
        catalog.store = store = connect()
        index = read_index(store)
        reports = {
            manifest.name: read_status(store, manifest.name).builds for manifest in manifests
        }
    except KilnError as error:
        catalog.problems.append(f"The store cannot be read, so no build's state is known. {error}")
        catalog.rows = [
            Row(spec.name, m.name, "unknown", spec=spec) for m in manifests for spec in m.builds
        ]
        return catalog
    catalog.index = index
    catalog.rows = [
        _row(m, spec, index, reports[m.name].get(spec.name)) for m in manifests for spec in m.builds
    ]
    listed = {(row.manifest, row.name) for row in catalog.rows}
    catalog.rows += [
        Row(name, entry.manifest, "published", "No manifest here lists it.", entry=entry)
        for name, entry in index.models.items()
        if (entry.manifest, name) not in listed
    ]
    return catalog


def _row(manifest: Manifest, spec: BuildSpec, index: Index, report: Report | None) -> Row:
    name, entry, log = spec.name, index.models.get(spec.name), None
    if entry and entry.manifest != manifest.name:
        entry = None
    if report and report.cause:
        state, note = "failed", report.cause
        parts = ("dags", manifest.dag_id, "runs", report.run_id, "tasks", name)
        log = "/".join(quote(part, safe="") for part in parts)
    elif name in index.pinned:
        state, note = "out of date", "It is rolled back, until kiln promote."
    elif name in index.held:
        state, note = "out of date", "A new version waits for kiln promote."
    elif entry is None:
        state, note = "never built", ""
    elif report and report.request != keys.request(spec):
        state, note = "out of date", "The manifest has changed since the last run."
    else:
        state, note = "published", ""
    return Row(name, manifest.name, state, note, spec, entry, log)
