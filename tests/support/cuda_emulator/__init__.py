"""Runs a real CUDA library without a GPU.

The library's host code, TVM's CUDA runtime and the KV cache are the real ones. Only the kernels
differ: the source from which their cubins were made is built again, for the CPU. So this shows
that the kernels and their launches compute the right thing. It says nothing about NVIDIA's
compiler, a real device's memory ordering, or speed.
"""

import os
import re
import shutil
import struct
import subprocess
import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from modelkiln.backends.native.cuda import nvrtc
from modelkiln.settings import load_settings
from modelkiln.targets import host_cpu
from support import tool

HERE = Path(__file__).parent
OPTIONS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-w", f"-I{HERE}"]
OPTIONS.append(f"-I{nvrtc.KERNELS}")  # after the twin of its primitives
if host_cpu() == "x86_64":
    OPTIONS.append("-mf16c")  # without which each use of a half is a call
CHECKS = ["-Og", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
COUNTING = [
    "-O0",
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
]
"""In the place of CHECKS, these make each launch log the bytes that it moves."""
KERNEL = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\((\d+)[\d, ]*\) )?(\w+)\(')


def kernels_folder():
    """A test run's emulated kernels, each as source and as a library."""
    folder = load_settings().cache / "emulated"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def build_driver(folder, cuda=130, sm=80):
    """Returns the environment in which a process finds the emulated device.

    As with a real driver, only the libcudart of its own major version works. A test run compiles
    each driver once, and copies it into `folder`.
    """
    code = zlib.crc32((HERE / "driver.cpp").read_bytes() + (HERE / "scheduler.h").read_bytes())
    cudart, kept = f"libcudart.so.{cuda // 10}", kernels_folder() / f"driver-{code}-{cuda}-{sm}.so"
    folder.mkdir(parents=True, exist_ok=True)
    if not kept.exists():
        versions = folder / "versions"
        versions.write_text(f"{cudart} {{ global: cuda*; }};")
        options = [f"-DCUDA_VERSION={cuda // 10 * 1000 + cuda % 10 * 10}", f"-DSM={sm}"]
        options += ["-O2", "-fno-semantic-interposition"]
        options += ["-U_FORTIFY_SOURCE"]  # which forbids jumping between stacks
        options += [f"-Wl,--version-script={versions}", "-Wl,-soname,libcuda.so.1"]
        _compile(HERE / "driver.cpp", options, kept)
    shutil.copy(kept, folder / "libcuda.so.1")
    (folder / cudart).symlink_to("libcuda.so.1")
    return {"LD_LIBRARY_PATH": str(folder), "EMULATED_KERNELS": str(kernels_folder())}


def _compile(source, options, output):
    """`output` appears whole, since another process may be looking for it."""
    fresh = output.with_suffix(f".{os.getpid()}")
    subprocess.run([tool("g++"), *OPTIONS, *options, source, "-o", fresh], check=True)
    fresh.rename(output)


def _source_of(cubin):
    (sections,) = struct.unpack_from("<Q", cubin, 40)
    return kernels_folder() / f"{zlib.adler32(cubin[:sections])}.cpp"


def sources_of(library):
    data = library.read_bytes()
    return [_source_of(data[found.start() :]) for found in re.finditer(b"\x7fELF", data)][1:]


@contextmanager
def emulating():
    """Each cubin that this process compiles can then be run on the emulated device."""
    real = nvrtc.compile_cubin

    def compile_both(source, target):
        cubin = real(source, target)
        path = _source_of(cubin)
        path.write_text(_for_the_host(source.decode()))
        build_kernels(path)
        return cubin

    with patch.object(nvrtc, "compile_cubin", compile_both):
        yield


def _for_the_host(source):
    ours = re.findall(r"^(?:#include <\w+\.cuh>|namespace kiln ).*\n", source, re.MULTILINE)
    text = "".join(ours) + source[KERNEL.search(source).start() :]
    text = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 static", text)
    entries = {f"ENTRY({name}, {threads or 1024})\n" for threads, name in KERNEL.findall(text)}
    return f'#include "device.h"\n{text}\n{"".join(sorted(entries))}'


def build_kernels(source, checks=CHECKS):
    _compile(source, checks, source.with_suffix(".so"))
