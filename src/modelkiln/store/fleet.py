"""Who runs what, from the devices' reports and the index."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from statistics import median

from modelkiln.store.records import Index, Rollout, now
from modelkiln.store.reports import HEARTBEAT, ModelReport, Reports

SILENCE = 4 * HEARTBEAT
STATES = ("failed", "stuck", "unreadable", "silent", "behind", "up to date")


@dataclass(frozen=True)
class Row:
    """One model on one device."""

    device: str
    name: str
    states: list[str]
    at: datetime
    hardware: str
    said: ModelReport

    @property
    def why(self) -> str:
        return ": ".join(filter(None, [self.said.wanted, self.said.cause]))

    def matches(self, words: str) -> bool:
        known = f"{self.device} {self.hardware} {self.said.version} {self.why}".casefold()
        return all(word in known for word in words.casefold().split())


def rows(index: Index, reports: Reports, silence: timedelta = SILENCE) -> list[Row]:
    """Those that need attention come first."""
    found = _rows(index, reports, now() - silence)
    return sorted(found, key=lambda row: (STATES.index(row.states[0]), row.name, row.device))


def _rows(index: Index, reports: Reports, cutoff: datetime) -> Iterator[Row]:
    for device, heard in reports.devices.items():
        silent = ["silent"] * (heard.at < cutoff)
        if heard.report is None:
            yield Row(device, "", ["unreadable", *silent], heard.at, "", ModelReport())
            continue
        for name, said in heard.report.models.items():
            due = index.due_to(device, name, said.version)
            states = [said.result] * (said.result != "ok") + silent
            if said.result == "ok" and due and due[0].version != said.version:
                states.append("behind")
            yield Row(device, name, states or ["up to date"], heard.at, heard.report.hardware, said)


@dataclass(frozen=True)
class Progress:
    """Of a rollout, among the devices that it reaches and that are not silent."""

    devices: int
    running: int
    failed: int

    def passes(self, max_failures: float) -> bool:
        return 100 * self.failed > max_failures * self.devices

    def __str__(self) -> str:
        return f"{self.running:,} running and {self.failed:,} failed, of {self.devices:,}"


def failures(rollout: Rollout, found: list[Row]) -> list[Row]:
    return [
        row
        for row in found
        if (row.name, row.said.result, row.said.wanted)
        == (rollout.entry.name, "failed", rollout.entry.version)
        and rollout.reaches(row.device)
    ]


def progress(rollout: Rollout, found: list[Row]) -> Progress:
    """A failure goes on counting when its device falls silent, which it may have caused."""
    failed = {row.device for row in failures(rollout, found)}
    reached = [
        row
        for row in found
        if row.name == rollout.entry.name
        and (row.device in failed or ("silent" not in row.states and rollout.reaches(row.device)))
    ]
    running = sum(row.said.version == rollout.entry.version for row in reached)
    return Progress(len(reached), running, len(failed))


@dataclass(frozen=True)
class Tally:
    """The devices that run one version."""

    name: str
    version: str | None
    role: str
    devices: int
    tokens_per_second: float | None
    """The median."""
    states: dict[str, int] = field(default_factory=dict)


def tallies(index: Index, found: list[Row]) -> list[Tally]:
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in found:
        if row.name:
            groups[row.name, row.said.version or ""].append(row)
    roles = {(e.name, e.version): "served" for e in index.models.values()}
    roles |= {(name, r.entry.version): "rolling out" for name, r in index.live_rollouts.items()}
    made = []
    for (name, version), group in sorted(groups.items()):
        speeds = [speed for row in group if (speed := row.said.tokens_per_second) is not None]
        counts = Counter(state for row in group for state in row.states)
        states = {state: counts[state] for state in STATES if counts[state]}
        role, speed = roles.get((name, version), ""), median(speeds) if speeds else None
        made.append(Tally(name, version or None, role, len(group), speed, states))
    return made
