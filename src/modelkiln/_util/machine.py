"""What this machine offers: cores, disk and a GPU."""

import ctypes
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from modelkiln._util.text import size
from modelkiln.errors import KilnError
from modelkiln.settings import load_settings
from modelkiln.targets import Target, host_cpu


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The container's CPU limit in whole cores, under cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
        except (OSError, ValueError):
            continue
        return math.ceil(int(quota) / int(period)) if quota.isdigit() else None
    return None


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0))
    return load_settings().threads or min(cores, cpu_quota() or cores)


def require_disk(path: Path, needed: int, advice: str) -> None:
    folder = next(p for p in (path.absolute(), *path.absolute().parents) if p.exists())
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise KilnError(f"{path} needs {size(needed)} of disk, and has {size(free)} free. {advice}")


@contextmanager
def scratch_folder(needed: int = 0) -> Iterator[Path]:
    """A new folder under KILN_SCRATCH with room for `needed` bytes, removed afterwards."""
    root = (load_settings().scratch or Path(tempfile.gettempdir())).absolute()
    require_disk(root, needed, "Free some, or point KILN_SCRATCH at a larger disk.")
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="kiln-", dir=root, ignore_cleanup_errors=True) as name:
        yield Path(name)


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
    if {code, device} & {53, 62, 72, 87}:
        return code == device
    return code // 10 == device // 10 and code <= device
