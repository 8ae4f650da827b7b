"""The commands for those who serve the models."""

import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

from modelkiln._util.text import size
from modelkiln.cli.context import connect, read_settings
from modelkiln.cli.inspecting import rollout_json
from modelkiln.cli.output import JsonOption, StoreOption, print_json, print_table, say
from modelkiln.errors import InputError, KilnError

PublicKeyOption = Annotated[
    Path | None,
    typer.Option(
        metavar="PEM",
        help="Refuse an index that this key did not sign. By default KILN_PUBLIC_KEY.",
    ),
]

TargetsOption = Annotated[
    list[str] | None,
    typer.Option(metavar="T", help="A library to fetch. By default those that fit this machine."),
]
WeightsOnlyOption = Annotated[bool, typer.Option("--weights-only", help="Fetch no library.")]
RuntimeOption = Annotated[
    str | None,
    typer.Option(
        metavar="R",
        help="What will serve it: kiln, mlc, jetson-containers, or the path of its Python. "
        "A library that it cannot load is left out. By default KILN_RUNTIME, or else what is "
        "installed beside modelkiln.",
    ),
]
AllowOlderOption = Annotated[
    bool,
    typer.Option("--allow-older", help="Follow an index that is older than the last one seen."),
]


def published_targets(words: list[str] | None) -> list[str]:
    """Targets in lower case, unchecked, since a store may have some that this release lacks."""
    return [word.strip().lower() for word in words or []]


def _own_name() -> str:
    """A name by which the user's shell finds this installation's `kiln`."""
    script = shutil.which("kiln", path=sysconfig.get_path("scripts"))
    return script if script and script != shutil.which("kiln") else "kiln"


def list_(
    store: StoreOption = None, public_key: PublicKeyOption = None, as_json: JsonOption = False
) -> None:
    """List the published models."""
    from modelkiln.store.index import read_index

    source, settings = connect(store, public_key)
    index = read_index(source, settings.public_key)
    entries = [index.models[name] for name in sorted(index.models)]
    rollouts = index.live_rollouts
    if as_json:
        held = {name: entry.version for name, entry in index.held.items()}
        print_json(
            [
                e.model_dump(mode="json")
                | {"held": held.get(e.name), "pinned": e.name in index.pinned}
                | {"rollout": rollout_json(rollouts.get(e.name))}
                for e in entries
            ]
        )
    elif entries:
        rows = [
            (
                entry.name,
                entry.version,
                size(entry.size),
                entry.checks.headline or "not measured",
                f"{entry.weights.kind}, degraded" if entry.degraded else entry.weights.kind,
                " ".join(library.target for library in entry.libraries),
                entry.compat_hash or "",
            )
            for entry in entries
        ]
        print_table(("Name", "Version", "Size", "KL", "Weights", "Targets", "Compat hash"), rows)
        for entry in [entry for entry in entries if entry.degraded]:
            say(f"{entry.name} is degraded: {entry.degraded}")
    else:
        say(f"{source.address} has no published model. Check --store, or publish with `kiln run`.")
    for name in sorted({*index.held, *index.pinned}):
        states = []
        if name in index.pinned:
            states.append("is rolled back" if index.is_rolled_back(name) else "is pinned")
        promote = f"kiln promote {name}"
        if waits := index.held.get(name):
            states.append(f"has {waits.version}{' (degraded)' if waits.degraded else ''} on hold")
            promote += f" --version {waits.version}"
        say(f"{name} {' and '.join(states)}, until `{promote}`.")
        if waits and (recall := index.state(name).recall_of(waits.version)):
            say(f"{waits.version} was {recall}")
        if rollout := rollouts.get(name):
            how = "has stopped at" if rollout.stopped else "is rolling out to"
            reach = f"{rollout} ({rollout.terms})"
            say(f"{name} {rollout.entry.version} {how} {reach}. See `kiln fleet {name}`.")


def pull(
    output: Annotated[Path, typer.Option(metavar="DIR", help="The model's folder.")],
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="As `kiln list` shows it.")
    ] = None,
    store: StoreOption = None,
    target: TargetsOption = None,
    weights_only: WeightsOnlyOption = False,
    runtime: RuntimeOption = None,
    version: Annotated[str | None, typer.Option(help="A version from `kiln history`.")] = None,
    compat: Annotated[
        str | None, typer.Option(metavar="HASH", help="The model with this compat hash.")
    ] = None,
    public_key: PublicKeyOption = None,
    allow_older: AllowOlderOption = False,
    as_json: JsonOption = False,
) -> None:
    """Fetch a model, checking every file's SHA-256. An interrupted pull resumes."""
    from rich import progress as bars
    from rich.console import Console

    from modelkiln.client.commands import serve_commands
    from modelkiln.client.pull import pull as pull_model
    from modelkiln.client.runtimes import installed_runtime, named_runtime
    from modelkiln.client.verify import read_receipt

    columns = (
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(
        *columns, console=Console(stderr=True), disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("", total=None)
        pulled = pull_model(
            name,
            store=store,
            output=output,
            targets=published_targets(target),
            weights_only=weights_only,
            runtime=runtime,
            version=version,
            compat_hash=compat,
            public_key=public_key,
            allow_older=allow_older,
            progress=lambda count, total: bar.update(task, advance=count, total=total),
        )
    receipt = read_receipt(pulled.folder)
    what, where = f"{pulled.name} {pulled.version}", shlex.quote(str(pulled.folder))
    if pulled.changed:
        say(
            f"Pulled {what} ({size(receipt.size)}) into {where}. Its weights are {receipt.weights}."
        )
    else:
        say(f"{where} is up to date, with {what}.")
    if as_json:
        libraries = [str(path) for path in pulled.libraries]
        print_json(
            {
                "name": pulled.name,
                "version": pulled.version,
                "folder": str(pulled.folder),
                "libraries": libraries,
                "changed": pulled.changed,
                "calibrated": receipt.weights.calibrated,
                "degraded": receipt.degraded,
            }
        )
        return
    runtime, library = runtime or read_settings().runtime, next(iter(receipt.libraries), None)
    server = named_runtime(runtime) if runtime else installed_runtime() if library else None
    commands = serve_commands(pulled.folder, receipt, library, server, _own_name())
    for purpose, command in commands.items():
        print(f"# {purpose}\n{command}")


def _check_signature(folder: Path, key: Path | None) -> None:
    from modelkiln.client.ledger import SIGNED_INDEX
    from modelkiln.client.verify import read_receipt, require_signed

    if key:
        require_signed(folder, read_receipt(folder), key)
        say(f"{key} vouches for the hashes.")
    elif (folder / SIGNED_INDEX).exists():
        say("The signature was not checked. To check it, give --public-key.")


def verify(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="A pulled folder.")] = None,
    store: StoreOption = None,
    public_key: PublicKeyOption = None,
) -> None:
    """Check every file of a pulled folder, or with --store of a whole store, against its hash.

    With a public key, the index that gave the hashes must be signed by it.
    """
    from modelkiln.client.choose import published_index
    from modelkiln.client.verify import verify_folder, verify_store

    if folder and store:
        raise InputError("Give a folder or a store, not both.")
    if folder:
        _check_signature(folder, read_settings(public_key).public_key)
        (count, problems), remedy = verify_folder(folder), "Pull the model again to mend them."
    else:
        source, settings = connect(store, public_key)
        count, problems = verify_store(source, published_index(source, settings.public_key))
        remedy = "Roll those models back, or build them again with --force."
    for problem in problems:
        print(problem)
    if problems:
        raise KilnError(f"{len(problems)} of {count} files are damaged. {remedy}")
    print(f"All {count} files match their hashes.")


COMMANDS = (list_, pull, verify)
