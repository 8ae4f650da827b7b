"""Speed: on the CPU against llama.cpp, and on a GPU against its memory's bandwidth."""

import json
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.llama_cpp import PEER, any_q4_0, q4_0
from benchmarks.measure import KILN, downloaded, process, row
from modelkiln._util.gpu import find_gpu
from modelkiln.backends.memory import bytes_a_token
from modelkiln.backends.native.compiler import compile_library
from modelkiln.kit import timing
from modelkiln.kit.models import write_source
from modelkiln.manifest.names import MIX, PLAIN_QUANTIZATIONS
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import load_settings
from modelkiln.targets import Target, host_cpu, target_for
from modelkiln.weights import mix
from modelkiln.weights.design import Design
from modelkiln.weights.formats import TILED
from modelkiln.weights.packing import stored_bits
from support import DATA
from support.models import converted

THREADS = load_settings().thread_count
PREFILLED, PROMPT, DECODED = 256, 32, 64
Turn = Callable[[], list[float]]
_ROUNDS = 7
_REST = 0.5
"""Seconds, in which the threads of the one that ran before stop spinning."""


def _compiled(design: Design, target: Target, folder: Path) -> Model:
    compile_library(design, target, folder / "library.so", THREADS)
    return Model(folder, folder / "library.so", threads=THREADS, gpu=bool(target.sm))


def _load(source: Path, quantization: str, target: Target, folder: Path) -> tuple[Model, int]:
    """Also the bytes of the weights."""
    design = converted(source, quantization, folder)
    return _compiled(design, target, folder), design.weight_bytes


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


def mixed(scratch: Path) -> None:
    """Each width of q4f16_mix alone, and its default choice, in bytes of weights a second."""
    source, target = downloaded("135M"), Target(host_cpu())
    usual = converted(source, "q4f16_1", scratch / "q4f16_1")
    designs = {"q4f16_1": usual}
    for width in TILED:
        bits = mix.uniform(usual.transformer, width)
        designs[f"{width} bits"] = converted(source, MIX, scratch / f"{width} bits", bits=bits)
    options = ["--quantization", MIX, "--output", scratch / "default"]
    process(*KILN, "convert", source, *options, KILN_CALIBRATION="light")
    chosen = stored_bits(read_shards(scratch / "default"), usual.transformer.params())
    designs["default"] = replace(usual, quantization=MIX, bits=chosen)
    models = [_compiled(design, target, scratch / name) for name, design in designs.items()]
    seconds = in_turns([partial(seconds_of, model) for model in models])
    rates = [bytes_a_token(design) * DECODED for design in designs.values()] / seconds[:, :, 1]
    for n, (name, (prefilling, decoding)) in enumerate(
        zip(designs, np.median(seconds, 0), strict=True)
    ):
        row(
            f"Decode 135M on the CPU, {name}",
            f"{DECODED / decoding:.1f} tokens a second, and prefill {PREFILLED / prefilling:.0f}",
            f"{np.median(rates[:, n]) / 1e9:.1f} GB/s, against q4f16_1's",
            f"{np.median(rates[:, 0] / rates[:, n]):.3g}",
        )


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
    for quantization in PLAIN_QUANTIZATIONS:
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
