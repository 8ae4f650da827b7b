"""The commands that work from a manifest."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from modelkiln._util.text import size
from modelkiln.cli.context import read_settings
from modelkiln.cli.output import (
    JsonOption,
    ManifestArgument,
    StoreOption,
    print_json,
    print_table,
    say,
)
from modelkiln.errors import InputError

if TYPE_CHECKING:
    from modelkiln.pipeline.summary import Summary

OnlyOption = Annotated[
    list[str] | None, typer.Option(metavar="MODEL_ID", help="Only this model. Can be repeated.")
]
TargetsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="T",
        help="A target in place of the manifest's. Published ones stay. Can be repeated.",
    ),
]
ForceOption = Annotated[bool, typer.Option("--force", help="Build even what is up to date.")]
PruneOption = Annotated[
    bool, typer.Option("--prune", help="Remove from the index what the manifest no longer has.")
]


def target_names(words: list[str] | None) -> list[str]:
    from modelkiln.targets import Target

    try:
        return [str(Target.parse(word)) for word in words or []]
    except ValueError as error:
        raise InputError(f"--target: {error}.") from None


def run(
    manifest: ManifestArgument,
    store: StoreOption = None,
    only: OnlyOption = None,
    target: TargetsOption = None,
    force: ForceOption = False,
    prune: PruneOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run the manifest's DAG to the end, on an embedded Airflow."""
    import modelkiln.pipeline.plan.run  # noqa: F401  # A missing extra is told before Airflow starts.
    from modelkiln.airflow.local.embedded import run_dag
    from modelkiln.manifest import load_manifest
    from modelkiln.pipeline.summary import Summary
    from modelkiln.store import store_address

    loaded = load_manifest(manifest)
    loaded.select(only or [])
    conf = {"models": only or [], "targets": target_names(target), "force": force, "prune": prune}
    settings = read_settings()
    reply, log = run_dag(loaded, store_address(store or settings.store), conf, settings)
    summary = Summary.model_validate(reply)
    if as_json:
        print_json(reply)
    else:
        _print_summary(summary)
    if summary.failures:
        say(f"Airflow's log: {log}")
        raise typer.Exit(1)


def explained(cause: str, warnings: list[str], remarks: list[str]) -> str:
    return "\n".join([cause, *remarks, *(f"Warning: {warning}" for warning in warnings)])


def _print_summary(summary: "Summary") -> None:
    from modelkiln.pipeline.summary import spared_words

    for outcome in summary.outcomes:
        if outcome.steps:
            say(f"\n{outcome.name}")
            for line in (*outcome.steps, f"quality: {outcome.quality or 'not measured'}"):
                say(f"  {line}")
    say("")
    rows = [
        (
            o.name,
            o.result,
            size(o.size) if o.size else "",
            explained(o.detail, o.warnings, o.remarks),
        )
        for o in summary.outcomes
    ]
    print_table(
        ("Model", "Result", "Size", "Why"),
        [*rows, *((name, "pruned", "", "") for name in summary.pruned)],
    )
    for line in (*summary.changes, *spared_words(summary.manifest, summary.spared)):
        print(line)
    counts = (
        f"{sum(o.result == word for o in summary.outcomes)} {word}"
        for word in ("built", "checked", "reused", "failed")
        if word != "checked" or any(o.result == word for o in summary.outcomes)
    )
    state = "is now" if summary.index_changed else "stays"
    print(
        f"\n{', '.join(counts)}. The index in {summary.store} {state} at generation "
        f"{summary.generation}."
    )
    say(summary.times)


def check(manifest: ManifestArgument, as_json: JsonOption = False) -> None:
    """Validate a manifest offline, and fail on what `plan` is bound to refuse."""
    from modelkiln.manifest import load_manifest
    from modelkiln.pipeline.plan.offline import refusals
    from modelkiln.targets import default_targets, host_cpu

    settings = read_settings()
    defaults = settings.targets or default_targets(host_cpu())
    builds = [
        {
            **build.model_dump(
                include={
                    "name",
                    "model_id",
                    "model",
                    "revision",
                    "adapter",
                    "adapters",
                    "draft",
                    "conv_template",
                    "quantization",
                }
            ),
            "overrides": build.overrides.given(),
            "targets": build.with_devices([c.target for c in build.targets or []] or defaults),
            "compat_hash": build.compat_hash,
            "warnings": build.warnings,
            "refusals": refusals(build, settings),
        }
        for build in load_manifest(manifest).builds
    ]
    if as_json:
        print_json(builds)
    else:
        rows = [
            (b["name"], b["model"], b["conv_template"] or "the model's", " ".join(b["targets"]))
            for b in builds
        ]
        print_table(("Name", "Model", "Template", "Targets"), rows)
        for build in builds:
            for warning in build["warnings"]:
                say(f"Warning: {build['name']}: {warning}")
    if refused := [f"{b['name']}: {cause}" for b in builds for cause in b["refusals"]]:
        raise InputError("\n".join(["With these settings, a run would refuse:", *refused]))
    if not as_json:
        say(f"{manifest} is valid. Builds: {len(builds)}.")


def ui(
    store: StoreOption = None,
    manifests: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="By default KILN_MANIFESTS, or include/manifests."),
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 8080,
) -> None:
    """Start the embedded Airflow with its web UI and the Models page."""
    from modelkiln.airflow.local.standalone import serve
    from modelkiln.store import store_address

    settings = read_settings()
    folder = manifests or settings.manifests or Path("include/manifests")
    serve(folder, store_address(store or settings.store), port, settings)


COMMANDS = (run, ui, check)
