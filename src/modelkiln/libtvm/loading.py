"""Finds and loads TVM's runtime: 5 MB of apache-tvm's wheel, without the `tvm` package."""

import ctypes
import struct
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from modelkiln._util.gpu import Gpu
from modelkiln.errors import InputError
from modelkiln.libtvm import ffi

SERVE_EXTRA = "In modelkiln's folder, run `pip install '.[serve]'`"
FFI = "tvm_ffi/lib/libtvm_ffi.so"
RUNTIME = "tvm/lib/libtvm_runtime.so"
CUDA_BACKEND = "tvm/lib/libtvm_runtime_cuda.so"
CUDART = {12: "nvidia/cuda_runtime/lib/libcudart.so.12", 13: "nvidia/cu13/lib/libcudart.so.13"}
_CLOSE_ON_EXEC = 1


def find(name: str, folders: Sequence[str] = ()) -> Path | None:
    """A wheel's file, in the first of `folders` that has it. By default those of the packages."""
    paths = (Path(folder, name) for folder in folders or sys.path if folder)
    return next((path for path in paths if path.is_file()), None)


def require(name: str) -> Path:
    if path := find(name):
        return path
    raise InputError(f"This needs TVM's runtime, and {name} is not installed. {SERVE_EXTRA}.")


def _open(path: Path | str, mode: int = ctypes.RTLD_LOCAL) -> None:
    try:
        ctypes.CDLL(str(path), mode)
    except OSError as error:
        raise InputError(
            f"TVM's runtime does not load: {error}. {SERVE_EXTRA} in a new virtual environment."
        ) from None


@cache
def load_runtime() -> None:
    for name in (FFI, RUNTIME):
        _open(require(name), ctypes.RTLD_GLOBAL)


def load_cuda(gpu: Gpu) -> None:
    """Load TVM's CUDA backend, with the newest CUDA runtime that the driver supports."""
    load_runtime()
    if ffi.find("device_api.cuda"):
        return
    major, backend = 13 if gpu.cuda >= 130 else 12, require(CUDA_BACKEND)
    try:
        ctypes.CDLL(Path(CUDART[major]).name)  # the system's comes first: JetPack has its own
    except OSError:
        _open(require(CUDART[major]))
    _open(backend if major == 13 else _in_memory(for_cuda_12(backend.read_bytes())))


def for_cuda_12(backend: bytes) -> bytes:
    """TVM's CUDA backend, asking for libcudart.so.12 where it asked for libcudart.so.13.

    CUDA 12.6 declares each of the 32 functions that it calls as 13 does. cudaGetDeviceProperties
    has another struct there, but nothing here leads TVM to call it. One string names both the file
    and its symbols' version, which also has a hash.
    """
    old, new = b"libcudart.so.13", b"libcudart.so.12"
    for before, after in ((b"\0%s\0" % old, b"\0%s\0" % new), (_elf_hash(old), _elf_hash(new))):
        if backend.count(before) != 1:
            raise InputError(
                "This build of TVM cannot be turned to CUDA 12. Update the driver to 580 or "
                f"later, or use modelkiln's own TVM. {SERVE_EXTRA}."
            )
        backend = backend.replace(before, after)
    return backend


def _elf_hash(name: bytes) -> bytes:
    value = 0
    for byte in name:
        value = (value << 4) + byte
        value = (value ^ (value >> 24 & 0xF0)) & 0x0FFFFFFF
    return struct.pack("<I", value)


def _in_memory(data: bytes) -> str:
    """A path for `data` that needs no writable folder. conda's Python lacks os.memfd_create."""
    descriptor = ctypes.CDLL(None).memfd_create(b"libtvm_runtime_cuda.so", _CLOSE_ON_EXEC)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
    return f"/proc/self/fd/{descriptor}"
