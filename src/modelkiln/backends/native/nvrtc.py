"""NVIDIA's run-time compiler, from its wheels. It needs no driver, toolkit or GPU."""

import ctypes
from functools import cache
from importlib import metadata
from pathlib import Path

from modelkiln.errors import KilnError

_WHEELS = ("nvrtc", "runtime", "nvcc", "cccl")
OLDEST_GPU = 75
"""Our tensor core kernel and the q4f16_ft layout both start with Turing."""


def _folder(wheel: str) -> Path:
    distribution = metadata.distribution(f"nvidia-cuda-{wheel}-cu12")
    return Path(str(distribution.locate_file(f"nvidia/cuda_{wheel}")))


def version() -> str | None:
    try:
        return [metadata.version(f"nvidia-cuda-{wheel}-cu12") for wheel in _WHEELS][0]  # noqa: RUF015
    except metadata.PackageNotFoundError:
        return None


@cache
def _library() -> ctypes.CDLL:
    folder = _folder("nvrtc") / "lib"
    for builtins in folder.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))  # NVRTC opens it by name, which finds it once it is loaded
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def supported_gpus() -> list[int]:
    count = ctypes.c_int()
    _library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    gpus = (ctypes.c_int * count.value)()
    _library().nvrtcGetSupportedArchs(gpus)
    return [sm for sm in gpus if sm >= OLDEST_GPU]


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    length = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(length))
    data = ctypes.create_string_buffer(length.value)
    getattr(_library(), f"nvrtcGet{what}")(program, data)
    return data.raw


def compile_cubin(source: bytes, sm: int) -> bytes:
    nvrtc, program = _library(), ctypes.c_void_p()
    includes = [f"-I{_folder(wheel) / 'include'}" for wheel in _WHEELS[1:]]
    options = [f"--gpu-architecture=sm_{sm}", "--std=c++17", "-default-device", *includes]
    array = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), array):
            log = _fetch(program, "ProgramLog").decode(errors="replace")
            raise KilnError(f"NVRTC could not compile for sm_{sm}: {log[:1500]}")
        return _fetch(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
