"""Verifies a delivered folder, and opens it with the library that runs on this machine."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from modelkiln._util import spelling
from modelkiln._util.gpu import Gpu, find_gpu, misfit
from modelkiln.client.verify import require_intact
from modelkiln.errors import InputError, KilnError
from modelkiln.libtvm import offers
from modelkiln.libtvm.ffi import TvmError
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.vm import load_runtime
from modelkiln.runtime.pooling.encoder import Encoder
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.pooling.runner import EncoderRunner
from modelkiln.store.legacy import needs_of
from modelkiln.store.records import Library, Version
from modelkiln.targets import DRAFT, Target, adapters_among

_UNLISTED = "it is not one of the version's files, and runs only with --target and no public key"


class Checked(NamedTuple):
    record: Version
    target: Target

    @property
    def has_draft(self) -> bool:
        """Whether the version has a draft model with a library for that target."""
        return any(file.path == DRAFT + self.target.library for file in self.record.files)

    @property
    def adapters(self) -> list[str]:
        """The names of the version's adapters, from its files, for which a signature vouches."""
        return adapters_among(file.path for file in self.record.files)

    def only_adapter(self, name: str | None) -> list[str]:
        """The adapters to load for a user who asked for that one, or for none."""
        if name is not None and name not in (known := self.adapters):
            others = f"It has {', '.join(known)}" if known else "It has none"
            raise InputError(
                f"{self.record.name} has no adapter {name[:200]!r}.{spelling.nearest(name, known)} "
                f"{others}. Without --adapter, the base model answers."
            )
        return [name] if name else []


def check_folder(folder: Path, wanted: str | None, public_key: Path | None) -> Checked:
    """Verify a folder and choose its library. Call this before anything else reads the folder."""
    record = require_intact(folder, public_key)
    # A library of the user's own has no hash, so it must be asked for, and no key can vouch for it.
    names = {file.path for file in record.files}
    if wanted and not public_key:
        names.add(f"{wanted}.so")
    return Checked(record, _best_target(folder, wanted, record, names))


def _obstacle(target: Target, library: Library | None, gpu: Gpu | None) -> str | None:
    if reason := misfit(target, gpu):
        return reason
    if library and library.compiler != "tvm":
        return f"it needs {library.runtime}; use `mlc_llm chat`"
    if target == Target("x86_64") and not re.search(r"\bavx2\b", Path("/proc/cpuinfo").read_text()):
        return "it needs a CPU with AVX2"
    load_runtime(gpu=bool(target.sm))
    offered = offers.loaded_offers() | offers.OF_OUR_ENGINE
    lack = offers.lacking(needs_of(library), offered) if library else None
    return lack and f"it needs {lack}"


def _best_target(folder: Path, wanted: str | None, record: Version, allowed: set[str]) -> Target:
    gpu, reasons = find_gpu(), {}
    libraries = {library.target: library for library in record.libraries}
    for path in sorted(folder.glob(f"{wanted or '*'}.so")):
        with suppress(ValueError):
            target = Target.parse(path.stem)
            if path.name in allowed:
                reasons[target] = _obstacle(target, libraries.get(path.stem), gpu)
            else:
                reasons[target] = _UNLISTED
    fitting = [target for target, reason in reasons.items() if not reason]
    if not fitting:
        listing = "".join(f" {target}: {reason}." for target, reason in reasons.items())
        raise InputError(
            f"{folder} has no {f'{wanted} ' if wanted else ''}library that runs here.{listing} "
            "Pull one with --target, or make one with `kiln compile`."
        )
    return max(fitting, key=Target.rank)


@contextmanager
def load_errors_explained(target: Target) -> Iterator[None]:
    try:
        yield
    except TvmError as error:
        raise KilnError(
            f"Cannot load {target.library}. {error}\nIf memory is short, free some, or serve with "
            "fewer --cache-tokens. Otherwise check the folder with `kiln verify`."
        ) from error


def open_model(
    folder: Path,
    target: Target,
    *,
    threads: int,
    capacity: int,
    draft: bool = False,
    adapters: Collection[str] = (),
) -> Model:
    library, gpu = folder / target.library, bool(target.sm)
    with load_errors_explained(target):
        return Model(
            folder,
            library,
            threads=threads,
            gpu=gpu,
            capacity=capacity,
            draft=draft,
            adapters=adapters,
        )


def open_encoder(folder: Path, target: Target, form: InputFormat, threads: int) -> Encoder:
    library, gpu = folder / target.library, bool(target.sm)
    with load_errors_explained(target):
        return Encoder(folder, library, pooling=form.pooling, threads=threads, gpu=gpu)


def start_encoder(
    folder: Path, target: Target, form: InputFormat, threads: int, timeout: float
) -> EncoderRunner:
    """An `Encoder` in a process of its own."""
    options = {"pooling": form.pooling, "threads": threads, "gpu": bool(target.sm)}
    with load_errors_explained(target):
        return EncoderRunner(folder, folder / target.library, timeout=timeout, **options)
