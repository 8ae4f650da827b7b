"""The command that makes a GPU kit."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from modelkiln._util.text import size
from modelkiln.cli.context import read_settings
from modelkiln.cli.delivering import target_names
from modelkiln.cli.output import say


def kit(
    output: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    target: Annotated[
        str | None,
        typer.Option(
            metavar="T", help="The GPU that it is for. By default this machine's, or else sm80."
        ),
    ] = None,
    packages: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the other CPU: where pip put its TVM and libcudart."),
    ] = None,
) -> None:
    """Write a folder that checks and times our CUDA libraries, with only numpy and a driver."""
    from modelkiln._util.gpu import find_gpu
    from modelkiln.kit.write import write_kit
    from modelkiln.targets import Target, target_for

    gpu = find_gpu()
    chosen = (
        Target.parse(target_names([target])[0]) if target else target_for(gpu.sm if gpu else 80)
    )
    written = write_kit(output, chosen, packages, read_settings())
    say(f"Wrote {size(written)} for {chosen}. Copy it to that machine, and run:")
    print(shlex.join(["python3", str(output)]))


COMMANDS = (kit,)
