"""The commands for those who look after the store."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from modelkiln._util.text import size, some
from modelkiln.cli.context import author, connect
from modelkiln.cli.inspecting import NameArgument, print_differences
from modelkiln.cli.output import JsonOption, StoreOption, print_json, printable, say
from modelkiln.errors import InputError

if TYPE_CHECKING:
    from modelkiln.store.release_state import ReleaseState
    from modelkiln.store.writer import Updated

ReasonOption = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the history.")]
ForceOption = Annotated[
    bool,
    typer.Option(
        "--force", help="Also if devices failed it before a recall, or none reports running it."
    ),
]


def _remind(state: "ReleaseState", version: str) -> None:
    from modelkiln.store.gate import remarks

    for remark in remarks(state, version):
        say(remark)


def _report(updated: "Updated", shown: list[str]) -> None:
    for name in shown:
        state = updated.index.state(name)
        print(f"{name} serves {state.served_version or 'nothing'}.")
        if rollout := state.rollout:
            print(f"{rollout.entry.version} is rolling out to {rollout} ({rollout.terms}).")
            if rollout.entry.degraded:
                say(f"Warning: it is degraded: {rollout.entry.degraded}")
    verb = "is now" if updated.changed else "stays"
    print(f"The index {verb} at generation {updated.index.generation}.")


def promote(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="The models to release.")
    ] = None,
    store: StoreOption = None,
    everything: Annotated[bool, typer.Option("--all", help="Release all of them.")] = False,
    version: Annotated[
        str | None, typer.Option(help="Release this version, and refuse if another waits.")
    ] = None,
    percent: Annotated[
        str | None,
        typer.Option(
            metavar="P", help="Give it only to this share of the devices that run `kiln sync`."
        ),
    ] = None,
    canary: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="A device that gets it in any case. Can be repeated."),
    ] = None,
    max_failures: Annotated[
        str | None,
        typer.Option(
            metavar="P", help="Stop when more than this percentage of them fail. By default 10."
        ),
    ] = None,
    reason: ReasonOption = "",
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask at a terminal.")] = False,
    force: ForceOption = False,
) -> None:
    """Release a held version, to all or to some devices, and end a hold or a rollback."""
    from modelkiln.store import promotion, rollouts
    from modelkiln.store.gate import Gate
    from modelkiln.store.trust import read_head

    if bool(names) == everything:
        raise InputError("Name the models to release, or give --all. `kiln list` shows what waits.")
    if version is not None and not (version and len(names or []) == 1):
        raise InputError("--version needs a version and one name. `kiln list` shows both.")
    staged = percent is not None or canary is not None or max_failures is not None
    if staged and not version:
        raise InputError("A rollout needs one name and its --version. `kiln list` shows both.")
    reach = rollouts.Reach.of(percent, canary or [], max_failures)
    (source, settings), who = connect(store), author(reason)
    gate = Gate(reports=settings.reports, named=version is not None, force=force)
    index = read_head(source).index
    seen = promotion.waiting(index, names or [], version)
    if names and version and (staged or version == seen[names[0]].rollout_version):
        name, reach = names[0], reach if staged else rollouts.Reach(percent=100)
        updated = rollouts.roll_out(source, name, seen[name], version, reach, who, gate)
        _remind(seen[name], version)
        _report(updated, [name])
        return
    gate.check(source, index, promotion.waiting_versions(seen))
    asks = bool(seen) and not (yes or version) and sys.stdin.isatty() and sys.stderr.isatty()
    for name, now in seen.items():
        if not (held := now.held or (now.rollout.entry if now.rollout else None)):
            say(f"{name}: nothing waits. This lets runs replace {now.served_version}.")
            continue
        say(f"{name}: this releases {held.version}, in place of {now.served_version or 'nothing'}.")
        if now.rollout_version not in (None, held.version):
            say(f"It ends the rollout of {now.rollout_version}.")
        _remind(now, held.version)
        if held.degraded:
            say(f"Warning: it is degraded: {held.degraded}")
        if asks and now.served and len(seen) == 1:
            with redirect_stdout(sys.stderr):
                print_differences(source, index, now.served, held)
    if asks:
        typer.confirm("Go on?", abort=True, err=True)
    _report(promotion.promote(source, seen, who, gate), list(seen))


def reject(
    name: NameArgument,
    store: StoreOption = None,
    version: Annotated[
        str | None, typer.Option(help="Reject this version, and refuse if another waits.")
    ] = None,
    reason: ReasonOption = "",
) -> None:
    """Turn down a held version. No run offers it again."""
    from modelkiln.store import promotion
    from modelkiln.store.index import read_index

    source, _ = connect(store)
    seen = read_index(source).state(name)
    if version is not None and version != seen.held_version:
        raise InputError(
            f"{version} is not the version that waits: {name} {seen}. Nothing was changed. "
            f"`kiln diff {name}` shows what does."
        )
    updated = promotion.reject(source, name, seen, author(reason))
    print(f"Rejected {seen.held_version}.")
    _report(updated, [name])


def hold(name: NameArgument, store: StoreOption = None, reason: ReasonOption = "") -> None:
    """Pin the served version. New versions wait, until `kiln promote`."""
    from modelkiln.store import promotion
    from modelkiln.store.index import read_index

    source, _ = connect(store)
    seen = read_index(source).state(name)
    _report(promotion.hold(source, name, seen, author(reason)), [name])
    say(f"It stays so until `kiln promote {name}`.")


def rollback(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The model to roll back.")
    ] = None,
    store: StoreOption = None,
    everything: Annotated[bool, typer.Option("--all", help="Roll back the whole index.")] = False,
    to: Annotated[
        str | None, typer.Option(help="A generation or a version. By default the one before.")
    ] = None,
    reason: ReasonOption = "",
    force: ForceOption = False,
) -> None:
    """Recall a rollout, or else serve an earlier version. It lasts until `kiln promote`."""
    from modelkiln.store import promotion
    from modelkiln.store.gate import Gate
    from modelkiln.store.trust import read_head

    if bool(name) == everything:
        raise InputError("Name the model to roll back, or give --all.")
    source, settings = connect(store)
    before, gate = read_head(source).index, Gate(reports=settings.reports, force=force)
    seen = before.state(name) if name else None
    updated = promotion.rollback(source, name, to, author(reason), seen, gate)
    names = [name] if name else updated.index.pinned
    _report(updated, names)
    for key in names:
        then, now = before.state(key), updated.index.state(key)
        if now.served and now.served.version != then.served_version:
            _remind(then, now.served.version)
        for version in (then.rollout_version, then.served_version):
            if recall := now.recall_of(version):
                say(f"{version} is {recall.kind}. Devices leave it at their next sync.")
        if then.rollout_of(now.held_version):
            say(f"It is held. To drop it, run `kiln reject {key}`.")
    say(f"It stays so until `kiln promote {name or '--all'}`.")


def gc(
    store: StoreOption = None,
    keep: Annotated[int, typer.Option(min=1, help="How many generations stay whole.")] = 10,
    grace_hours: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1e6,
            help="Keep what was written, reused or current this recently. By default 72.",
        ),
    ] = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete. Without it, this is a dry run.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Find, and with --delete remove, the versions that nothing needs any more."""
    from modelkiln.store.gc import collect

    source, settings = connect(store)
    deadline = settings.build_deadline
    if grace_hours is None:
        grace = max(timedelta(hours=72), 2 * deadline)
    else:
        grace = timedelta(hours=grace_hours)
    if grace <= deadline:
        raise InputError(
            "--grace-hours must be more than a build's deadline of "
            f"{deadline / timedelta(hours=1):g} hours "
            "(KILN_SCHEDULE_TIMEOUT plus KILN_BUILD_TIMEOUT), or a running build could lose files."
        )
    garbage = collect(source, keep, grace, dry_run=not delete, author=author())
    if as_json:
        print_json({"deleted": delete, **asdict(garbage)})
        return
    for prefix, count in garbage.versions.items():
        print(f"{prefix} {size(count)}")
    verb = "Deleted" if delete else "With --delete, this would delete"
    print(
        f"{verb} {len(garbage.versions)} versions ({size(sum(garbage.versions.values()))}), "
        f"{len(garbage.records)} records and {len(garbage.unfinished)} unfinished uploads."
    )
    if garbage.versioned:
        print(
            "The bucket has versioning, so deleting frees no space until a lifecycle rule expires "
            "what was deleted. deploy/s3-lifecycle.json is such a rule."
        )


def repair(
    store: StoreOption = None,
    to: Annotated[
        int | None,
        typer.Option(metavar="GENERATION", help="Restore this one, and give up later changes."),
    ] = None,
) -> None:
    """Mend a damaged, missing, altered or outdated index.json, and its history."""
    from modelkiln.store.repair import repair as mend

    done = mend(connect(store)[0], author(), to)
    if past := done.restored:
        print(f"Restored the index from generation {past.generation} ({printable(past.reason)}).")
    for number, reason in done.given_up.items():
        print(f"Gave up generation {number} ({printable(reason)}).")
    if done.copied:
        print("Copied the current generation into the history.")
    if done.lost:
        print(f"Marked as lost in the history: generation {some(list(map(str, done.lost)))}.")
    if not (past or done.copied or done.lost):
        print("The index and its history are sound.")


COMMANDS = (promote, reject, hold, rollback, gc, repair)
