"""What a run tells the operator."""

from typing import Literal

from pydantic import BaseModel

from modelkiln._util.text import duration, some
from modelkiln.pipeline.changes import Change
from modelkiln.store.case_records import CaseCounts
from modelkiln.store.pooling_records import Parity
from modelkiln.store.records import Quality, Step


def spared_words(manifest: str, spared: list[str]) -> list[str]:
    """The line that says why pruning left these names, if it left any."""
    if not spared:
        return []
    return [
        f"Not pruned, since another manifest that is called {manifest} may own them: "
        f'{some(spared)}. If there is no other, give this one "name": "{manifest}".'
    ]


class Outcome(BaseModel):
    name: str
    result: Literal["built", "checked", "reused", "failed", "would build", "would check", "skipped"]
    detail: str
    version: str | None = None
    change: Change | None = None
    """What consumers get, if that is not what they had."""
    size: int | None = None
    quality: Quality | Parity | None = None
    weights: str | None = None
    """Plain or calibrated, in words."""
    degraded: str | None = None
    cases: CaseCounts | None = None
    steps: list[Step] = []
    warnings: list[str] = []
    waits: bool = False
    """Whether this run put its version on hold."""

    @property
    def remarks(self) -> list[str]:
        found: dict[str, object] = {
            "Degraded": self.degraded,
            "Weights": self.weights,
            "Cases passed": self.cases,
        }
        found["Compared"] = self.cases and self.cases.against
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
    spared: list[str] = []
    """Names that a run with prune left, since they may be another file's."""
    dry_run: bool = False
    would_prune: list[str] = []
    seconds: float | None = None
    """From the run's start."""
    gpu_seconds: float | None = None
    """That builds held a GPU, over all their tries, times the GPUs of each."""

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.result == "failed"]

    @property
    def waiting(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.waits]

    @property
    def times(self) -> str:
        if self.seconds is None:
            return ""
        gpu = f"{duration(self.gpu_seconds)} of" if self.gpu_seconds else "no"
        return f"It took {duration(self.seconds)}, and {gpu} GPU time."

    @property
    def changes(self) -> list[str]:
        return [
            f"{outcome.name}: {outcome.change.describe(dry_run=self.dry_run)}"
            for outcome in self.outcomes
            if outcome.change
        ]

    def _as_dry_run(self) -> list[str]:
        lines = [f"{self.manifest}: this is a dry run, and it changed nothing."]
        for result, verb in (("would build", "build"), ("reused", "reuse"), ("failed", "refuse")):
            found = [outcome for outcome in self.outcomes if outcome.result == result]
            lines += [f"Would {verb} {o.name}: {o.detail}" for o in found]
            if not found:
                lines.append(f"Would {verb} nothing.")
        checked = (outcome for outcome in self.outcomes if outcome.result == "would check")
        lines += [f"Would check {o.name}: {o.detail}" for o in checked]
        lines += self.changes or ["No served version would be replaced."]
        lines += [f"Would prune {name}." for name in self.would_prune or ["nothing"]]
        return [*lines, *spared_words(self.manifest, self.spared)]

    def __str__(self) -> str:
        if self.dry_run:
            return "\n".join(self._as_dry_run())
        lines = [
            f"{self.manifest}: {len(self.failures)} of {len(self.outcomes)} builds failed.",
            *(f"{o.name}: {o.detail}" for o in self.failures),
            *self.changes,
            *(
                f"{o.name} waits for approval, as {o.version}. See it on the Models page, or with "
                f"`kiln diff {o.name}`."
                for o in self.waiting
            ),
            *(f"{o.name} is degraded: {o.degraded}" for o in self.outcomes if o.degraded),
            *(f"Pruned {name}." for name in self.pruned),
            *spared_words(self.manifest, self.spared),
            self.times,
        ]
        return "\n".join(filter(None, lines))
