"""Decides how far a build is calibrated, from what that would cost its builder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import ByteSize, TypeAdapter

from modelkiln import families
from modelkiln._util.gpu import find_gpu
from modelkiln._util.machine import usable_memory
from modelkiln._util.text import duration, size
from modelkiln.backends.base import Converter
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.families import Decoder
from modelkiln.manifest import BuildSpec
from modelkiln.quantization import Calibrated, Method, Plain
from modelkiln.quantization.calibrated import cost
from modelkiln.settings import Settings
from modelkiln.store.records import Entry, Weights

PLANNED_SHARE = 0.25
"""Of a build's time limit, what calibrating may be expected to take."""
ALLOWED_SHARE = 0.6
"""What it may really take, before the build gives it up."""
_SMALL = 1e14
"""The operations up to which full effort is worth a CPU's time."""


@dataclass(frozen=True)
class Builder:
    cores: int
    gpu: bool
    memory: int | None
    """None for a pod that is sized from its model."""

    @classmethod
    def here(cls, settings: Settings) -> "Builder":
        return cls(settings.thread_count, find_gpu() is not None, usable_memory())

    @classmethod
    def of(cls, settings: Settings) -> "Builder":
        if not settings.worker_image:
            return cls.here(settings)
        given = settings.pod_memory
        memory = TypeAdapter(ByteSize).validate_python(f"{given}B") if given else None
        return cls(settings.pod_cpus, settings.gpus > 0, memory)

    def seconds(self, method: Calibrated, decoder: Decoder) -> float:
        return method.work(decoder) / (cost.GPU_SPEED if self.gpu else self.cores * cost.CORE_SPEED)

    def __str__(self) -> str:
        return "a GPU" if self.gpu else f"{self.cores} CPU core{'s' * (self.cores > 1)}"


@dataclass(frozen=True)
class Choice:
    method: Method
    plain_because: str | None = None
    seconds: float | None = None
    """An estimate of calibrating."""
    on_gpu: bool = False
    """Whether its memory is the GPU's, so that a pod need not ask for it."""


def most_effort(
    full: Calibrated, decoder: Decoder, builder: Builder, settings: Settings
) -> Literal["light", "full"]:
    if settings.calibration in ("light", "full"):
        return settings.calibration
    return "full" if builder.gpu or full.work(decoder) <= _SMALL else "light"


def _obstacle(method: Calibrated, decoder: Decoder, builder: Builder, settings: Settings) -> str:
    seconds, memory = builder.seconds(method, decoder), method.memory(decoder)
    if seconds > PLANNED_SHARE * settings.build_timeout:
        return (
            f"calibrating would take about {duration(seconds)} on {builder}, over a quarter of "
            "KILN_BUILD_TIMEOUT"
        )
    if not builder.gpu and builder.memory and memory > builder.memory:
        return f"calibrating needs {size(memory)}, and the builder has {size(builder.memory)}"
    return ""


def _inability(toolchain: Toolchain, settings: Settings) -> str:
    if not toolchain.quality:
        return "the builder lacks modelkiln's `quality` extra"
    return "" if settings.quality else "KILN_QUALITY is false"


def declined_because(spec: BuildSpec, settings: Settings) -> str | None:
    """How the user asked for plain weights in a format that can be calibrated, if they did."""
    if spec.quantization not in Calibrated.quantizations or spec.calibrate:
        return None
    if spec.calibrate is False:
        return 'the manifest has "calibrate": false'
    return "KILN_CALIBRATION is off" if settings.calibration == "off" else None


def choose(
    spec: BuildSpec,
    converter: Converter,
    toolchain: Toolchain,
    settings: Settings,
    is_stored: Callable[[Method], bool],
) -> Choice:
    """Weights that are stored cost nothing, so a weaker builder does not replace them."""
    efforts = [Calibrated(spec.calibration_text, effort) for effort in ("full", "light")]
    if spec.calibrate and not toolchain.quality:
        raise InputError(
            "calibrate needs torch. Install modelkiln's `quality` extra where builds run."
        )
    if spec.quantization not in Calibrated.quantizations:
        return Choice(Plain())
    if declined := declined_because(spec, settings):
        return Choice(Plain(), declined)
    if not converter.offers(efforts[0]):
        return Choice(Plain(), "only mlc-llm converts this model")

    decoder, builder = families.describe(converter.source.config), Builder.of(settings)
    wanted = {most_effort(efforts[0], decoder, builder, settings), "light"}
    unable = "" if spec.calibrate else _inability(toolchain, settings)
    for method in efforts:
        obstacle = unable or _obstacle(method, decoder, builder, settings)
        insisted = spec.calibrate and method is efforts[-1]
        if (method.effort in wanted and not obstacle) or insisted or is_stored(method):
            return Choice(method, None, builder.seconds(method, decoder), builder.gpu)
    return Choice(Plain(), obstacle)


def require_calibration_kept(
    spec: BuildSpec, weights: Weights, served: Entry | None, settings: Settings
) -> None:
    """Refuses plain weights in place of calibrated ones, unless the user asked for them."""
    unasked = weights.plain_because and not declined_because(spec, settings)
    if unasked and served and served.weights.calibrated:
        raise InputError(
            f"Calibrated weights are served, and the new ones would be {weights}. The served "
            'version stays. Mend that, or set "calibrate" to true to insist, or to false for plain '
            "weights."
        )
