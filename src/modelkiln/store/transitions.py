"""Every decision about a model, as a pure function from its release state to the next.

Nothing here reads the store or the clock. `releases`, `promotion` and `rollouts` do that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from modelkiln._util.text import some
from modelkiln.errors import DecisionError, InputError
from modelkiln.store import fleet
from modelkiln.store.index_records import Author, Recall, Rollout
from modelkiln.store.records import Entry
from modelkiln.store.release_state import ReleaseState

Verdict = Literal["published", "held", "rejected", "superseded", "foreign", "gone"]
MAX_CANARIES = 1000
_KEPT_RECALLS = 20
"""The most recalls of one name. Every device downloads the index, so it must stay small."""


@dataclass(frozen=True)
class Context:
    """Who decides and when, and what the devices had reported by then."""

    author: Author | None
    at: datetime
    devices: Sequence[fleet.Row] = ()


def hold_reason(state: ReleaseState, version: str | None, *, hold: bool) -> str | None:
    """Why operators have that version of a model wait, if they do. `hold` is KILN_HOLD."""
    if state.recall_of(version):
        return "it was recalled"
    if state.pinned:
        return "the model is pinned"
    return "KILN_HOLD is set" if hold else None


def offer(state: ReleaseState, entry: Entry, *, hold: bool) -> tuple[Verdict, ReleaseState]:
    """Serve or hold a run's result, unless an operator or a newer run has decided otherwise."""

    def is_newer(other: Entry | None) -> bool:
        return other is not None and other.turn > entry.turn

    if state.owner not in (None, entry.manifest):
        return "foreign", state
    if state.served_version == entry.version:  # the manifest may have gone back to what is served
        state = replace(state, served=_with_cases_of(state.served, entry))
        return "published", state if is_newer(state.held) else replace(state, held=None)
    if entry.version in state.rejected:
        return "rejected", state
    waits = hold_reason(state, entry.version, hold=hold) is not None
    if state.held_version == entry.version and waits:
        held = _with_cases_of(state.held, entry)
        if held and held.turn <= entry.turn:
            held = held.model_copy(update={"drift": entry.drift})
        return "held", replace(state, held=held)
    if is_newer(state.served) or is_newer(state.held):
        return "superseded", state
    if waits:
        return "held", replace(state, held=entry)
    return "published", replace(state, served=entry, held=None)


def _with_cases_of(old: Entry | None, new: Entry) -> Entry | None:
    """An entry with the counts that its version is offered with now, where those say more."""
    if old is None or old.turn > new.turn:
        return old
    if old.cases and new.cases == old.cases.model_copy(update={"against": None}):
        return old  # it is served, and has nothing left to be compared with
    return old.model_copy(update={"cases": new.cases})


def hand_over(state: ReleaseState, manifest: str) -> ReleaseState:
    """Give all of a name's entries to another manifest."""

    def moved(entry: Entry | None) -> Entry | None:
        return entry and entry.model_copy(update={"manifest": manifest})

    old = state.rollout
    rollout = old and old.model_copy(update={"entry": moved(old.entry)})
    return replace(state, served=moved(state.served), held=moved(state.held), rollout=rollout)


def prune(state: ReleaseState) -> ReleaseState:
    """Remove a name. Its recalls stay, since devices may still run those versions."""
    return ReleaseState(state.name, recalled=state.recalled, changed_in=state.changed_in)


def hold(state: ReleaseState) -> ReleaseState:
    """Pin the served version, so that new ones wait."""
    if not state.served:
        raise DecisionError(f"{state.name} is not served.", shell="`kiln list` shows what is.")
    return replace(state, pinned=True)


def promote(state: ReleaseState, version: str | None, context: Context) -> ReleaseState:
    """Serve the version that is held or rolling out, end any rollout, and unpin the name."""
    if state.held and state.held.version == version:
        state = replace(state, served=state.held, held=None)
    elif rollout := state.rollout_of(version):
        state = replace(state, served=rollout.entry)
    if state.rollout and state.rollout.stopped and state.rollout_version != version:
        state = _end_rollout(state, context)
    return replace(_reinstate(state, version), rollout=None, pinned=False, rolled_back=False)


def reject(state: ReleaseState, context: Context) -> ReleaseState:
    """Turn down the held version, so that no run offers it again, and end its rollout."""
    if not (version := state.held_version):
        raise DecisionError(
            f"No version of {state.name} waits.", shell="`kiln list` shows what does."
        )
    if state.rollout_of(version):
        state = _end_rollout(state, context)
    return replace(state, held=None, rejected=(*state.rejected, version))


def recall(state: ReleaseState, context: Context) -> ReleaseState:
    """Take a rollout's version back from its devices, and hold it unless another is held."""
    if not state.rollout:
        return state
    held = state.held or state.rollout.entry
    return replace(_end_rollout(state, context), held=held, pinned=True, rolled_back=True)


def rollback(state: ReleaseState, entry: Entry | None, context: Context) -> ReleaseState:
    """Recall any rollout, serve an earlier entry or nothing, and pin the name."""
    version, owner = entry.version if entry else None, state.owner
    state = replace(recall(state, context), pinned=True)
    if state.served_version == version:
        return state
    held = None if state.held_version == version else state.held
    if state.served:
        state = _record_recall(state, state.served, "rolled back", context)
    served = entry and entry.model_copy(update={"manifest": owner or entry.manifest})
    state = replace(state, served=served, held=held or state.served, rolled_back=True)
    return _reinstate(state, version)


def widen(
    state: ReleaseState,
    version: str,
    context: Context,
    *,
    percent: float | None = None,
    canaries: Sequence[str] = (),
    max_failures: float | None = None,
) -> ReleaseState:
    """Start, widen or resume a rollout. A term that is not given stays as it is."""
    new = _resumed_or_new(state, version, context.at)
    if percent is not None and percent < new.percent:
        raise DecisionError(
            f"{version} has reached {new.percent:g}% already, and a share only grows.",
            shell=f"To recall it, run `kiln rollback {state.name}`.",
            page="To take it back, use Recall on the model's page.",
        )
    new.percent = new.percent if percent is None else percent
    new.max_failures = new.max_failures if max_failures is None else max_failures
    new.canaries = sorted({*new.canaries, *canaries})
    if not (new.percent or new.canaries):
        raise InputError("That reaches no device. Give a share above 0, or name a canary.")
    if len(new.canaries) > MAX_CANARIES:
        raise InputError(f"A rollout may have {MAX_CANARIES} canaries. For more, give a share.")
    if state.rollout_version != version:
        state = _end_rollout(state, context)
    return replace(_reinstate(state, version), rollout=new, pinned=True)


def stop(state: ReleaseState, devices: Sequence[fleet.Row]) -> ReleaseState:
    """Stop a rollout where it is, if more of its devices have failed than may."""
    if not (rollout := state.rollout) or rollout.stopped:
        return state
    verdict = fleet.verdict(rollout, devices, rollout.max_failures)
    return replace(state, rollout=rollout.model_copy(update={"stopped": verdict}))


def _resumed_or_new(state: ReleaseState, version: str, at: datetime) -> Rollout:
    if same := state.rollout_of(version):
        return same.model_copy(update={"stopped": None})
    if state.rollout and not state.rollout.stopped:
        raise DecisionError(
            f"{state.rollout_version} is rolling out.",
            shell=f"First finish that with --version {state.rollout_version} --percent 100, or end "
            f"it with `kiln rollback {state.name}`.",
            page="First widen that to 100%, or recall it.",
        )
    if state.held and state.held.version == version:
        return Rollout(entry=state.held, base=state.served_version, started_at=at)
    raise DecisionError(
        f"No version of {state.name} waits, so there is none to roll out.",
        shell=f"Run `kiln hold {state.name}` before the run that builds one.",
        page="Hold the model before the run that builds one.",
    )


def _end_rollout(state: ReleaseState, context: Context) -> ReleaseState:
    if rollout := state.rollout:
        state = _record_recall(state, rollout.entry, "recalled", context, rollout.stopped)
    return replace(state, rollout=None)


def _record_recall(
    state: ReleaseState,
    entry: Entry,
    kind: Literal["recalled", "rolled back"],
    context: Context,
    failures: str | None = None,
) -> ReleaseState:
    """Record who took a version back from devices, and what they had reported of it."""
    if not failures and (failed := fleet.failures_of(entry, context.devices)):
        devices = some(sorted(row.device for row in failed), 3)
        failures = f"It failed on {devices}. {fleet.commonest_cause(failed)}"
    by, why = (context.author.by, context.author.why) if context.author else ("", "")
    record = Recall(kind=kind, at=context.at, by=by, why=why, failures=failures or "")
    recalls = [*state.recalled.items(), (entry.version, record)]
    return replace(state, recalled=dict(recalls[-_KEPT_RECALLS:]))


def _reinstate(state: ReleaseState, version: str | None) -> ReleaseState:
    """Forget that a version was recalled or rejected, since an operator gives it out again."""
    rejected = tuple(other for other in state.rejected if other != version)
    recalled = {other: record for other, record in state.recalled.items() if other != version}
    return replace(state, rejected=rejected, recalled=recalled)
