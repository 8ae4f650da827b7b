"""The commands for those who look after the store."""

from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from modelkiln._util import spelling
from modelkiln._util.text import size, some
from modelkiln.cli.context import author, connect
from modelkiln.cli.output import JsonOption, StoreOption, print_json, print_table, printable, say
from modelkiln.errors import InputError

if TYPE_CHECKING:
    from modelkiln.store.writer import Updated


def history(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this model.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the index's generations, newest first, and what each changed."""
    from modelkiln.client.choose import published_index
    from modelkiln.store import history as past

    source, _ = connect(store)
    index = published_index(source, None)
    changes = past.changes(source, index, name)
    if name and not changes:
        raise InputError(f"{name} was never published here.{spelling.nearest(name, index.models)}")
    listing = [
        {
            "generation": change.generation,
            "at": f"{change.at:%Y-%m-%dT%H:%M:%SZ}" if change.at else "",
            "reason": change.reason,
            "versions": {
                key: entry.version if entry else None for key, entry in change.versions.items()
            },
        }
        for change in changes
    ]
    if as_json:
        print_json(listing)
        return
    rows = [
        (
            str(c.generation),
            str(item["at"]),
            c.reason,
            "\n".join(f"{k} {e.version if e else 'removed'}" for k, e in c.versions.items()),
        )
        for c, item in zip(changes, listing, strict=True)
    ]
    print_table(("Generation", "At", "By", "Now serves"), rows)


def _report(updated: "Updated", shown: list[str]) -> None:
    for name in shown:
        entry = updated.index.models.get(name)
        print(f"{name} serves {entry.version if entry else 'nothing'}.")
    print(
        f"The index {'is now' if updated.changed else 'stays'} at generation "
        f"{updated.index.generation}."
    )


def promote(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="The models to release.")
    ] = None,
    store: StoreOption = None,
    everything: Annotated[bool, typer.Option("--all", help="Release all of them.")] = False,
) -> None:
    """Release a held version to consumers, or end a rollback."""
    from modelkiln.store import desk

    if bool(names) == everything:
        raise InputError("Name the models to release, or give --all. `kiln list` shows what waits.")
    _report(*desk.promote(connect(store)[0], names or []))


def rollback(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The model to roll back.")
    ] = None,
    store: StoreOption = None,
    everything: Annotated[bool, typer.Option("--all", help="Roll back the whole index.")] = False,
    to: Annotated[
        str | None, typer.Option(help="A generation or a version. By default the one before.")
    ] = None,
) -> None:
    """Serve an earlier version, through later runs too, until `kiln promote`."""
    from modelkiln.store import desk

    if bool(name) == everything:
        raise InputError("Name the model to roll back, or give --all.")
    updated = desk.rollback(connect(store)[0], name, to)
    _report(updated, [name] if name else updated.index.pinned)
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
    grace = (
        max(timedelta(hours=72), 2 * deadline)
        if grace_hours is None
        else timedelta(hours=grace_hours)
    )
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
    print(
        f"{'Deleted' if delete else 'With --delete, this would delete'} {len(garbage.versions)} "
        "versions "
        f"({size(sum(garbage.versions.values()))}), {len(garbage.records)} records and "
        f"{len(garbage.unfinished)} unfinished uploads."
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
        if not past.written_by:
            say(
                "Warning: an earlier release may have written that generation. It kept none until "
                "the next replaced it, so one later change may be lost. Check `kiln list`."
            )
    if done.copied:
        print("Copied the current generation into the history.")
    if done.lost:
        print(f"Marked as lost in the history: generation {some(list(map(str, done.lost)))}.")
    if not (past or done.copied or done.lost):
        print("The index and its history are sound.")


COMMANDS = (history, promote, rollback, gc, repair)
