"""NVIDIA's run-time compilers, from their wheels. They need no driver, toolkit or GPU."""

import ctypes
import re
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

from modelkiln._util.machine import installed_version
from modelkiln.errors import KilnError
from modelkiln.targets import Target

OLDEST_GPU = 75
"""Our tensor core kernels and the q4f16_ft layout both start with Turing."""
KERNELS = Path(__file__).with_name("kernels")
_USAGE = re.compile(
    r"properties for (\w+)\n.* (\d+) bytes spill stores.*\n.*Used (\d+) registers"
    r"(?:.* (\d+) bytes smem)?"
)


@dataclass(frozen=True)
class Usage:
    registers: int
    """The registers of each thread."""
    shared_bytes: int
    spilled_bytes: int


def _path(wheel: str, inside: str) -> Path:
    return Path(str(metadata.distribution(wheel).locate_file(f"nvidia/{inside}")))


@dataclass
class Nvrtc:
    wheel: str
    library: str
    headers: dict[str, str]
    """Each wheel of CUDA headers, and its folder of them."""

    def version(self) -> str | None:
        """NVRTC's version, or None unless all of its wheels are installed."""
        return installed_version(self.wheel) if all(map(installed_version, self.headers)) else None

    @cached_property
    def _api(self) -> ctypes.CDLL:
        path = _path(self.wheel, self.library)
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))  # NVRTC opens it by name, which finds it once it is loaded
        return ctypes.CDLL(str(path))

    def gpus(self) -> list[int]:
        if not self.version():
            return []
        count = ctypes.c_int()
        self._api.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        gpus = (ctypes.c_int * count.value)()
        self._api.nvrtcGetSupportedArchs(gpus)
        return [sm for sm in gpus if sm >= OLDEST_GPU]

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        length = ctypes.c_size_t()
        getattr(self._api, f"nvrtcGet{what}Size")(program, ctypes.byref(length))
        data = ctypes.create_string_buffer(length.value)
        getattr(self._api, f"nvrtcGet{what}")(program, data)
        return data.raw

    def compile(self, source: bytes, sm: int) -> tuple[bytes, dict[str, Usage]]:
        """The cubin, and what each of its kernels uses."""
        api, program = self._api, ctypes.c_void_p()
        includes = [f"-I{_path(wheel, inside)}" for wheel, inside in self.headers.items()]
        includes.append(f"-I{KERNELS}")
        options = [f"--gpu-architecture=sm_{sm}", "--std=c++17", "-default-device", *includes]
        options += ["--disable-warnings", "--ptxas-options=--verbose"]
        array = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        api.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
        try:
            failed = api.nvrtcCompileProgram(program, len(options), array)
            log = self._fetch(program, "ProgramLog").decode(errors="replace")
            if failed:
                raise KilnError(f"NVRTC could not compile for sm_{sm}: {log[:1500]}")
            usages = {
                name: Usage(int(registers), int(shared or 0), int(spilled))
                for name, spilled, registers, shared in _USAGE.findall(log)
            }
            return self._fetch(program, "CUBIN"), usages
        finally:
            api.nvrtcDestroyProgram(ctypes.byref(program))


BY_MAJOR = {
    12: Nvrtc(
        "nvidia-cuda-nvrtc-cu12",
        "cuda_nvrtc/lib/libnvrtc.so.12",
        {
            f"nvidia-cuda-{part}-cu12": f"cuda_{part}/include"
            for part in ("runtime", "nvcc", "cccl")
        },
    ),
    13: Nvrtc(
        "nvidia-cuda-nvrtc",
        "cu13/lib/libnvrtc.so.13",
        {
            "nvidia-cuda-runtime": "cu13/include",
            "nvidia-cuda-crt": "cu13/include",
            "nvidia-cuda-cccl": "cu13/include/cccl",
        },
    ),
}


def _spilling(usages: dict[str, Usage]) -> dict[str, int]:
    return {name: usage.spilled_bytes for name, usage in usages.items() if usage.spilled_bytes}


def compile_unspilled(source: bytes, target: Target) -> tuple[bytes, dict[str, Usage]]:
    """Compiles a cubin, again with looser launch bounds if it spills, and refuses a spill."""
    nvrtc, sm = BY_MAJOR[(target.cuda or 0) // 10], target.sm or 0
    cubin, usages = nvrtc.compile(source, sm)
    if names := "|".join(_spilling(usages)).encode():
        bounds = rb"(__launch_bounds__\(\d+)(?:, \d+)?(?=\) (?:%s)\()" % names
        cubin, usages = nvrtc.compile(re.sub(bounds, rb"\1, 1", source), sm)
    for name, spilled in _spilling(usages).items():
        raise KilnError(
            f"On {target}, {name} would spill {spilled} bytes of registers to memory, which is "
            "slow. Report this model's config.json, and use the mlc compiler."
        )
    return cubin, usages


def compile_cubin(source: bytes, target: Target) -> bytes:
    return compile_unspilled(source, target)[0]
