"""Speed: on the CPU against llama.cpp, and on a GPU against its memory's bandwidth."""

import json
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.llama_cpp import PEER, any_q4_0, q4_0
from benchmarks.measure import downloaded, row
from modelkiln._util.gpu import find_gpu
from modelkiln.backends.native.compiler import compile_library
from modelkiln.kit import timing
from modelkiln.kit.models import write_source
from modelkiln.runtime.engine.model import Model
from modelkiln.settings import load_settings
from modelkiln.targets import Target, host_cpu, target_for
from modelkiln.weights.formats import QUANTIZATIONS, stored_tensors
from support import DATA
from support.models import converted

THREADS = load_settings().thread_count
PREFILLED, PROMPT, DECODED = 256, 32, 64
Turn = Callable[[], list[float]]
_ROUNDS = 7
_REST = 0.5
"""Seconds, in which the threads of the one that ran before stop spinning."""


def _load(source: Path, quantization: str, target: Target, folder: Path) -> tuple[Model, int]:
    """Also the bytes of the weights."""
    design = converted(source, quantization, folder)
    compile_library(design, target, folder / "library.so", THREADS)
    model = Model(folder, folder / "library.so", threads=THREADS, gpu=bool(target.sm))
    return model, sum(t.loaded_bytes for t in stored_tensors(design.transformer, quantization))


def seconds_of(model: Model, adapter: str | None = None) -> list[float]:
    """To prefill and to decode, as `peer` takes them."""
    start = time.perf_counter()
    model.prefill(range(100, 100 + PREFILLED), 0, adapter)
    prefilling = time.perf_counter() - start
    model.remove_sequence()
    model.prefill(range(100, 100 + PROMPT), 0, adapter)
    start = time.perf_counter()
    for token in range(DECODED):
        model.decode(200 + token, 0, adapter)
    decoding = time.perf_counter() - start
    model.remove_sequence()
    return [prefilling, decoding]


@contextmanager
def peer(gguf: Path, *lora: Path) -> Iterator[Turn]:
    """llama.cpp, as a call that gives what `seconds_of` gives."""
    command = [*PEER, "time", gguf, *map(str, (THREADS, PREFILLED, PROMPT, DECODED)), *lora]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    if lora:  # it says of each tensor where it put it
        pipes["stderr"] = subprocess.DEVNULL
    with subprocess.Popen(command, **pipes, text=True, bufsize=1) as running:

        def turn() -> list[float]:
            running.stdin.write("\n")
            return json.loads(running.stdout.readline())

        yield turn


def in_turns(turns: list[Turn], rounds: int = _ROUNDS) -> np.ndarray:
    """The seconds of each, by round. Taking turns evens out the machine."""

    def rested(turn: Turn) -> list[float]:
        time.sleep(_REST)
        return turn()

    return np.array([list(map(rested, turns)) for _ in range(rounds)])


def _compare(name: str, source: Path, gguf: Path, scratch: Path) -> None:
    formats = ("q4f16_1", "q4f16_ft")
    models = [_load(source, q, Target(host_cpu()), scratch / name / q)[0] for q in formats]
    with peer(gguf) as llama_cpp:
        seconds = in_turns([llama_cpp, *(partial(seconds_of, m) for m in models)])
    theirs, *ours = np.median(seconds, axis=0)
    for n, (work, tokens) in enumerate([("Prefill", PREFILLED), ("Decode", DECODED)]):
        for quantization, seconds in zip(formats, ours, strict=True):
            row(
                f"{work} {name} on the CPU, {quantization}",
                f"{tokens / seconds[n]:.1f} tokens a second",
                f"llama.cpp, Q4_0: {tokens / theirs[n]:.1f}",
                f"{seconds[n] / theirs[n]:.3g}",
            )


def on_the_cpu(scratch: Path) -> None:
    for size in ("360M", "1.7B"):
        _compare(size, downloaded(size), q4_0(size, scratch), scratch)


def hybrids(scratch: Path) -> None:
    """Models of these shapes, with random weights."""
    for name, options in {"LFM2-350M": [], "Qwen3.5-0.8B": ["--no-mtp"]}.items():
        config = json.loads((DATA / "configs" / f"{name}.json").read_text())["config"]
        source = write_source(scratch / "source", config | {"vision_config": None})
        _compare(name, source, any_q4_0(source, scratch, *options), scratch)


def on_a_gpu(scratch: Path) -> None:
    if (gpu := find_gpu()) is None:
        row("Decode 1.7B on a GPU", "not run: there is no GPU", "", "")
        return
    for quantization in QUANTIZATIONS:
        model, weights = _load(
            downloaded("1.7B"), quantization, target_for(gpu.sm), scratch / quantization
        )
        seconds = min(seconds_of(model)[1] for _ in range(3)) / DECODED
        limit = weights / timing.bandwidth(scratch / quantization / "library.so")
        row(
            f"Decode 1.7B on sm{gpu.sm}, {quantization}",
            f"{seconds * 1e3:.2f} ms a token",
            f"reading its weights once: {limit * 1e3:.2f} ms",
            f"{seconds / limit:.3g}",
        )
