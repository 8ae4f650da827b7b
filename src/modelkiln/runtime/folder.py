"""Opens a delivered folder with the library that runs on this machine."""

import re
from contextlib import suppress
from pathlib import Path

from modelkiln._util.gpu import Gpu, find_gpu, misfit
from modelkiln.client.runtimes import needs_of
from modelkiln.client.verify import read_receipt
from modelkiln.errors import InputError, KilnError
from modelkiln.libtvm import offers
from modelkiln.libtvm.ffi import TvmError
from modelkiln.runtime.model import Model
from modelkiln.runtime.vm import load_runtime
from modelkiln.store.records import Library, Version
from modelkiln.targets import Target


def record_of(folder: Path) -> Version | None:
    """A folder that was put together by hand has none."""
    try:
        return read_receipt(folder)
    except InputError:
        return None


def _obstacle(target: Target, library: Library | None, gpu: Gpu | None) -> str | None:
    if reason := misfit(target, gpu):
        return reason
    if library and library.compiler != "tvm":
        return f"it needs {library.runtime}; use `mlc_llm chat`"
    if target == Target("x86_64") and not re.search(r"\bavx2\b", Path("/proc/cpuinfo").read_text()):
        return "it needs a CPU with AVX2"
    load_runtime(gpu=bool(target.sm))
    lack = offers.lacking(needs_of(library), offers.loaded_offers()) if library else None
    return lack and f"it needs {lack}"


def choose_target(folder: Path, wanted: str | None) -> Target:
    record, gpu, reasons = record_of(folder), find_gpu(), {}
    libraries = {library.target: library for library in record.libraries} if record else {}
    for path in sorted(folder.glob(f"{wanted or '*'}.so")):
        with suppress(ValueError):
            target = Target.parse(path.stem)
            reasons[target] = _obstacle(target, libraries.get(path.stem), gpu)
    fitting = [target for target, reason in reasons.items() if not reason]
    if not fitting:
        listing = "".join(f" {target}: {reason}." for target, reason in reasons.items())
        raise InputError(
            f"{folder} has no {f'{wanted} ' if wanted else ''}library that runs here.{listing} "
            "Pull one with --target, or make one with `kiln compile`."
        )
    return max(fitting, key=Target.rank)


def open_model(
    folder: Path, target: Target, *, threads: int, capacity: int, sequences: int = 1
) -> Model:
    try:
        return Model(
            folder,
            folder / target.library,
            threads=threads,
            gpu=bool(target.sm),
            capacity=capacity,
            sequences=sequences,
        )
    except TvmError as error:
        raise KilnError(
            f"Cannot load {target.library}. {error}\nIf memory is short, free some, or serve with "
            "fewer --cache-tokens. Otherwise check the folder with `kiln verify`."
        ) from error
