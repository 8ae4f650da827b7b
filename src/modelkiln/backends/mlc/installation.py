"""mlc-llm's part of a toolchain."""

from modelkiln.backends.mlc import commands
from modelkiln.backends.toolchain import Mlc
from modelkiln.settings import Settings
from modelkiln.targets import Target, host_cpu


def find(settings: Settings) -> Mlc | None:
    return commands.describe(settings) if settings.mlc_python else None


def describe(settings: Settings) -> dict[str, object]:
    """The fields of this machine's Toolchain that mlc-llm decides."""
    found = find(settings)
    if not (found and found.cuda and settings.compiler != "tvm"):
        return {"mlc_llm": found}
    targets = [str(Target(host_cpu(), found.cuda, sm)) for sm in (80, 90) if sm in found.gpus]
    return {"mlc_llm": found, "default_targets": targets}
