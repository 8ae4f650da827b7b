"""A plan, as the tasks of a run and `kiln plan --json` have it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from modelkiln.manifest.target_choice import TargetChoice
from modelkiln.pipeline.build_plan import Job
from modelkiln.pipeline.changes import Change, Policy
from modelkiln.store.listings import Listing
from modelkiln.store.records import Turn


class Options(BaseModel):
    only: list[str] = []
    targets: list[TargetChoice] = []
    """For this run, in place of the manifest's and the settings'. Published targets stay."""
    force: bool = False
    dry_run: bool = False
    prune: bool = False


class Decision(BaseModel):
    name: str
    action: Literal["build", "reuse", "refuse"]
    why: str
    key: str | None = None
    replaces: str | None = None
    transient: bool = False
    """Whether a refusal may be gone at the next try."""
    change: Change | None = None
    """What consumers would get, if that is not what they have."""
    policy: Policy = Policy()
    warnings: list[str] = []
    notes: list[str] = []
    memory: dict[str, int] | None = None
    weights: str | None = None
    """Plain or calibrated, in words."""
    calibration_seconds: float | None = None
    """An estimate, for this builder."""
    request: str | None = None
    """A digest of the manifest's entry, as it was planned."""
    turn: Turn | None = None
    """Where it was planned again, later than the rest."""
    job: Job | None = None
    """The default builder's, unless its part is done."""
    later_jobs: list[Job] = []
    """The named builders', in their order."""

    builders: list[str] = []
    """The named builders that have a job."""

    def without_jobs(self) -> "Decision":
        return self.model_copy(update={"job": None, "later_jobs": []})

    @property
    def jobs(self) -> list[Job]:
        return [*filter(None, [self.job]), *self.later_jobs]


class Plan(BaseModel):
    manifest: str
    store: str
    generation: int
    planned_at: datetime
    options: Options
    decisions: list[Decision]
    file_name: str | None = None
    """What the manifest would be called without a `name`."""
    listing: Listing | None = None
    """The manifest's file and its models, unless it gives a `name`."""
    listed: list[str] = []
    """Where it prunes, every name that the manifest had."""
    prunes: list[str] = []
    spares: list[str] = []
    """Names that it lacks and does not prune, since they may be another file's."""

    @property
    def turn(self) -> Turn:
        return self.generation, self.planned_at

    def turn_of(self, decision: Decision) -> Turn:
        return decision.turn or self.turn
