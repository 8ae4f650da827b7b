"""The commands that keep a device up to date."""

import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from modelkiln._util.isolate import is_shortage
from modelkiln._util.machine import installed_version
from modelkiln.cli.consuming import (
    AllowOlderOption,
    PublicKeyOption,
    RuntimeOption,
    TargetsOption,
    WeightsOnlyOption,
    published_targets,
)
from modelkiln.cli.context import read_settings
from modelkiln.cli.output import JsonOption, StoreOption, print_json, printable, say
from modelkiln.errors import CheckError, InputError, KilnError

if TYPE_CHECKING:
    from modelkiln.client.sync.device import Device, Synced
    from modelkiln.settings import Settings


def _classified(error: KilnError) -> KilnError:
    """A self-test's error as sync takes it: the version's fault, a misfit, or the machine's."""
    from modelkiln.client.sync.state_machine import UnfitError

    message = f"Self-test: {error}"
    if is_shortage(error):
        return KilnError(message)
    if isinstance(error, InputError) and not isinstance(error, CheckError):
        return UnfitError(message)
    return CheckError(message)


def self_test(settings: "Settings", folder: Path) -> float | None:
    """A folder's decoded tokens a second, or None if this installation cannot run it."""
    from modelkiln.client.verify import read_receipt

    receipt = read_receipt(folder)
    what = f"{receipt.name} {receipt.version}"
    if not all(map(installed_version, ("apache-tvm", "numpy", "tokenizers"))):
        say(f"{what} is not self-tested, since the `serve` extra is not installed.")
        return None
    if not receipt.libraries or any(lib.compiler != "tvm" for lib in receipt.libraries):
        say(f"{what} is not self-tested, since only MLC's engine can run it.")
        return None
    from modelkiln.runtime.selftest import selftest

    try:
        return round(selftest(folder, None, settings, None).tokens_per_second, 1)
    except KilnError as error:
        raise _classified(error) from None


def _print_results(device: "Device", synced: "Synced", *, as_json: bool) -> None:
    from modelkiln.store.fleet import server_trouble

    for name, said in synced.models.items():
        if said.result == "failed":
            say(f"error: {name} {said.wanted} failed here. {said.cause} --retry tries it again.")
        if not as_json:
            how = "now" if name in synced.changed else "up to date,"
            state = f"is {how if said.result == 'ok' else 'still'} at {said.version}"
            if not said.version:
                state = "has no version left" if name in synced.changed else "has no version yet"
            print(printable(f"{name} {state}."), flush=True)
        if server := server_trouble(said):
            say(f"{name}: {server.state}. {server.cause}".strip())
    for trouble in synced.troubles:
        say(f"error: {trouble}")
    if as_json:
        models = {
            name: said.model_dump() | {"changed": name in synced.changed}
            for name, said in synced.models.items()
        }
        print_json({"device": device.id, "models": models})


def _names(given: list[str]) -> list[str]:
    from modelkiln.store.reports import MAX_MODELS, ShortName

    names = list(dict.fromkeys(name.strip() for name in given))
    if len(names) > MAX_MODELS:
        raise InputError(f"A device can follow {MAX_MODELS} models. Name fewer.")
    try:
        return TypeAdapter(list[ShortName]).validate_python(names)
    except ValidationError as error:
        wrong = error.errors()[0]["input"][:100]
        raise InputError(f"{wrong!r} is not a model's name. `kiln list` shows them.") from None


def sync(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The models to follow.")],
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="Each model is at `DIR/NAME/current`.")
    ],
    store: StoreOption = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="By default KILN_DEVICE, or else the board's serial number, or the host's name.",
        ),
    ] = None,
    watch: Annotated[
        int | None,
        typer.Option(metavar="SECONDS", min=1, max=10**7, help="Go on, about this often."),
    ] = None,
    on_change: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND",
            help="A shell command for when `current` has moved. It gets MODEL_NAME, MODEL_VERSION "
            "(empty if none is left) and MODEL_DIR. If it fails, the version is refused.",
        ),
    ] = None,
    no_selftest: Annotated[
        bool, typer.Option("--no-selftest", help="Load no copy of the model to test it.")
    ] = False,
    report_to: Annotated[
        str | None,
        typer.Option(
            metavar="STORE", help="Report to this store. With KILN_REPORTS, by default --store."
        ),
    ] = None,
    back: Annotated[
        bool,
        typer.Option("--back", help="Refuse the current version, and return to the previous one."),
    ] = False,
    retry: Annotated[bool, typer.Option("--retry", help="Try refused versions again.")] = False,
    target: TargetsOption = None,
    weights_only: WeightsOnlyOption = False,
    runtime: RuntimeOption = None,
    public_key: PublicKeyOption = None,
    allow_older: AllowOlderOption = False,
    as_json: JsonOption = False,
) -> None:
    """Keep this device on the versions that are due to it, or else on the last good ones."""
    from modelkiln.client.sync import watch as watching
    from modelkiln.client.sync.device import Device
    from modelkiln.client.sync.reporting import news, own_id
    from modelkiln.client.sync.state_machine import SyncOptions
    from modelkiln.store import open_store, signing, store_address
    from modelkiln.store.reports import device_id

    settings = read_settings(public_key)
    if weights_only and target:
        raise InputError("Ask for targets or for the weights only, not both.")
    if (back and (retry or watch)) or (as_json and (back or watch)):
        raise InputError("--back goes alone, and --json is for a single sync. Leave one out.")
    address = store_address(store or settings.store)
    reports = store_address(report_to) if report_to else address if settings.reports else None
    if reports and reports.startswith("http"):
        raise InputError("A web server takes no reports. Give --report-to s3://bucket/prefix.")
    if key := settings.public_key:
        signing.public_keys(key)
    options = SyncOptions(
        published_targets(target),
        weights_only,
        runtime or settings.runtime,
        (lambda _: None) if no_selftest else partial(self_test, settings),
        on_change,
        settings.check_timeout,
    )
    who, root = device_id(device or settings.device or own_id()), output.expanduser().absolute()
    syncing = Device(who, root, _names(names), options, key, allow_older)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if back:
        for name, version in syncing.go_back().items():
            print(f"{name} is back at {version}.")
        return
    if retry:
        syncing.clear_refusals()

    def once() -> "Synced":
        # Opened anew each time, since credentials may come late or be renewed.
        source = open_store(address, settings)
        if reports == address and not settings.anonymous:
            return syncing.sync(source, source)
        signed = settings.model_copy(update={"anonymous": False})
        return syncing.sync(source, open_store(reports, signed) if reports else None)

    if not watch:
        _print_results(syncing, synced := once(), as_json=as_json)
        codes = [trouble.exit_code for trouble in synced.troubles]
        codes += [CheckError.exit_code for s in synced.models.values() if s.result == "failed"]
        raise typer.Exit(min(codes, default=0))
    last = None

    def quietly() -> bool:
        nonlocal last
        synced = once()
        told = {name: news(said) for name, said in synced.models.items()}
        if synced.troubles or told != last:
            _print_results(syncing, synced, as_json=False)
        last = told
        return not synced.troubles

    say(f"Watching as the device {who}.")
    with suppress(KeyboardInterrupt):
        watching.watch(quietly, watch)


def reload(
    link: Annotated[
        Path, typer.Argument(metavar="DIR/NAME/current", help="The link that the server is on.")
    ],
) -> None:
    """Have a running `kiln serve` take the version at its link, and wait until it has."""
    from modelkiln.client.sync.reloading import reload_server

    version = reload_server(link.expanduser(), read_settings().check_timeout)
    print(f"The server has {version}." if version else "No version is left, and none is served.")


COMMANDS = (sync, reload)
