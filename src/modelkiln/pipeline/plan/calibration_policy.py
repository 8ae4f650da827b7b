"""Chooses a build's quantization method, from what calibrating would cost its builder."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ByteSize, TypeAdapter

from modelkiln import families
from modelkiln._util.gpu import find_gpu
from modelkiln._util.machine import usable_memory
from modelkiln._util.text import duration, size
from modelkiln.backends.base import Converter
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.families import Transformer
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.names import CALIBRATED_QUANTIZATIONS
from modelkiln.quantization import METHODS, Method, Plain
from modelkiln.quantization.calibrated import cost
from modelkiln.settings import Settings
from modelkiln.store.records import Entry, Weights

PLANNED_SHARE = 0.25
"""The share of a build's time limit that calibrating may be expected to take."""
ALLOWED_SHARE = 0.6
"""The share that calibrating may really take, before the build gives it up."""
_SMALL = 1e14
"""The operations up to which full effort is worth a CPU's time."""


@dataclass(frozen=True)
class Builder:
    """The machine that would calibrate."""

    cores: int
    gpu: bool
    memory: int | None = None
    """Its bytes of memory. None is no limit, as for a pod that is sized from its model."""
    timeout: float = math.inf
    """The seconds that a build may take there."""
    has_torch: bool = True

    @classmethod
    def unlimited(cls, settings: Settings) -> "Builder":
        """This machine outside any build, where neither time nor memory rules a method out."""
        return cls(settings.thread_count, find_gpu() is not None)

    @classmethod
    def of(cls, toolchain: Toolchain, settings: Settings) -> "Builder":
        """The default builder: a pod if there is a worker image, and otherwise this machine."""
        timeout, has_torch = settings.build_timeout, toolchain.quality
        if not settings.worker_image:
            gpu = find_gpu() is not None
            return cls(settings.thread_count, gpu, usable_memory(), timeout, has_torch)
        given = settings.pod_memory
        memory = TypeAdapter(ByteSize).validate_python(f"{given}B") if given else None
        return cls(settings.pod_cpus, settings.gpus > 0, memory, timeout, has_torch)

    def seconds(self, method: Method, transformer: Transformer) -> float:
        """An estimate of how long a method calibrates here."""
        return method.work(transformer) / (
            cost.GPU_SPEED if self.gpu else self.cores * cost.CORE_SPEED
        )

    def wants(self, method: Method, transformer: Transformer, settings: Settings) -> bool:
        """Whether a method's effort is within KILN_CALIBRATION, or under `auto` is worth it."""
        if method.effort == "light" or settings.calibration in ("light", "full"):
            return method.effort in ("light", settings.calibration)
        return self.gpu or method.work(transformer) <= _SMALL

    def obstacle(self, method: Method, transformer: Transformer) -> str | None:
        """Why this builder cannot afford a method, or None if it can."""
        seconds, memory = self.seconds(method, transformer), method.memory(transformer)
        if seconds > PLANNED_SHARE * self.timeout:
            where = "a GPU" if self.gpu else f"{self.cores} CPU core{'s' if self.cores > 1 else ''}"
            return (
                f"calibrating would take about {duration(seconds)} on {where}, over a quarter of "
                "KILN_BUILD_TIMEOUT"
            )
        if not self.gpu and self.memory and memory > self.memory:
            return f"calibrating needs {size(memory)}, and the builder has {size(self.memory)}"
        return None


@dataclass(frozen=True)
class Choice:
    """A build's quantization method."""

    method: Method
    plain_because: str | None = None
    seconds: float | None = None
    """An estimate of how long calibrating takes."""
    on_gpu: bool = False
    """Whether calibrating takes the GPU's memory, so that a pod need not ask for it."""


def _candidates(calibration_text: Path | None) -> list[Method]:
    """Every method in each of its variants, the best first."""
    return [method for kind in METHODS for method in kind.variants(calibration_text)]


def _inability(spec: BuildSpec, builder: Builder, settings: Settings) -> str | None:
    if not builder.has_torch:
        return "the builder lacks modelkiln's `quality` extra"
    return None if settings.quality or spec.calibrate else "KILN_QUALITY is false"


def declined_because(spec: BuildSpec, settings: Settings) -> str | None:
    """How the user asked for plain weights in a format that can be calibrated, if they did."""
    if spec.quantization not in CALIBRATED_QUANTIZATIONS or spec.wants_calibration(settings):
        return None
    if spec.calibrate is False:
        return 'the manifest has "calibrate": false'
    return "KILN_CALIBRATION is off"


def choose(
    spec: BuildSpec,
    converter: Converter,
    builder: Builder,
    is_stored: Callable[[Method], bool] = lambda _: False,
) -> Choice:
    """The best method that the builder can afford, or whose weights are stored already.

    Stored weights cost nothing, so a weaker builder does not replace them.
    """
    if spec.calibrate and not builder.has_torch:
        raise InputError(
            "calibrate needs torch. Install modelkiln's `quality` extra where builds run."
        )
    if families.task_of(converter.source.config) != "chat":
        return Choice(Plain())
    settings, plain_because = converter.settings, None
    for candidate in _candidates(spec.calibration_text):
        method = candidate.within(converter.budget)
        if not method.effort and converter.offers(method):
            return Choice(method, plain_because)
        if not method.effort or spec.quantization not in method.quantizations:
            continue
        if plain_because := declined_because(spec, settings):
            continue
        if not converter.offers(method):
            plain_because = f"only {converter.name} converts this model"
            continue
        transformer = families.describe(converter.source.config)
        plain_because = _inability(spec, builder, settings) or builder.obstacle(method, transformer)
        affordable = builder.wants(method, transformer, settings) and not plain_because
        if affordable or is_insisted_on(spec, method) or is_stored(method):
            return Choice(method, None, builder.seconds(method, transformer), builder.gpu)
    raise InputError(f"{converter.name} has no method for {spec.quantization}. Choose another.")


def is_insisted_on(spec: BuildSpec, method: Method) -> bool:
    """Whether this is the least calibration of a task that insists. No time limit applies."""
    return bool(spec.calibrate) and method.effort == "light"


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
