"""What a run tells the operator."""

from typing import Literal

from pydantic import BaseModel

from modelkiln.store.records import Quality, Step


class Outcome(BaseModel):
    name: str
    result: Literal["built", "reused", "failed", "would build"]
    detail: str
    version: str | None = None
    size: int | None = None
    quality: Quality | None = None
    weights: str | None = None
    """Plain or calibrated, in words."""
    degraded: str | None = None
    steps: list[Step] = []
    warnings: list[str] = []

    @property
    def remarks(self) -> list[str]:
        found = {"Degraded": self.degraded, "Weights": self.weights}
        return [f"{label}: {words}" for label, words in found.items() if words]

    def __str__(self) -> str:
        notes = [
            self.detail,
            *self.remarks,
            *self.warnings,
            *map(str, self.steps),
            *([str(self.quality)] if self.quality else []),
        ]
        return f"{self.name}: {self.result}. {' | '.join(notes)}"


class Summary(BaseModel):
    manifest: str
    store: str
    generation: int
    index_changed: bool = False
    outcomes: list[Outcome]
    pruned: list[str] = []

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.result == "failed"]

    def __str__(self) -> str:
        failures = self.failures
        head = f"{self.manifest}: {len(failures)} of {len(self.outcomes)} builds failed."
        degraded = [f"{o.name} is degraded: {o.degraded}" for o in self.outcomes if o.degraded]
        return "\n".join([head, *(f"{o.name}: {o.detail}" for o in failures), *degraded])
