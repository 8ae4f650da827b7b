"""What a manifest's runs leave for each other and for the Models page. Consumers never read it."""

import random
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from modelkiln._util.text import size
from modelkiln.errors import CommitConflictError, CommitUnknownError, StoreError
from modelkiln.store import legacy
from modelkiln.store.base import Store
from modelkiln.store.builds import parse_record, read_record
from modelkiln.store.listings import Listing
from modelkiln.store.records import Turn
from modelkiln.store.wire import Record

_TRIES = 20


class Fit(Record):
    """A build on one of its task's devices, by estimate."""

    device: str
    target: str
    fits: bool
    needed_bytes: int
    usable_bytes: int
    longest_context: int
    """The longest that would fit with the build's prefill chunk, up to the model's own."""
    ceiling_tokens_per_second: float
    """The device's bandwidth over the weights that a token reads. One sequence is never faster.
    0 for a model that does not decode."""

    def __str__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        memory = f"{size(self.needed_bytes)} of {size(self.usable_bytes)}"
        words = f"{verdict}, with {memory}. Longest context {self.longest_context:,}."
        if ceiling := self.ceiling_tokens_per_second:
            words += f" Ceiling {ceiling:,.1f} tokens a second."
        return words


class Report(Record):
    """What the last run that covered a build found."""

    request: str
    """A digest of what the manifest asked for."""
    cause: str | None
    run_id: str
    at: datetime
    turn: Turn | None = None
    version: str | None = None
    """The version that the run offered."""
    devices: list[Fit] = []

    def is_after(self, turn: Turn) -> bool:
        return self.turn > turn if self.turn else self.at > turn[1]


class Pruning(Record):
    turn: Turn
    keep: list[str]


class Status(Record):
    builds: dict[str, Report] = {}
    claims: dict[str, Turn] = {}
    """The newest run that offered each name. One with nothing to do leaves no other trace."""
    pruning: Pruning | None = None
    """The newest run that pruned."""
    writing: dict[str, int] = {}
    """The runs that may be about to change the index, and the generation that each has read."""
    listings: list[Listing] = []
    """A listing for each file that has run under this name without giving it as its `name`."""
    toolchains: dict[str, dict[str, Any]] = {}
    """Each builder's toolchain at the last run. The default builder's name is empty."""

    @property
    def files(self) -> list[Listing]:
        """The listing of each manifest file that has run under this name."""
        names = legacy.names_without_listing(self)
        return [Listing(names=names)] if names else self.listings

    def is_overtaken(self, name: str, turn: Turn) -> bool:
        """Whether a newer run has said what this name is to be."""
        pruning = self.pruning
        return self.claims.get(name, turn) > turn or bool(
            pruning and pruning.turn > turn and name not in pruning.keep
        )

    def forget_after(self, generation: int) -> None:
        """Drop the claims after a generation, since a store begun afresh counts from 1 again."""
        self.claims = {name: turn for name, turn in self.claims.items() if turn[0] <= generation}
        if self.pruning and self.pruning.turn[0] > generation:
            self.pruning = None
        for report in self.builds.values():
            if report.turn and report.turn[0] > generation:
                report.turn = None


def status_key(manifest: str) -> str:
    return f"status/{manifest}.json"


def read_status(store: Store, manifest: str) -> Status:
    return read_record(store, status_key(manifest), Status) or Status()


def change_status(store: Store, manifest: str, change: Callable[[Status], None]) -> Status:
    """Update a status by a conditional write. `change` may run again, also on its own result."""
    key, failure = status_key(manifest), ""
    for attempt in range(_TRIES):
        found = store.find(key)
        status = (found and parse_record(Status, found.data)) or Status()
        change(status)
        try:
            store.commit(key, status.to_bytes(), found.tag if found else None)
        except (CommitConflictError, CommitUnknownError) as error:
            failure = str(error)
            time.sleep(random.uniform(0, 0.02 * (attempt + 1)))
        else:
            return status
    raise StoreError(f"Could not record this run in {key}. {failure}")
