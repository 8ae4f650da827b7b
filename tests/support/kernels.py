"""Runs kernels by themselves, on the CPU or the emulated GPU."""

import os
import pickle
import subprocess
import sys

from modelkiln.backends.native import library
from modelkiln.targets import Target
from support import THREADS, cuda_emulator
from support.libraries import for_emulator

_CALL = """
import pathlib, pickle, sys, numpy
from modelkiln.runtime.engine.vm import Vm, to_numpy
vm, calls = Vm(pathlib.Path(sys.argv[1]), gpu="sm" in sys.argv[2], threads=2), []
for name, given in pickle.load(sys.stdin.buffer):
    made = {n: vm.tensor(a, str(a.dtype)) for n, a in enumerate(given) if hasattr(a, "dtype")}
    vm[name](*(made.get(n, a) for n, a in enumerate(given)))
    calls.append(list(map(to_numpy, made.values())))
pickle.dump(calls, sys.stdout.buffer)
"""


def run_kernel(make, target_name, folder, calls):
    """Each call is its arguments. Returns each one's arrays, as the kernel left them.

    A GPU's launches are logged in `folder`/log.
    """
    return run_kernels({"kernel": make}, target_name, folder, [("kernel", c) for c in calls])


def run_kernels(makers, target_name, folder, calls):
    """The same for several kernels by name. Each call is a name and its arguments."""
    target, path = Target.parse(target_name), folder / "kernel.so"
    with for_emulator(target):
        library.build_kernels(makers, target, path, THREADS)
    driver = cuda_emulator.build_driver(folder / "driver", 126) if target.sm else {}
    done = subprocess.run(
        [sys.executable, "-c", _CALL, path, target_name],
        input=pickle.dumps(calls),
        env=os.environ | driver | {"EMULATED_LOG": str(folder / "log")},
        stdout=subprocess.PIPE,
        check=True,
    )
    return pickle.loads(done.stdout)
