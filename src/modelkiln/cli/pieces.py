"""The commands that do one piece of a delivery."""

import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from modelkiln._util import text
from modelkiln.cli.context import read_settings
from modelkiln.cli.delivering import target_names
from modelkiln.cli.output import JsonOption, print_json, print_table, say
from modelkiln.errors import InputError, KilnError

if TYPE_CHECKING:
    from modelkiln.source import Source

SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="HF://org/name, a huggingface.co URL, s3://bucket/prefix or a folder.",
    ),
]
QuantizationOption = Annotated[
    str, typer.Option(metavar="Q", help="Such as q4f16_ft, q4f16_1 or q0f16.")
]
AdapterOption = Annotated[
    str | None,
    typer.Option(metavar="SOURCE", help="A PEFT LoRA to merge. `false` passes over one in SOURCE."),
]
ReplyOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Also write the result, or the cause of failure, here."),
]


def _open(source: str, quantization: str, adapter: str | None) -> "tuple[Source, str]":
    from modelkiln.manifest import locate_model, names
    from modelkiln.manifest.builds import Whereabouts
    from modelkiln.source import open_model

    try:
        quantization = names.quantization(quantization)
        where = Whereabouts(*locate_model(source, Path.cwd()))
        if adapter == "false":
            where = where._replace(adapter=False)
        elif adapter:
            where = Whereabouts(where.model, where.revision, *locate_model(adapter, Path.cwd()))
    except ValueError as error:
        raise InputError(str(error)) from None
    return open_model(where, read_settings()), quantization


def _bytes(words: str) -> int:
    from modelkiln.manifest.fields import byte_size

    try:
        return max(byte_size(words), 1)  # nothing is too little, and not the default
    except ValueError as error:
        raise InputError(f"--max-size: {error}.") from None


def _terminated(*_: object) -> NoReturn:
    raise KilnError("The build was terminated before it finished, and published nothing.")


def build(
    job: Annotated[
        str,
        typer.Argument(
            metavar="JOB", help="A file with a `job` from `kiln plan --json`, or - for stdin."
        ),
    ],
    stage: Annotated[
        int, typer.Option(min=0, help="Which of the job's stages, one for each builder.")
    ] = 0,
    reply: ReplyOption = None,
    needs_gpu: Annotated[bool, typer.Option("--needs-gpu", hidden=True)] = False,
    seconds: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Do one planned build and commit it to the store. This is what a pod runs."""
    from modelkiln._util.isolate import end_with_parent
    from modelkiln.pipeline.pod import Reply, replying, require_gpu

    signal.signal(signal.SIGTERM, _terminated)
    end_with_parent(signal.SIGTERM)
    with replying(reply, seconds, "If it is only slow, raise KILN_BUILD_TIMEOUT."):
        from modelkiln.pipeline.build.stage import run_stage
        from modelkiln.pipeline.build_plan import BuildPlan

        if needs_gpu:
            require_gpu()
        plan = BuildPlan.load(job)
        if stage >= len(plan.stages):
            raise InputError(f"This job's last stage is {len(plan.stages) - 1}. Correct --stage.")
        version = run_stage(plan, read_settings(), stage)
    if reply:
        Reply(version=version.version).write(reply)
    print(version.prefix)


def toolchain(as_json: JsonOption = False, reply: ReplyOption = None) -> None:
    """Show this machine's toolchain: its fingerprint, and the targets that it can make."""
    from modelkiln.backends.choose import all_compilers, builder_targets, local_toolchain
    from modelkiln.pipeline.pod import replying

    with replying(reply):
        settings = read_settings()
        tools = local_toolchain(settings)
    if reply:
        reply.write_text(tools.model_dump_json())
    compilers = all_compilers(tools, settings)
    targets = {name: list(map(str, compiler.targets())) for name, compiler in compilers.items()}
    if as_json:
        print_json(tools.model_dump() | {"targets": targets})
        return
    defaults = settings.targets or [choice.target for choice in builder_targets(tools, settings)]
    rows = {
        "fingerprint": tools.fingerprint,
        **tools.versions,
        "quality check": "available" if tools.quality else "not installed",
        "default targets": " ".join(defaults),
        **{f"{name} can make": " ".join(made) or "nothing" for name, made in targets.items()},
    }
    print_table(("Toolchain", ""), rows.items())


def convert(
    source: SourceArgument,
    quantization: QuantizationOption,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for the shards and their index.")
    ],
    calibrate: Annotated[
        bool,
        typer.Option(
            "--calibrate", help="Keep the outputs close to the source's. See KILN_CALIBRATION."
        ),
    ] = False,
    calibration_text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Calibrate on this text.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The budget of q4f16_mix, such as 90MB.")
    ] = None,
    adapter: AdapterOption = None,
) -> None:
    """Convert and quantize a model's weights."""
    from modelkiln.pipeline import standalone

    model, quantization = _open(source, quantization, adapter)
    calibrate = calibrate or calibration_text is not None
    written = standalone.convert(
        model,
        quantization,
        output,
        read_settings(),
        calibrate=calibrate,
        text_file=calibration_text,
        max_size=None if max_size is None else _bytes(max_size),
    )
    say(
        f"Wrote {text.size(sum(path.stat().st_size for path in written))} of {quantization} "
        "weights."
    )
    print(output)


def compile_(
    source: SourceArgument,
    quantization: QuantizationOption,
    target: Annotated[
        str, typer.Option(metavar="T", help="Such as x86_64-cpu or aarch64-cu126-sm87.")
    ],
    output: Annotated[Path, typer.Option(metavar="LIB", help="The library to write.")],
    context_window_size: Annotated[
        int | None, typer.Option(min=1, help="By default the model's own.")
    ] = None,
    prefill_chunk_size: Annotated[
        int | None,
        typer.Option(min=1, help="By default the context, up to 8192 or, in some families, 2048."),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The converted weights, which only q4f16_mix needs."),
    ] = None,
    adapter: AdapterOption = None,
) -> None:
    """Compile a library from config.json alone. With a tokenizer, padding is masked."""
    from modelkiln.pipeline import standalone
    from modelkiln.targets import Target

    model, quantization = _open(source, quantization, adapter)
    limits = {"context_window_size": context_window_size, "prefill_chunk_size": prefill_chunk_size}
    overrides = {key: value for key, value in limits.items() if value}
    chosen = Target.parse(target_names([target])[0])
    standalone.compile_library(
        model, quantization, overrides, chosen, output, read_settings(), weights
    )
    print(output)


COMMANDS = (build, convert, compile_, toolchain)
