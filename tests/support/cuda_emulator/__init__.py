"""Runs a real CUDA library without a GPU.

The library's host code, TVM's CUDA runtime and the KV cache are the real ones. Only the kernels
differ: the source from which their cubins were made is built again, for the CPU. So this shows
that the kernels and their launches compute the right thing. It says nothing about NVIDIA's
compiler, a real device's memory ordering, or speed.
"""

import re
import subprocess
from pathlib import Path

from modelkiln.backends.native import library
from modelkiln.backends.native.graph import Graph
from modelkiln.targets import Target
from support import THREADS

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-w", f"-I{HERE}"]
KERNEL = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\((\d+)\) )?(\w+)\(')


def build_driver(folder):
    """Returns the environment in which a process finds the emulated device."""
    versions = folder / "versions"
    versions.write_text("libcudart.so.13 { global: *; };")
    driver = folder / "libcudart.so.13"
    linking = [f"-Wl,--version-script={versions}", f"-Wl,-soname,{driver.name}"]
    options = ["-O2", "-U_FORTIFY_SOURCE"]  # which forbids jumping between stacks
    subprocess.run([*COMPILE, *options, HERE / "driver.cpp", *linking, "-o", driver], check=True)
    (folder / "libcuda.so.1").symlink_to(driver)
    return {"LD_LIBRARY_PATH": str(folder)}


def build_library(design, target, driver_folder, output):
    """Writes the real library. Returns the environment in which its kernels can be emulated."""
    target = Target.parse(target)
    device = library.tvm_target(target)
    executable = library.lower(Graph(design, device).module(), device)
    library.export(executable, target, output, THREADS)
    sources = library.cuda_sources(executable)
    return _build_kernels(sources, driver_folder, output.with_name("kernels.so"))


def _build_kernels(sources, driver_folder, output):
    text = "".join(source[KERNEL.search(source).start() :] for source in map(bytes.decode, sources))
    text = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 static", text)
    entries = {f"ENTRY({name}, {threads or 1024})\n" for threads, name in KERNEL.findall(text)}
    source = output.with_suffix(".cpp")
    source.write_text(f'#include "device.h"\n{text}\n{"".join(sorted(entries))}')
    checks = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
    driver = driver_folder / "libcudart.so.13"
    subprocess.run([*COMPILE, "-O0", *checks, source, driver, "-o", output], check=True)
    return {"EMULATED_KERNELS": str(output)}
