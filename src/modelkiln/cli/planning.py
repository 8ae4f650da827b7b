"""The command that shows what a run would do."""

from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from modelkiln._util.text import read_text, size
from modelkiln.cli.context import connect
from modelkiln.cli.delivering import (
    ForceOption,
    OnlyOption,
    PruneOption,
    TargetsOption,
    explained,
    target_names,
)
from modelkiln.cli.output import JsonOption, ManifestArgument, StoreOption, print_json, print_table
from modelkiln.errors import InputError

if TYPE_CHECKING:
    from modelkiln.backends.toolchain import Toolchain
    from modelkiln.pipeline.decisions import Plan
    from modelkiln.settings import Settings
    from modelkiln.store import Store


class Format(str, Enum):
    TABLE = "table"
    JSON = "json"
    MARKDOWN = "markdown"


def _toolchains(
    default: Path | None, named: list[str], store: "Store", manifest: str, settings: "Settings"
) -> "tuple[Toolchain, dict[str, Toolchain]]":
    """Those of the files, else this machine's, else those that the last run recorded."""
    from modelkiln.backends.choose import local_toolchain
    from modelkiln.backends.toolchain import Toolchain
    from modelkiln.pipeline.plan.recorded import recorded_toolchains

    builders = {}
    for name, _, file in (pair.partition("=") for pair in named):
        if not file:
            raise InputError(f"--builder {name} names no file. Write it as NAME=FILE.")
        builders[name] = Toolchain.load(read_text(Path(file).expanduser(), "toolchain"), file)
    if default:
        return Toolchain.load(read_text(default, "toolchain"), str(default)), builders
    if (local := local_toolchain(settings)).tvm or local.mlc_llm:
        return local, builders
    recorded, others = recorded_toolchains(store, manifest)
    return recorded, others | builders


def _print_table(made: "Plan") -> None:
    from modelkiln.pipeline.summary import spared_words

    rows: list[tuple[str, ...]] = []
    for each in made.decisions:
        untold = [str(found) for found in each.differences if found.named() not in each.why]
        fits = (f"{fit.device}: {fit}" for fit in each.devices)
        why = explained(each.why, each.warnings, [*untold, *each.remarks, *fits])
        parts = (each.memory or {}).items()
        memory = " + ".join(
            f"{size(n)} of {key}" if key in ("draft", "adapters") else size(n) for key, n in parts
        )
        notes = (f"Note: {note}" for note in each.notes)
        rows.append((each.name, each.action, memory, "\n".join([why, *notes])))
    rows += [(name, "prune", "", "the manifest no longer has it") for name in made.prunes]
    print_table(("Model", "Action", "Weights + KV cache + workspace", "Why"), rows)
    for line in spared_words(made.manifest, made.spares):
        print(line)


def plan(
    manifest: ManifestArgument,
    store: StoreOption = None,
    only: OnlyOption = None,
    target: TargetsOption = None,
    force: ForceOption = False,
    prune: PruneOption = False,
    toolchain: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Plan for another builder: its `kiln toolchain --json`. By default this machine's "
            "or, if it has no compiler, that of the last run.",
        ),
    ] = None,
    builder: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help="The same, for a named builder. Can be repeated."),
    ] = None,
    form: Annotated[
        Format,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="`table`, `json`, or `markdown` for a comment on a pull request.",
        ),
    ] = Format.TABLE,
    as_json: JsonOption = False,
) -> None:
    """Show what would be built, reused or refused, and why. Changes nothing."""
    from modelkiln.cli.markdown import comment
    from modelkiln.manifest import load_manifest
    from modelkiln.pipeline.decisions import Options
    from modelkiln.pipeline.plan.run import make_plan

    loaded = load_manifest(manifest)
    options = Options.model_validate(
        {
            "only": only or [],
            "targets": target_names(target),
            "force": force,
            "prune": prune,
            "dry_run": True,
        }
    )
    source, settings = connect(store)
    tools, named = _toolchains(toolchain, builder or [], source, loaded.name, settings)
    decisions = (made := make_plan(loaded, source, tools, options, settings, named)).decisions
    if as_json or form is Format.JSON:
        print_json(made.model_dump(mode="json"))
    elif form is Format.MARKDOWN:
        print(comment(made), end="")
    else:
        _print_table(made)
    if refused := [decision for decision in decisions if decision.action == "refuse"]:
        raise typer.Exit(1 if any(decision.transient for decision in refused) else 2)


COMMANDS = (plan,)
