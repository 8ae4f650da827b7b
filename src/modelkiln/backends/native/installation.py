"""Our backend's part of a toolchain."""

from modelkiln import source
from modelkiln._util.linker import find_linker
from modelkiln._util.machine import installed_version
from modelkiln.backends.native.cuda import nvrtc
from modelkiln.families import FAMILIES
from modelkiln.quantization import METHODS
from modelkiln.settings import Settings
from modelkiln.targets import CPUS

CONVERTER_REVISION = 1
"""Raise it when every family's weights or chat config would change. It rebuilds them all."""
COMPILER_REVISION = 7
"""Raise it when the same design would give another library. It recompiles them all."""
WINDOWS_REVISION = 2
"""The same, where only the libraries of models with sliding windows would change."""


def describe(_settings: Settings) -> dict[str, object]:
    revisions = {name: family.REVISION for name, family in FAMILIES.items()}
    revisions |= {method.name: method.revision for method in METHODS}
    revisions |= {"source": source.REVISION, "windows": WINDOWS_REVISION}
    return {
        "converter_revision": CONVERTER_REVISION,
        "compiler_revision": COMPILER_REVISION,
        "revisions": {name: revision for name, revision in revisions.items() if revision > 1},
        "tvm": installed_version("apache-tvm"),
        "nvrtc": nvrtc.BY_MAJOR[12].version(),
        "gpus": nvrtc.BY_MAJOR[12].gpus(),
        "nvrtc_13": nvrtc.BY_MAJOR[13].version(),
        "gpus_13": nvrtc.BY_MAJOR[13].gpus(),
        "linkers": [cpu for cpu in CPUS if find_linker(cpu)],
    }
