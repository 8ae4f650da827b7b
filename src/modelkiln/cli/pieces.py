"""The commands that do one piece of a delivery."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from modelkiln._util import spelling, text
from modelkiln.cli.context import read_settings
from modelkiln.cli.delivering import target_names
from modelkiln.cli.output import JsonOption, print_json, print_table, say
from modelkiln.errors import InputError, KilnError
from modelkiln.manifest import names

if TYPE_CHECKING:
    from modelkiln.source import Source

SourceArgument = Annotated[
    str, typer.Argument(metavar="SOURCE", help="HF://org/name, a huggingface.co URL or a folder.")
]
QuantizationOption = Annotated[
    str, typer.Option(metavar="Q", help="Such as q4f16_ft, q4f16_1 or q0f16.")
]
ReplyOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Also write the result, or the cause of failure, here."),
]


def _open(source: str, quantization: str) -> "tuple[Source, str]":
    from modelkiln.manifest import locate_model
    from modelkiln.source import open_source

    try:
        quantization = spelling.choose(quantization, names.QUANTIZATIONS, "quantization")
        model, revision = locate_model(source, Path.cwd())
    except ValueError as error:
        raise InputError(str(error)) from None
    return open_source(model, revision), quantization


@contextmanager
def _replying(path: Path | None) -> Iterator[None]:
    from modelkiln.pipeline.job import Reply

    try:
        yield
    except Exception as error:
        if path:
            Reply(
                error=str(error)
                if isinstance(error, KilnError)
                else f"{type(error).__name__}: {error}"
            ).write(path)
        raise


def _terminated(*_: object) -> NoReturn:
    raise KilnError("The build was terminated before it finished, and published nothing.")


def build(
    job: Annotated[
        str,
        typer.Argument(
            metavar="JOB", help="A file with a `job` from `kiln plan --json`, or - for stdin."
        ),
    ],
    reply: ReplyOption = None,
) -> None:
    """Do one planned build and commit it to the store. This is what a pod runs."""
    from modelkiln._util.isolate import end_with_parent

    signal.signal(signal.SIGTERM, _terminated)
    end_with_parent(signal.SIGTERM)
    with _replying(reply):
        from modelkiln.pipeline.build import build as run_build
        from modelkiln.pipeline.job import Job, Reply

        version = run_build(Job.load(job), read_settings())
    if reply:
        Reply(version=version.version).write(reply)
    print(version.prefix)


def toolchain(as_json: JsonOption = False, reply: ReplyOption = None) -> None:
    """Show this machine's toolchain: its fingerprint, and the targets that it can make."""
    from modelkiln.backends.toolchain import local_toolchain

    with _replying(reply):
        tools = local_toolchain(read_settings())
    if reply:
        reply.write_text(tools.model_dump_json(exclude={"targets"}))
    if as_json:
        print_json(tools.model_dump())
        return
    rows = {
        "fingerprint": tools.fingerprint,
        **tools.versions,
        "quality check": "available" if tools.quality else "not installed",
        "default targets": " ".join(tools.default_targets),
        **{
            f"{name} can make": " ".join(targets) or "nothing"
            for name, targets in tools.targets.items()
        },
    }
    print_table(("Toolchain", ""), rows.items())


def convert(
    source: SourceArgument,
    quantization: QuantizationOption,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for the shards and their index.")
    ],
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Quantize with error compensation.")
    ] = False,
    calibration_text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Calibrate on this text.")
    ] = None,
) -> None:
    """Convert and quantize a model's weights."""
    from modelkiln import families
    from modelkiln._util.machine import require_disk
    from modelkiln.quantization import choose_method
    from modelkiln.quantization.plain import converts_here
    from modelkiln.runtime.shards import is_weight_file
    from modelkiln.weights.formats import stored_tensors

    model, quantization = _open(source, quantization)
    settings = read_settings()
    calibrate = calibrate or calibration_text is not None
    ours = converts_here(model, quantization)
    if calibrate and not (ours and quantization in names.CALIBRATED_QUANTIZATIONS):
        raise InputError(
            "Calibration is for q4f16_ft and q4f16_1, in the families that modelkiln "
            "converts itself."
        )
    if not ours:
        from modelkiln.backends.toolchain import local_toolchain

        model_type = str(model.config.get("model_type"))
        local_toolchain(settings).need_mlc(
            f"{quantization} for a {model_type} model"
        ).require_model(model_type, quantization, {})
    output.mkdir(parents=True, exist_ok=True)
    # Earlier weights in the folder stay as they are until the new ones are whole.
    with tempfile.TemporaryDirectory(prefix=".kiln-", dir=output) as scratch:
        fresh = Path(scratch).absolute()
        if not ours:
            from modelkiln.backends.mlc import commands as mlc

            mlc.convert_weight(
                settings, model.fetch(model.weight_files), model.weight_files, quantization, fresh
            )
        else:
            decoder = families.describe(model.config)
            require_disk(
                output,
                sum(t.file_bytes for t in stored_tensors(decoder, quantization)),
                "Free some, or choose another output.",
            )
            method = choose_method(calibrate=calibrate, text_file=calibration_text)
            method.write(model, quantization, fresh, settings, lambda _: None)
        for old in [path for path in output.iterdir() if is_weight_file(path.name)]:
            old.unlink()
        written = [
            path.rename(output / path.name)
            for path in sorted(fresh.iterdir(), key=lambda p: p.suffix)
        ]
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
        int | None, typer.Option(min=1, help="By default the context, up to 8192.")
    ] = None,
) -> None:
    """Compile a library from config.json alone. With a tokenizer, padding is masked."""
    from modelkiln.backends.libraries import compile_alone
    from modelkiln.targets import Target

    model, quantization = _open(source, quantization)
    limits = {"context_window_size": context_window_size, "prefill_chunk_size": prefill_chunk_size}
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".kiln-", dir=output.parent) as scratch:
        overrides = {key: value for key, value in limits.items() if value}
        made = compile_alone(
            model,
            quantization,
            overrides,
            Target.parse(target_names([target])[0]),
            Path(scratch).absolute(),
            read_settings(),
        )
        os.replace(made, output)
    print(output)


COMMANDS = (build, convert, compile_, toolchain)
