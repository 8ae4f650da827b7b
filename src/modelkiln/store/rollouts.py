"""Gives a held version to some devices first, and stops if too many of them fail."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from modelkiln.errors import DecisionError, InputError
from modelkiln.store import fleet, promotion
from modelkiln.store.base import Store
from modelkiln.store.gate import DEFAULT_GATE, Gate
from modelkiln.store.index import read_index
from modelkiln.store.recalls import Recaller, reinstate
from modelkiln.store.records import Author, Index, Rollout, now
from modelkiln.store.reports import device_id
from modelkiln.store.standing import Standing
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
        raise DecisionError(
            f"{old.entry.version} is rolling out.",
            shell=f"First finish that with --version {old.entry.version} --percent 100, or end it "
            f"with `kiln rollback {name}`.",
            page="First widen that to 100%, or recall it.",
        )
    elif (held := index.held.get(name)) and held.version == version:
        new = Rollout(entry=held, base=served.version if served else None, started_at=now())
    else:
        raise DecisionError(
            f"No version of {name} waits, so there is none to roll out.",
            shell=f"Run `kiln hold {name}` before the run that builds one.",
            page="Hold the model before the run that builds one.",
        )
    if reach.percent is not None and reach.percent < new.percent:
        raise DecisionError(
            f"{version} has reached {new.percent:g}% already, and a share only grows.",
            shell=f"To recall it, run `kiln rollback {name}`.",
            page="To take it back, use Recall on the model's page.",
        )
    new.percent = new.percent if reach.percent is None else reach.percent
    new.max_failures = new.max_failures if reach.max_failures is None else reach.max_failures
    new.canaries = sorted({*new.canaries, *reach.canaries})
    if not (new.percent or new.canaries):
        raise InputError("That reaches no device. Give a share above 0, or name a canary.")
    if len(new.canaries) > MAX_CANARIES:
        raise InputError(f"A rollout may have {MAX_CANARIES} canaries. For more, give a share.")
    return new


def roll_out(
    store: Store,
    name: str,
    seen: Standing,
    version: str,
    reach: Reach,
    author: Author | None = None,
    gate: Gate = DEFAULT_GATE,
) -> Updated:
    """Start, widen or resume a rollout. At 100% the version is served, and the rollout is over."""
    if reach.percent == 100 and version not in (seen.held, seen.rolling):
        raise InputError(f"{version} neither waits nor is rolling out: {name} {seen}.")
    current = promotion.index_as_seen(store, {name: seen})
    gate = replace(gate, named=True)
    gate.check(store, current, {name: version}, reach.percent, reach.max_failures)

    def change(index: Index) -> None:
        if reach.percent == 100:
            promotion.release(index, name, version, author)
            return
        rollout = _widened(index, name, version, reach)
        if seen.rolling not in (None, version):
            Recaller(author, []).end_rollout(index, name)
        index.rollouts[name] = rollout
        reinstate(index, name, version)
        promotion.pin(index, name, rolled_back=False)

    return promotion.decide(store, {name: seen}, change, f"roll out {name} {version}", author)


def guard(store: Store, found: list[fleet.Row], author: Author | None = None) -> dict[str, Rollout]:
    """Stop each rollout that has passed its share of failures. Returns all that are stopped."""

    def change(index: Index) -> None:
        for rollout in index.live_rollouts.values():
            rollout.stopped = rollout.stopped or fleet.verdict(rollout, found, rollout.max_failures)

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
