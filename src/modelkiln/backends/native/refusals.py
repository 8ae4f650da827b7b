"""All that our converter and compiler refuse."""

from typing import Any

from modelkiln import families
from modelkiln._util.linker import no_linker
from modelkiln.backends.refusals import GPUS
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.manifest.names import NEUTRAL_OVERRIDES, OWN_QUANTIZATIONS
from modelkiln.targets import Target

GPUS_BY_CUDA = {126: (75, 80, 86, 87, 89, 90), 130: GPUS}
"""What our compiler makes in each CUDA version, with the NVRTC wheels that modelkiln pins."""
_BUILD_EXTRA = "Install modelkiln's `build` extra where builds run"


def covers(config: dict[str, Any] | None, quantization: str) -> bool:
    """Whether this backend builds a model. A config that is not known yet counts as covered."""
    return quantization in OWN_QUANTIZATIONS and (config is None or families.covers(config))


def require_installed(toolchain: Toolchain) -> None:
    """Refuse a builder that lacks TVM, or a linker for its own CPU."""
    if toolchain.tvm is None:
        raise InputError(f"The builder has no apache-tvm. {_BUILD_EXTRA}.")
    if toolchain.cpu not in toolchain.linkers:
        raise InputError(f"Nothing can be built: {no_linker(toolchain.cpu, toolchain.cpu)}.")


def require_tools(toolchain: Toolchain, target: Target) -> None:
    """Refuse a builder that lacks the linker or the NVRTC for a target."""
    require_installed(toolchain)
    if target.cpu not in toolchain.linkers:
        raise InputError(f"Cannot make {target}: {no_linker(target.cpu, toolchain.cpu)}.")
    if target.cuda and not toolchain.nvrtc_for(target):
        raise InputError(f"Cannot make {target} without NVIDIA's compiler wheels. {_BUILD_EXTRA}.")


def require_pinned_target(target: Target) -> None:
    """Refuse a target that the pinned NVRTC wheels lack, where the builder cannot be asked."""
    if target.cuda and target.sm not in GPUS_BY_CUDA.get(target.cuda, ()):
        possible = "; ".join(
            f"cu{cuda} with {', '.join(f'sm{sm}' for sm in gpus)}"
            for cuda, gpus in GPUS_BY_CUDA.items()
        )
        raise InputError(
            f"The tvm compiler cannot make {target}. It can make {possible}. Choose one of those, "
            "or the mlc compiler."
        )


def require_library(
    config: dict[str, Any] | None, quantization: str, overrides: dict[str, int], target: Target
) -> None:
    """Refuse a library that our compiler would fail at, or whose overrides it would leave out."""
    families.require_known(config)
    if not covers(config, quantization):
        raise InputError(
            f"{families.beyond_ours(config, quantization)} needs the mlc compiler, and {target} "
            "has tvm. Choose mlc, on a builder that has KILN_MLC_PYTHON."
        )
    unsupported = sorted(overrides.keys() & NEUTRAL_OVERRIDES.keys())
    if overrides.get("context_window_size") == -1:
        unsupported.append("context_window_size -1")
    if unsupported:
        raise InputError(
            f"The tvm compiler, chosen for {target}, cannot honour {', '.join(unsupported)}. "
            "Remove that override, or use the mlc compiler."
        )
