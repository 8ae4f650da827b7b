"""A plan, as the tasks of a run and `kiln plan --json` have it."""

import json
from datetime import datetime
from itertools import takewhile
from typing import Any, Literal

from pydantic import BaseModel

from modelkiln._util.text import duration, size
from modelkiln.manifest.target_choice import TargetChoice
from modelkiln.pipeline.build_plan import BuildPlan
from modelkiln.pipeline.changes import Change, Policy
from modelkiln.store.listings import Listing
from modelkiln.store.records import Turn, tools_in_words
from modelkiln.store.status import Fit


class Options(BaseModel):
    """The parameters of one run."""

    only: list[str] = []
    targets: list[TargetChoice] = []
    """Targets in place of the manifest's and the settings'. Published ones stay."""
    force: bool = False
    dry_run: bool = False
    prune: bool = False


def _excerpt(words: str, start: int, end: int) -> str:
    return f"{'...' if start else ''}{words[start:end]}{'...' if words[end:] else ''}"


class Difference(BaseModel):
    """One way in which a build differs from the published version."""

    setting: str
    old: Any
    new: Any
    kind: str | None = None
    """The word under which `why` has it, such as `source`. With None, `why` has it whole."""

    def values(self, length: int) -> list[str]:
        """The old and the new value, each cut to about `length` characters around what differs."""
        old, new = (
            "none" if value is None else json.dumps(value, ensure_ascii=False)
            for value in (self.old, self.new)
        )
        shared = sum(1 for _ in takewhile(bool, map(str.__eq__, old, new)))
        start = max(shared - length // 4, 0) if max(len(old), len(new)) > length else 0
        return [_excerpt(words, start, start + length) for words in (old, new)]

    def named(self) -> str:
        return "{} (from {} to {})".format(self.setting, *self.values(80))

    def __str__(self) -> str:
        return "{}: from {} to {}".format(self.setting, *self.values(120))


class Decision(BaseModel):
    """What a run does about one build, and why."""

    name: str
    action: Literal["build", "check", "reuse", "refuse"]
    """`check` runs the task's cases on a version that the store has."""
    why: str
    key: str | None = None
    replaces: str | None = None
    transient: bool = False
    """Whether a refusal may be gone at the next try."""
    differences: list[Difference] = []
    change: Change | None = None
    """What consumers would get, if that is not what they have."""
    fetch_bytes: int | None = None
    """What a device on the served version would fetch. Before a build, it is an estimate."""
    policy: Policy = Policy()
    cases: int | None = None
    """How many cases the task has."""
    warnings: list[str] = []
    notes: list[str] = []
    memory: dict[str, int] | None = None
    devices: list[Fit] = []
    weights: str | None = None
    """Plain or calibrated, in words."""
    tool_calls: str | None = None
    """`single` or `parallel` if the version can call tools."""
    calibration_seconds: float | None = None
    """An estimate of how long calibrating takes on this builder."""
    request: str | None = None
    """A digest of the manifest's entry, as it was planned."""
    turn: Turn | None = None
    """When the build was planned again, if that was later than the rest of its run."""
    job: BuildPlan | None = None
    """What `kiln build` is given, where the action is to build or check."""
    builders: list[str] = []
    """The named builders that have a stage to do."""

    @property
    def remarks(self) -> list[str]:
        """What else there is to know before a run, a line each, with none of a manifest's text."""
        lines = [self.change.describe(dry_run=True)] if self.change else []
        if self.fetch_bytes is not None:
            about = "about " if self.action == "build" else ""
            lines.append(
                f"A device on the served version will fetch {about}{size(self.fetch_bytes)}."
            )
        if self.weights:
            seconds = self.calibration_seconds
            estimate = f", in about {duration(seconds)}" if seconds else ""
            lines += [
                f"Weights: {self.weights}{estimate}",
                f"Tools: {tools_in_words(self.tool_calls)}",
            ]
        if self.cases:
            lines.append(f"Cases: {self.cases:,}")
        return lines

    def without_job(self) -> "Decision":
        return self.model_copy(update={"job": None})


class Plan(BaseModel):
    """The decisions of one run."""

    manifest: str
    store: str
    generation: int
    planned_at: datetime
    options: Options
    decisions: list[Decision]
    toolchains: dict[str, dict[str, Any]] = {}
    """What each builder had, for later plans on machines with no compiler. "" is the default."""
    file_name: str | None = None
    """What the manifest would be called without a `name`."""
    listing: Listing | None = None
    """The manifest's file and its models, unless it gives a `name`."""
    listed: list[str] = []
    """Every name that the manifest had, if the run prunes."""
    prunes: list[str] = []
    spares: list[str] = []
    """Names that the manifest lacks and that stay, since they may be another file's."""

    @property
    def turn(self) -> Turn:
        return self.generation, self.planned_at

    def turn_of(self, decision: Decision) -> Turn:
        return decision.turn or self.turn
