"""The command that tries a deployment."""

from pathlib import Path
from typing import Annotated, get_args

import typer

from modelkiln import __version__
from modelkiln._util import spelling
from modelkiln.cli.context import connect, read_settings
from modelkiln.cli.delivering import OnlyOption
from modelkiln.cli.output import JsonOption, StoreOption, print_json, print_table, say
from modelkiln.errors import InputError


def _as_a_pod(order: str, reply: Path) -> None:
    """Examine this builder. The reply is a line with our release, and then the findings."""
    from modelkiln.doctor import builder, findings
    from modelkiln.pipeline.pod import REPLY_BYTES, replying

    with replying(reply):
        found = list(builder.examine(builder.Examination.load(order), read_settings(), in_pod=True))
    for finding in found:
        say(str(finding))
    release = f"{__version__}\n".encode()
    reply.write_bytes(release + findings.within(found, REPLY_BYTES - len(release)))


def doctor(
    manifest: Annotated[
        Path | None, typer.Argument(metavar="[MANIFEST]", help="A delivery manifest.")
    ] = None,
    store: StoreOption = None,
    only: OnlyOption = None,
    party: Annotated[
        str | None,
        typer.Option(
            "--as",
            metavar="PARTY",
            help="In place of a manifest: try this shell's credentials as those of `airflow`, a "
            "`builder`, an `operator`, a `consumer` or a `device`.",
        ),
    ] = None,
    as_json: JsonOption = False,
    order: Annotated[str | None, typer.Option(hidden=True)] = None,
    reply: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Try the store, the models, the cluster and each builder, and say what to mend."""
    from modelkiln.doctor import findings, rights

    if order and reply:
        return _as_a_pod(order, reply)
    if party and not manifest:
        from modelkiln.client.sync.reporting import own_id
        from modelkiln.store.reports import device_id

        try:
            known = {name: name for name in get_args(rights.Party)}
            chosen = known[spelling.choose(party, known, "party")]
        except ValueError as error:
            raise InputError(f"--as: {error}") from None
        source, settings = connect(store)
        name = device_id(settings.device or own_id()) if chosen == "device" else "default"
        found = list(rights.examine(source, chosen, name))
    elif manifest and not party:
        from modelkiln.airflow.local.embedded import deployed_pools, run_dag
        from modelkiln.manifest import load_manifest
        from modelkiln.store import store_address

        loaded, settings = load_manifest(manifest), read_settings()
        loaded.select(only or [])
        conf = {"doctor": True, "models": only or [], "pools": deployed_pools()}
        told, _ = run_dag(loaded, store_address(store or settings.store), conf, settings)
        found = findings.FINDINGS.validate_python(told["findings"])
    else:
        raise InputError(
            "Give a manifest, or else --as with the party whose credentials these are."
        )
    if as_json:
        print_json([finding.model_dump() for finding in found])
    else:
        print_table(("What", "State", "Detail"), [(f.subject, f.state, f.detail) for f in found])
    if findings.problems(found):
        raise typer.Exit(1)


COMMANDS = (doctor,)
