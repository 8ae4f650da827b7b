"""The system's linkers."""

import os
import shutil
import subprocess
from pathlib import Path

from modelkiln.errors import InputError, KilnError
from modelkiln.targets import host_cpu


def find_linker(cpu: str) -> str | None:
    native = [os.environ.get("CC", "cc"), "gcc", "clang"] if cpu == host_cpu() else []
    return next(filter(None, map(shutil.which, [*native, f"{cpu}-linux-gnu-gcc"])), None)


def no_linker(cpu: str, builder_cpu: str) -> str:
    package = "gcc" if cpu == builder_cpu else f"gcc-{cpu.replace('_', '-')}-linux-gnu"
    return f"there is no linker for {cpu}. Install one where builds run (Debian: {package})"


def link(objects: list[Path], output: Path, cpu: str) -> None:
    linker = find_linker(cpu)
    if linker is None:
        raise InputError(f"Cannot make {output.name}: {no_linker(cpu, host_cpu())}.")
    command = [linker, "-shared", "-fPIC", "-o", *map(str, (output.absolute(), *objects)), "-lm"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise KilnError(f"Linking {output.name} failed. {linker} said: {done.stderr[-1500:]}")
