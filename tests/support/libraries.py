"""Compiling takes ten seconds or more, so a test run makes each library once and shares it."""

import fcntl
import hashlib
import shutil
import threading
from contextlib import nullcontext
from unittest.mock import patch

from modelkiln.backends.native import compiler
from modelkiln.settings import load_settings
from support import THREADS, cuda_emulator

_one_at_a_time = threading.Lock()


def shared_library(design, target, output, build=compiler.compile_library):
    """It is known by the design's repr, which cannot share a fault with the product's keys.

    A CUDA library can be run on the emulated GPU.
    """
    name = hashlib.sha256(repr((design, target)).encode()).hexdigest()
    kept = load_settings().cache / "libraries" / f"{name}.so"
    kept.parent.mkdir(parents=True, exist_ok=True)
    with _one_at_a_time, kept.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not kept.exists():
            with cuda_emulator.emulating() if target.sm else nullcontext():
                build(design, target, kept.with_suffix(".new"), THREADS)
            kept.with_suffix(".new").rename(kept)
    return shutil.copyfile(kept, output)


def in_this_process():
    """Builds take shared libraries and run them here, which saves importing TVM for each."""

    def call_here(call, *_):
        return shared_library(*call.args[:3]) if call.func is compiler.compile_library else call()

    return patch.object(compiler, "isolated", call_here)
