"""Gives a held version to some devices first, and stops if too many of them fail."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from modelkiln.errors import InputError
from modelkiln.store import desk, fleet
from modelkiln.store.base import Store
from modelkiln.store.index import read_index
from modelkiln.store.records import Author, Index, Rollout, now
from modelkiln.store.reports import device_id, read_reports
from modelkiln.store.writer import Updated, update

MAX_CANARIES = 1000


def _share(word: str | None, what: str) -> float | None:
    if word is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,3}(?:[.,]\d{1,2})?|\.\d{1,2})\s*%?\s*", word, re.ASCII)
    if not match or (share := float(match[1].replace(",", "."))) > 100:
        raise InputError(
            f"{what} is {word[:40]!r}. Give a percentage from 0 to 100, as in 5 or 0.5."
        )
    return share


@dataclass(frozen=True)
class Reach:
    """What is None or empty stays as it is."""

    percent: float | None = None
    canaries: list[str] = field(default_factory=list)
    max_failures: float | None = None

    @classmethod
    def of(cls, percent: str | None, canaries: Iterable[str], max_failures: str | None) -> "Reach":
        """As someone typed it."""
        words = [word for some in canaries for word in some.replace(",", " ").split()]
        return cls(
            _share(percent, "The share of devices"),
            list(map(device_id, words)),
            _share(max_failures, "The share of failures"),
        )


def _widened(index: Index, name: str, version: str, reach: Reach) -> Rollout:
    old, served = index.live_rollouts.get(name), index.models.get(name)
    if old and old.entry.version == version:
        new = old.model_copy(update={"stopped": None})
    elif old and not old.stopped:
        raise InputError(
            f"{old.entry.version} is rolling out. Nothing was changed. First finish that with "
            f"--version {old.entry.version} --percent 100, or end it with `kiln rollback {name}`."
        )
    elif (held := index.held.get(name)) and held.version == version:
        new = Rollout(entry=held, base=served.version if served else None, started_at=now())
    else:
        raise InputError(
            f"No version of {name} waits, so there is none to roll out. Run `kiln hold {name}` "
            "before the run that builds one."
        )
    if reach.percent is not None and reach.percent < new.percent:
        raise InputError(
            f"{version} has reached {new.percent:g}% already, and a share only grows. Nothing was "
            f"changed. To recall it, run `kiln rollback {name}`."
        )
    new.percent = new.percent if reach.percent is None else reach.percent
    new.max_failures = new.max_failures if reach.max_failures is None else reach.max_failures
    new.canaries = sorted({*new.canaries, *reach.canaries})
    if not (new.percent or new.canaries):
        raise InputError("That reaches no device. Give a share above 0, or name a canary.")
    if len(new.canaries) > MAX_CANARIES:
        raise InputError(f"A rollout may have {MAX_CANARIES} canaries. For more, give a share.")
    return new


def _verdict(rollout: Rollout, found: list[fleet.Row], max_failures: float) -> str | None:
    progress = fleet.progress(rollout, found)
    if not progress.passes(max_failures):
        return None
    (cause, _), *_ = Counter(r.said.cause for r in fleet.failures(rollout, found)).most_common()
    return (
        f"{progress.failed:,} of {progress.devices:,} devices failed, and {max_failures:g}% may. "
        f"The commonest cause: {cause}"
    )


def _require_healthy(store: Store, seen: desk.Seen, max_failures: float | None) -> None:
    """Before rollouts go further. Their failures would be lost among the devices that are added."""
    desk.require_as_seen(index := read_index(store), seen)
    found = fleet.rows(index, read_reports(store))
    for name in seen:
        rollout = index.live_rollouts[name]
        limit = rollout.max_failures if max_failures is None else max_failures
        if verdict := _verdict(rollout, found, limit):
            raise InputError(
                f"{rollout.entry.version} goes no further. {verdict}\nNothing was changed. Recall "
                f"it with `kiln rollback {name}`, or allow more with --max-failures."
            )


def roll_out(
    store: Store,
    name: str,
    seen: desk.Standing,
    version: str,
    reach: Reach,
    author: Author | None = None,
) -> Updated:
    """Start, widen or resume a rollout. At 100% the version is served, and the rollout is over."""
    if reach.percent == 100 and version not in (seen.held, seen.rolling):
        raise InputError(f"{version} neither waits nor is rolling out: {name} {seen}.")
    if seen.rolling == version:
        _require_healthy(store, {name: seen}, reach.max_failures)

    def change(index: Index) -> None:
        if reach.percent == 100:
            desk.release(index, name, version)
        else:
            index.rollouts[name] = _widened(index, name, version, reach)
            desk.pin(index, name, rolled_back=False)

    return desk.decide(store, {name: seen}, change, f"roll out {name} {version}", author)


def promote(store: Store, seen: desk.Seen, author: Author | None = None) -> Updated:
    """As the desk's, after a look at what the devices say of any version that is rolling out."""
    if rolling := {name: s for name, s in seen.items() if s.rolling and s.rolling == s.waiting}:
        _require_healthy(store, rolling, None)
    return desk.promote(store, seen, author)


def guard(store: Store, found: list[fleet.Row], author: Author | None = None) -> dict[str, Rollout]:
    """Stop each rollout that has passed its share of failures. Returns all that are stopped."""

    def change(index: Index) -> None:
        for rollout in index.live_rollouts.values():
            rollout.stopped = rollout.stopped or _verdict(rollout, found, rollout.max_failures)

    before = read_index(store)
    change(index := before.model_copy(deep=True))
    if index != before:
        index = update(store, change, "stop a failing rollout", author).index
    return {name: rollout for name, rollout in index.live_rollouts.items() if rollout.stopped}


def stop_notice(name: str, rollout: Rollout) -> str:
    return (
        f"The rollout of {name} {rollout.entry.version} has stopped at {rollout}. "
        f"{rollout.stopped}\nSee `kiln fleet {name}`, and recall it with `kiln rollback {name}`."
    )
