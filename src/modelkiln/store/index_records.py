"""The wire format of the index: which version each name has, and the decisions about it."""

import hashlib
from datetime import datetime
from typing import Literal

from pydantic import Field, NonNegativeInt

from modelkiln._util.text import some
from modelkiln.errors import InputError
from modelkiln.store import legacy
from modelkiln.store.records import Entry
from modelkiln.store.release_state import ReleaseState
from modelkiln.store.wire import Name, Prefix, R, Record

FORMAT_VERSION = 1
MAX_REASON = 500


class Rollout(Record):
    """A version that some devices get, while the rest get the one in `models`."""

    entry: Entry
    base: Name | None
    """The version that was served when the rollout began. If that changes, the rollout is void."""
    percent: float = Field(default=0, ge=0, le=100)
    canaries: list[str] = []
    """Devices that get it whatever the share."""
    max_failures: float = Field(default=10, ge=0, le=100)
    """The percentage of its devices that may fail."""
    started_at: datetime
    stopped: str | None = None
    """Why no more devices get it. Those that run it go on doing so."""

    def reaches(self, device: str) -> bool:
        digest = hashlib.sha256(f"{self.entry.name}/{device}".encode()).digest()
        place = 100 * int.from_bytes(digest[:4], "big") / 2**32
        return place < self.percent or device in self.canaries

    @property
    def terms(self) -> str:
        """The rollout's failure limit and its canaries, in words."""
        limit = f"failure limit {self.max_failures:g}%"
        return f"{limit}; canaries: {some(self.canaries)}" if self.canaries else limit

    def __str__(self) -> str:
        parts = [f"{self.percent:g}%"] if self.percent else []
        if count := len(self.canaries):
            parts.append("1 canary" if count == 1 else f"{count} canaries")
        return " and ".join(parts)


class Recall(Record):
    """An operator's decision to take a version away from the devices that have it."""

    kind: Literal["recalled", "rolled back"]
    """`recalled` ended the version's rollout. A version that is `rolled back` was served."""
    at: datetime
    by: str = ""
    why: str = ""
    failures: str = ""
    """How many devices had failed the version by then, and why. Empty if none was known to."""

    def __str__(self) -> str:
        by = f" by {self.by}" if self.by else ""
        why = f" ({self.why})" if self.why else ""
        return f"{self.kind}{by} on {self.at:%Y-%m-%d}{why}. {self.failures}".rstrip()


class Signature(Record):
    algorithm: Literal["ed25519"] = "ed25519"
    value: str
    key_id: str | None = Field(default=None, max_length=64)
    """The first 16 digits of the SHA-256 of the public key in DER."""


class Author(Record):
    by: str
    why: str = ""
    write_id: str = ""
    """The `write_id` of the generation that this author wrote."""
    form: str = ""
    """A digest of the Models page's form that asked for the change, to know it if sent again."""

    @classmethod
    def of(cls, by: str, why: str, form: str = "") -> "Author":
        words = " ".join(why.encode(errors="replace").decode().split())
        if len(words) > MAX_REASON:
            raise InputError(f"A reason may have {MAX_REASON} characters. Shorten it.")
        return cls(by=by, why=words, form=form)


class Index(Record):
    """Everything that a consumer needs."""

    format_version: int
    generation: NonNegativeInt
    write_id: str = ""
    """A random id, by which a writer whose reply was lost recognises its own write."""
    published_at: datetime | None = None
    reason: str = ""
    author: Author | None = None
    lost: bool = False
    """In history/: `kiln repair` put this in the place of a generation that it could not read."""
    models: dict[Name, Entry]
    held: dict[Name, Entry] = {}
    """Versions that wait for `kiln promote`."""
    pinned: list[Name] = []
    """Names that were rolled back or held, and that runs may not change until `kiln promote`."""
    kept: list[Name] = []
    """The names in `pinned` that were held as they are, and not rolled back."""
    rejected: dict[Name, list[Name]] = {}
    """For each name, the versions that runs may not offer again."""
    rollouts: dict[Name, Rollout] = {}
    """Versions that some devices get before they are served. Only `kiln sync` follows these."""
    recalled: dict[Name, dict[Name, Recall]] = {}
    """For each name, the last versions that were recalled or rolled back. Devices leave them."""
    changed_in: dict[Name, NonNegativeInt] = {}
    """For each name, the generation that last changed what is served, held, pinned or rolling."""
    retired: list[Prefix] = []
    """Versions that `kiln gc` is deleting. They can never be published again."""
    before_signing: dict[str, str] | None = None
    """The SHA-256 of each generation in history/ that came before the first signature."""
    signature: Signature | None = None

    @property
    def written_by(self) -> Author | None:
        return legacy.author(self)

    def was_published_after(self, other: "Index") -> bool:
        ours, theirs = self.published_at, other.published_at
        return ours is not None and theirs is not None and ours > theirs

    @property
    def live_rollouts(self) -> dict[str, Rollout]:
        return {name: r for name, r in self.rollouts.items() if not legacy.is_void(self, r)}

    def state(self, name: str) -> ReleaseState:
        """Gather one name's release state from the index's keys."""
        return ReleaseState(
            name,
            served=self.models.get(name),
            held=self.held.get(name),
            rollout=self.live_rollouts.get(name),
            pinned=name in self.pinned,
            rolled_back=self.is_rolled_back(name),
            rejected=tuple(self.rejected.get(name, ())),
            recalled=self.recalled.get(name, {}),
            changed_in=self.changed_in.get(name, 0),
        )

    def set_state(self, state: ReleaseState) -> None:
        """Spread one name's release state over the index's keys. The writer sets `changed_in`."""
        name = state.name
        if state == self.state(name):
            return
        _set_or_remove(self.models, name, state.served)
        _set_or_remove(self.held, name, state.held)
        _set_or_remove(self.rollouts, name, state.rollout)
        self.pinned = _with_or_without(self.pinned, name, state.pinned)
        self.kept = _with_or_without(self.kept, name, state.pinned and not state.rolled_back)
        if state.rejected or name in self.rejected:
            self.rejected[name] = list(state.rejected)
        if state.recalled or name in self.recalled:
            self.recalled[name] = dict(state.recalled)

    def is_rolled_back(self, name: str) -> bool:
        return name in self.pinned and name not in self.kept

    def entries(self) -> list[Entry]:
        rolling = [r.entry for r in self.live_rollouts.values()]
        held = {entry.prefix: entry for entry in (*rolling, *self.held.values())}
        return [*self.models.values(), *held.values()]


def _set_or_remove(section: dict[str, R], name: str, record: R | None) -> None:
    if record:
        section[name] = record
    else:
        section.pop(name, None)


def _with_or_without(names: list[str], name: str, present: bool) -> list[str]:
    return sorted({*names, name} if present else set(names) - {name})
