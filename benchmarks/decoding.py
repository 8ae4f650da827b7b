"""Speed: on the CPU against llama.cpp, and on a GPU against its memory's bandwidth."""

import json
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.llama_cpp import PEER, q4_0
from benchmarks.measure import downloaded, row
from modelkiln._util.gpu import find_gpu
from modelkiln.backends.native.compiler import compile_library
from modelkiln.kit import timing
from modelkiln.runtime.engine.model import Model
from modelkiln.settings import load_settings
from modelkiln.targets import Target, host_cpu, target_for
from modelkiln.weights.formats import QUANTIZATIONS, stored_tensors
from support.models import converted

THREADS = load_settings().thread_count
PREFILLED, PROMPT, DECODED = 256, 32, 64
_ROUNDS = 7
_REST = 0.5
"""Seconds, in which the threads of the one that ran before stop spinning."""


def _load(size: str, quantization: str, target: Target, folder: Path) -> tuple[Model, int]:
    """Also the bytes of the weights."""
    design = converted(downloaded(size), quantization, folder)
    compile_library(design, target, folder / "library.so", THREADS)
    model = Model(folder, folder / "library.so", threads=THREADS, gpu=bool(target.sm))
    return model, sum(t.loaded_bytes for t in stored_tensors(design.decoder, quantization))


def _seconds(model: Model) -> list[float]:
    """To prefill and to decode, as `peer` takes them."""
    start = time.perf_counter()
    model.prefill(range(100, 100 + PREFILLED))
    prefilling = time.perf_counter() - start
    model.remove_sequence()
    model.prefill(range(100, 100 + PROMPT))
    start = time.perf_counter()
    for token in range(DECODED):
        model.decode(200 + token)
    decoding = time.perf_counter() - start
    model.remove_sequence()
    return [prefilling, decoding]


def _in_turns(models: list[Model], gguf: Path) -> np.ndarray:
    """The median seconds of llama.cpp and of each model. Taking turns evens out the machine."""
    command = [*PEER, "time", gguf, *map(str, (THREADS, PREFILLED, PROMPT, DECODED))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, bufsize=1) as peer:

        def theirs() -> list[float]:
            peer.stdin.write("\n")
            return json.loads(peer.stdout.readline())

        def rested(turn: Callable[[], list[float]]) -> list[float]:
            time.sleep(_REST)
            return turn()

        turns = [theirs, *(partial(_seconds, model) for model in models)]
        return np.median([list(map(rested, turns)) for _ in range(_ROUNDS)], axis=0)


def on_the_cpu(scratch: Path) -> None:
    formats = ("q4f16_1", "q4f16_ft")
    for size in ("360M", "1.7B"):
        models = [_load(size, q, Target(host_cpu()), scratch / size / q)[0] for q in formats]
        theirs, *ours = _in_turns(models, q4_0(size, scratch))
        for n, (work, tokens) in enumerate([("Prefill", PREFILLED), ("Decode", DECODED)]):
            for quantization, seconds in zip(formats, ours, strict=True):
                row(
                    f"{work} {size} on the CPU, {quantization}",
                    f"{tokens / seconds[n]:.1f} tokens a second",
                    f"llama.cpp, Q4_0: {tokens / theirs[n]:.1f}",
                    f"{seconds[n] / theirs[n]:.3g}",
                )


def on_a_gpu(scratch: Path) -> None:
    if (gpu := find_gpu()) is None:
        row("Decode 1.7B on a GPU", "not run: there is no GPU", "", "")
        return
    for quantization in QUANTIZATIONS:
        model, weights = _load("1.7B", quantization, target_for(gpu.sm), scratch / quantization)
        seconds = min(_seconds(model)[1] for _ in range(3)) / DECODED
        limit = weights / timing.bandwidth(scratch / quantization / "library.so")
        row(
            f"Decode 1.7B on sm{gpu.sm}, {quantization}",
            f"{seconds * 1e3:.2f} ms a token",
            f"reading its weights once: {limit * 1e3:.2f} ms",
            f"{seconds / limit:.3g}",
        )
