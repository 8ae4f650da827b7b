"""This machine's GPU, and whether a target fits the machine."""

import ctypes
from dataclasses import dataclass

from modelkiln.targets import Target, host_cpu

_TEGRA = {53, 62, 72, 87, 88, 101, 110}
"""Orin is 87. Thor is 110, and was 101 before CUDA 13."""


@dataclass(frozen=True)
class Gpu:
    sm: int
    cuda: int
    """The newest CUDA version that the driver supports, as in a target: 126 is 12.6."""


def find_gpu() -> Gpu | None:
    """The first CUDA device, as the driver describes it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    major, minor, version = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    capability_major, capability_minor = 75, 76
    if (
        driver.cuInit(0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), capability_major, 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), capability_minor, 0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    ):
        return None
    cuda = version.value // 1000 * 10 + version.value % 1000 // 10
    return Gpu(sm=major.value * 10 + minor.value, cuda=cuda)


def device_name(target: Target) -> str:
    """What a library for `target` runs on here."""
    gpu = find_gpu() if target.sm else None
    return f"GPU sm{gpu.sm}" if gpu else f"CPU {target.cpu}"


def misfit(target: Target, gpu: Gpu | None) -> str | None:
    """Why this machine cannot run a library for `target`, or None if it can."""
    if target.cpu != host_cpu():
        return f"it is for an {target.cpu} CPU, and this one is {host_cpu()}"
    if target.cuda is None or target.sm is None:
        return None
    if gpu is None:
        return "it needs an NVIDIA GPU, and none was found"
    if not runs_on(target.sm, gpu.sm):
        return f"it is for an sm{target.sm} GPU, and this one is sm{gpu.sm}"
    if target.cuda // 10 > gpu.cuda // 10:
        return f"it needs CUDA {target.cuda / 10}, and the driver has {gpu.cuda / 10}"
    return None


def runs_on(code: int, device: int) -> bool:
    """Machine code runs on later GPUs of its own generation, except to or from Jetson's."""
    if {code, device} & _TEGRA:
        return code == device
    return code // 10 == device // 10 and code <= device
