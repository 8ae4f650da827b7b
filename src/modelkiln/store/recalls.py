"""The index's record of the versions that operators took back from devices."""

import logging
from dataclasses import dataclass
from typing import Literal

from modelkiln._util.text import some
from modelkiln.errors import StoreError
from modelkiln.store import fleet
from modelkiln.store.base import Store
from modelkiln.store.records import Author, Entry, Index, Recall, now
from modelkiln.store.reports import read_reports

log = logging.getLogger(__name__)
_KEPT_RECALLS = 20
"""For each name. Every device downloads the index, so it must not grow without end."""
_READING_SECONDS = 2


@dataclass(frozen=True)
class Recaller:
    """Records in the index who took a version back, and what devices had said of it."""

    author: Author | None
    found: list[fleet.Row]

    @classmethod
    def of(cls, store: Store, index: Index, author: Author | None) -> "Recaller":
        """Going back is urgent, so it neither waits long for the reports nor fails with them."""
        try:
            return cls(author, fleet.rows(index, read_reports(store, _READING_SECONDS)))
        except StoreError as error:
            log.warning("The devices' failures are not recorded with this decision. %s", error)
            return cls(author, [])

    def end_rollout(self, index: Index, name: str) -> None:
        rollout = index.rollouts.pop(name)
        self.record(index, rollout.entry, "recalled", rollout.stopped)

    def record(
        self,
        index: Index,
        entry: Entry,
        kind: Literal["recalled", "rolled back"],
        failures: str | None = None,
    ) -> None:
        if not failures and (failed := fleet.failures_of(entry.name, entry.version, self.found)):
            devices = some(sorted(row.device for row in failed), 3)
            failures = f"It failed on {devices}. {fleet.commonest_cause(failed)}"
        by, why = (self.author.by, self.author.why) if self.author else ("", "")
        recall = Recall(kind=kind, at=now(), by=by, why=why, failures=failures or "")
        recalls = [*index.recalled.get(entry.name, {}).items(), (entry.version, recall)]
        index.recalled[entry.name] = dict(recalls[-_KEPT_RECALLS:])


def reinstate(index: Index, name: str, version: str) -> None:
    """Forget that a version was recalled or rejected, since an operator gives it out again."""
    index.recalled.get(name, {}).pop(version, None)
    if version in index.rejected.get(name, []):
        index.rejected[name].remove(version)
