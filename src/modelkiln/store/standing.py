"""A model's release state, by which a decision knows that nothing came in between."""

from collections.abc import Mapping
from typing import NamedTuple

from modelkiln._util.text import digest
from modelkiln.errors import OvertakenError
from modelkiln.store.records import Index, Rollout


class Standing(NamedTuple):
    """All that a decision about one name depends on."""

    served: str | None
    held: str | None
    pinned: bool
    rollout: Rollout | None
    changed_in: int
    """The generation of the last change, which shows also a change that was undone since."""

    @property
    def rolling(self) -> str | None:
        return self.rollout.entry.version if self.rollout else None

    @property
    def waiting(self) -> str | None:
        """The version that promoting releases."""
        return self.held or self.rolling

    @property
    def digest(self) -> str:
        """The standing in a few characters, for a form to carry."""
        terms = self.rollout.model_dump(mode="json", exclude={"entry"}) if self.rollout else None
        return digest([self.served, self.held, self.pinned, self.rolling, terms, self.changed_in])

    def __str__(self) -> str:
        words = f"serves {self.served or 'nothing'}{' (pinned)' if self.pinned else ''}"
        if self.held and self.held != self.rolling:
            words += f", and {self.held} waits"
        if self.rollout:
            how = "has stopped at" if self.rollout.stopped else "is rolling out to"
            words += f", and {self.rolling} {how} {self.rollout}"
        return words


Seen = Mapping[str, Standing]


def standing(index: Index, name: str) -> Standing:
    served, held = index.models.get(name), index.held.get(name)
    return Standing(
        served.version if served else None,
        held.version if held else None,
        name in index.pinned,
        index.live_rollouts.get(name),
        index.changed_in.get(name, 0),
    )


def require_standing(index: Index, name: str, seen_digest: str) -> Standing:
    """A name's standing, if it is still the one with that digest."""
    now = standing(index, name)
    if now.digest != seen_digest:
        raise OvertakenError(
            f"{name} has changed since you looked: it now {now}. Nothing was changed. Look at it "
            "again."
        )
    return now


def require_as_seen(index: Index, seen: Seen) -> None:
    for name, then in seen.items():
        require_standing(index, name, then.digest)


def stamp_changes(old: Index, new: Index, generation: int) -> None:
    """Note in `new` which names' standing this generation changes."""
    names = {name for i in (old, new) for name in (*i.models, *i.held, *i.pinned, *i.rollouts)}
    changed = {name for name in names if standing(old, name) != standing(new, name)}
    earlier = {name: number for name, number in new.changed_in.items() if name in names}
    new.changed_in = earlier | dict.fromkeys(sorted(changed), generation)
