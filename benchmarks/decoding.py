"""Decoding speed: on the CPU against transformers, and on a GPU against its memory's bandwidth."""

import time
from pathlib import Path

from benchmarks.measure import best_time, downloaded, row
from modelkiln._util.gpu import find_gpu
from modelkiln.backends.native.compiler import compile_library
from modelkiln.kit import timing
from modelkiln.runtime.model import Model
from modelkiln.settings import load_settings
from modelkiln.targets import Target, host_cpu, target_for
from modelkiln.weights.formats import QUANTIZATIONS, stored_tensors
from support.models import converted

THREADS = load_settings().thread_count
PROMPT, TOKENS = list(range(100, 132)), 64


def seconds_a_token(
    size: str, quantization: str, target: Target, folder: Path
) -> tuple[float, int]:
    """Greedy, with the sampling included. Also the bytes of the weights."""
    design = converted(downloaded(size), quantization, folder)
    compile_library(design, target, folder / f"{quantization}.so", THREADS)
    model, best = (
        Model(folder, folder / f"{quantization}.so", threads=THREADS, gpu=bool(target.sm)),
        float("inf"),
    )
    for _ in range(3):
        times = [time.perf_counter() for _ in model.generate(PROMPT, TOKENS + 1)]
        best = min(best, (times[-1] - times[0]) / TOKENS)
    return best, sum(tensor.loaded_bytes for tensor in stored_tensors(design.decoder, quantization))


def on_the_cpu(scratch: Path) -> None:
    ours = {
        q: seconds_a_token("135M", q, Target(host_cpu()), scratch)[0] for q in ("q4f16_ft", "q0f16")
    }
    import torch

    from support.reference import source_model

    torch.set_num_threads(THREADS)
    model = source_model(downloaded("135M"))
    model.set_attn_implementation("sdpa")

    def generate(count: int) -> float:
        return best_time(
            lambda: model.generate(
                torch.tensor([PROMPT]), min_new_tokens=count, max_new_tokens=count, do_sample=False
            )
        )

    theirs = (generate(TOKENS + 1) - generate(1)) / TOKENS
    for quantization, seconds in ours.items():
        row(
            f"Decode 135M on the CPU, {quantization}",
            f"{seconds * 1e3:.1f} ms a token",
            f"transformers in float32: {theirs * 1e3:.1f} ms",
            f"{seconds / theirs:.3g}",
        )


def on_a_gpu(scratch: Path) -> None:
    if (gpu := find_gpu()) is None:
        row("Decode 1.7B on a GPU", "not run: there is no GPU", "", "")
        return
    for quantization in QUANTIZATIONS:
        seconds, weights = seconds_a_token("1.7B", quantization, target_for(gpu.sm), scratch)
        limit = weights / timing.bandwidth(scratch / f"{quantization}.so")
        row(
            f"Decode 1.7B on sm{gpu.sm}, {quantization}",
            f"{seconds * 1e3:.2f} ms a token",
            f"reading its weights once: {limit * 1e3:.2f} ms",
            f"{seconds / limit:.3g}",
        )
