"""The runtime that will serve a pulled model, and whether it can load a library."""

import logging
import shutil
import sys
from dataclasses import dataclass, field
from functools import cache
from importlib import util
from pathlib import Path

from modelkiln._util import spelling
from modelkiln.errors import InputError
from modelkiln.libtvm import offers
from modelkiln.store import legacy
from modelkiln.store.records import Library

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServingRuntime:
    label: str
    offers: frozenset[str]
    engine: bool
    """Whether it is MLC's engine, which can compile a library of its own from the weights."""
    packages: dict[str, str] | None = field(default=None, compare=False)
    """The versions of its packages, or None if it was only named and not queried."""
    sources: str | None = field(default=None, compare=False)


_OURS = frozenset({offers.FFI, offers.VM, offers.CUDA})
NAMED = {
    "kiln": ServingRuntime("`kiln serve`", _OURS | {offers.POINTERS}, engine=False),
    "mlc": ServingRuntime("MLC's 0.20.0 wheels", _OURS, engine=True),
    "jetson-containers": ServingRuntime(
        "jetson-containers' MLC image", frozenset({offers.OLD_ABI, offers.CUDA}), engine=True
    ),
}


@cache
def _queried(python: str) -> ServingRuntime | None:
    report = offers.query(python)
    if report["offers"] is None:
        return None
    packages, sources = report["packages"], report["sources"]
    label = " with ".join(f"{name} {version}" for name, version in packages.items()) or "its TVM"
    if sources:
        label += f" ({sources})"
    return ServingRuntime(label, frozenset(report["offers"]), report["engine"], packages, sources)


def named_runtime(runtime: str) -> ServingRuntime:
    """The runtime of this name, or the one that is installed for the Python at this path."""
    if named := NAMED.get(runtime.strip().lower()):
        return named
    python = shutil.which(Path(runtime).expanduser())
    if python is None:
        raise InputError(
            f"There is no runtime {runtime!r}.{spelling.nearest(runtime, NAMED)} Give "
            f"{', '.join(NAMED)}, or the path of the Python that will serve."
        )
    if found := _queried(python):
        return found
    raise InputError(f"{python} has neither mlc-llm nor TVM. Give the Python that will serve.")


@cache
def installed_runtime() -> ServingRuntime | None:
    """The runtime in modelkiln's own environment, if there is one."""
    if not any(map(util.find_spec, ("tvm", "mlc_llm"))):
        return None
    try:
        return _queried(sys.executable)
    except InputError as error:
        log.warning("%s Meanwhile, libraries are chosen for the machine alone.", error)
        return None


def cannot_load(runtime: ServingRuntime, library: Library) -> str | None:
    """Why a runtime cannot load a library, or None if it can."""
    needs = legacy.needs_of(library)
    if library.compiler != "tvm" and (runtime.packages is None or offers.FFI not in runtime.offers):
        # One that was only named, or is older than tvm-ffi, has not listed its functions.
        needs = [need for need in needs if need in offers.MEANINGS]
    own_engine = frozenset() if runtime.engine else offers.OF_OUR_ENGINE
    if lack := offers.lacking(needs, runtime.offers | own_engine):
        return f"it needs {lack}, which is not in {runtime.label}"
    if library.compiler == "tvm":
        return None
    # What mlc-llm compiles calls into that release in more ways than `needs` lists.
    wanted, sources = library.runtime, library.runtime_sources
    same = runtime.packages is None or (
        runtime.packages.get(wanted.package) == wanted.version
        and sources in (None, runtime.sources)
    )
    named = f"{wanted} ({sources})" if sources else wanted
    return None if runtime.engine and same else f"it needs {named}, and here is {runtime.label}"
