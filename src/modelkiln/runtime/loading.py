"""What it takes to load apache-tvm and its libraries on this machine."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata

from modelkiln._util.gpu import Gpu, misfit
from modelkiln.errors import InputError
from modelkiln.targets import Target

_TVM_CUDA = 130


def obstacle(target: Target, gpu: Gpu | None) -> str | None:
    """Why apache-tvm cannot run a library for `target` here, or None if it can."""
    if reason := misfit(target, gpu):
        return reason
    if target.sm and gpu and gpu.cuda < _TVM_CUDA:
        return f"apache-tvm's wheel needs a driver for CUDA 13, and this one has {gpu.cuda / 10}"
    return None


def load_cuda_runtime() -> None:
    """TVM looks for libcudart as it is imported. Without a toolkit, NVIDIA's wheel provides it."""
    try:
        ctypes.CDLL("libcudart.so.13")
    except OSError:
        with suppress(metadata.PackageNotFoundError, OSError):
            wheel = metadata.distribution("nvidia-cuda-runtime")
            ctypes.CDLL(str(wheel.locate_file("nvidia/cu13/lib/libcudart.so.13")))


@contextmanager
def importing_tvm() -> Iterator[None]:
    """TVM imports torch if it can, which costs seconds and hundreds of megabytes for nothing."""
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs TVM ({error}). Install modelkiln with its `build` extra, or run "
            "`make setup`."
        ) from error
    finally:
        if hide_torch:
            del sys.modules["torch"]
