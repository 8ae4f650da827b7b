"""One model's release state, as a value. `transitions` has the decisions that change it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from modelkiln._util.text import digest
from modelkiln.errors import OvertakenError
from modelkiln.store.pooling_records import Drift

if TYPE_CHECKING:
    from modelkiln.store.case_records import Paired
    from modelkiln.store.index_records import Recall, Rollout
    from modelkiln.store.records import Entry


@dataclass(frozen=True)
class ReleaseState:
    """All that the index says of one name. `Index.state` reads it, and `set_state` stores it."""

    name: str
    served: Entry | None = None
    held: Entry | None = None
    rollout: Rollout | None = None
    pinned: bool = False
    rolled_back: bool = False
    """Whether a rollback set the pin, and not a hold or a rollout."""
    rejected: tuple[str, ...] = ()
    recalled: Mapping[str, Recall] = field(default_factory=dict)
    changed_in: int = 0
    """The generation of the last change, which shows also a change that was undone since."""

    @property
    def served_version(self) -> str | None:
        return self.served.version if self.served else None

    @property
    def held_version(self) -> str | None:
        return self.held.version if self.held else None

    @property
    def rollout_version(self) -> str | None:
        return self.rollout.entry.version if self.rollout else None

    @property
    def waiting_version(self) -> str | None:
        """The version that promoting releases."""
        return self.held_version or self.rollout_version

    @property
    def regression(self) -> Paired | Drift | None:
        """The held version's loss of cases against the served one, or its vectors' drift."""
        drift = self.held.drift if self.held else None
        if drift and drift.obstacle and drift.version == self.served_version:
            return drift
        paired = self.held.cases.against if self.held and self.held.cases else None
        is_current = paired and paired.regressed and paired.version == self.served_version
        return paired if is_current else None

    @property
    def entries(self) -> list[Entry]:
        """The entries that are held, rolling out and served, in that order."""
        found = self.held, self.rollout.entry if self.rollout else None, self.served
        return [entry for entry in found if entry]

    @property
    def owner(self) -> str | None:
        """The manifest that the name belongs to."""
        return self.entries[-1].manifest if self.entries else None

    def rollout_of(self, version: str | None) -> Rollout | None:
        return self.rollout if version == self.rollout_version else None

    def recall_of(self, version: str | None) -> Recall | None:
        """Why devices must leave a version. None while it is served or rolling out."""
        given_out = version in (self.served_version, self.rollout_version)
        return None if given_out else self.recalled.get(version or "")

    def role(self, version: str | None) -> str:
        """What a version is to its model, as screens label it. Empty for any other version."""
        if self.served and self.served.version == version:
            return "served"
        if rollout := self.rollout_of(version):
            return "stopped" if rollout.stopped else "rolling out"
        if version in self.rejected:
            return "rejected"
        if recall := self.recall_of(version):
            return recall.kind
        return "held" if self.held and self.held.version == version else ""

    def due_to(self, device: str, running: str | None) -> list[Entry]:
        """What a device should run, and then what it should fall back on."""
        due, rollout = [self.served] if self.served else [], self.rollout
        if rollout and rollout.reaches(device):
            keeps = running == rollout.entry.version
            return [rollout.entry, *due] if keeps or not rollout.stopped else due
        return due

    @property
    def digest(self) -> str:
        """A digest of all that an operator's decision depends on, for a form to carry."""
        terms = self.rollout.model_dump(mode="json", exclude={"entry"}) if self.rollout else None
        served, held, rolling = self.served_version, self.held_version, self.rollout_version
        return digest([served, held, self.pinned, rolling, terms, self.changed_in])

    def require_as_seen(self, seen_digest: str) -> None:
        """Refuse a decision if the state is no longer the one that the operator saw."""
        if self.digest != seen_digest:
            raise OvertakenError(
                f"{self.name} has changed since you looked: it now {self}. Nothing was changed. "
                "Look at it again."
            )

    def __str__(self) -> str:
        words = f"serves {self.served_version or 'nothing'}{' (pinned)' if self.pinned else ''}"
        if self.held and self.held.version != self.rollout_version:
            words += f", and {self.held.version} waits"
        if self.rollout:
            how = "has stopped at" if self.rollout.stopped else "is rolling out to"
            words += f", and {self.rollout_version} {how} {self.rollout}"
        return words
