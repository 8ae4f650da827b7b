"""What a layer of Llama 3.1 8B asks of an Orin and of an H100, counted on the emulator."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.converting import write_generated
from benchmarks.measure import downloaded, row
from modelkiln.backends.native import library
from modelkiln.backends.native.cuda import nvrtc
from modelkiln.backends.native.graph.functions import Graph
from modelkiln.source import open_source
from modelkiln.targets import Target, host_cpu
from modelkiln.weights.design import Design
from support import cuda_emulator
from support.cuda_emulator import counting
from support.models import converted

_CONTEXT = 1024
_GPUS = {"Orin": 87, "H100": 90}
_STEPS = {"decode": 1, "verify": 8, "prefill": 64}
_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 1,
    "vocab_size": 512,
}
# The context is reserved and not computed, which changes no count. The first token records graphs.
_RUN = f"""
import pathlib, sys
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.vm import builtin
model = Model(*map(pathlib.Path, sys.argv[1:]), threads=1, gpu=True, capacity=2 * {_CONTEXT})
model.decode(1)
for _ in range({_CONTEXT} - 2):
    builtin("kv_state_begin_forward")(model.cache, (0,), (1,))
    builtin("kv_state_end_forward")(model.cache)
for function, tokens in {_STEPS}.items():
    model.forward(function, {{0: [1] * tokens}})
    model.pop_tokens(0, tokens)
"""


def _compile(design: Design, sm: int, output: Path) -> dict[str, nvrtc.Usage]:
    target, usages = Target(host_cpu(), 126, sm), {}
    device = library.tvm_target(target)
    executable = library.lower(Graph(design, device).module(), device)
    with cuda_emulator.emulating():
        library.export(executable, target, output, 1)
    for source in library.cuda_sources(executable):
        usages |= nvrtc.compile_unspilled(source, target)[1]
    for path in cuda_emulator.sources_of(output):
        cuda_emulator.build_kernels(path, cuda_emulator.COUNTING)
    return usages


def _layers(scratch: Path, sm: int) -> list[list[counting.Launch]]:
    """The layer's launches in each of the steps."""
    driver, log = (
        cuda_emulator.build_driver(scratch / f"driver{sm}", 126, sm),
        scratch / f"{sm}.log",
    )
    command = [sys.executable, "-c", _RUN, scratch, scratch / f"{sm}.so"]
    subprocess.run(command, env=os.environ | driver | {"EMULATED_LOG": str(log)}, check=True)
    launches = [launch for launch in counting.read(log) if launch.kernel]
    starts, ends = (
        [n + 1 for n, launch in enumerate(launches) if word in launch.kernel][-len(_STEPS) :]
        for word in ("widen", "down")
    )
    return [launches[start:end] for start, end in zip(starts, ends, strict=True)]


def _multiplications(kernel: str, tokens: int) -> float:
    """Those of a kernel's matrix products, without padding."""
    hidden, inner = _SIZES["hidden_size"], _SIZES["intermediate_size"]
    keys = _SIZES["num_key_value_heads"] * _SIZES["head_dim"]
    rows = {"qkv": hidden + 2 * keys, "out": hidden, "up": 2 * inner, "down": inner}
    rows = {f"linear_{role}": count for role, count in rows.items()}
    rows |= {"attention_fresh": tokens, "attention_prefill": 2 * _CONTEXT}
    rows |= {"attention_decode": 2 * _CONTEXT}
    return tokens * hidden * sum(count for name, count in rows.items() if name in kernel)


def run(scratch: Path) -> None:
    write_generated(scratch / "source", open_source(str(downloaded("1.7B"))).config | _SIZES)
    design = converted(scratch / "source", "q4f16_ft", scratch)
    usages = [_compile(design, sm, scratch / f"{sm}.so") for sm in _GPUS.values()]
    with ThreadPoolExecutor() as pool:
        steps = list(pool.map(partial(_layers, scratch), _GPUS.values()))
    row("GPU", "Step", "Kernel", "Blocks of threads", "MB", "Registers", "On tensor cores")
    row(*["---"] * 7)
    for gpu, usage, layers in zip(_GPUS, usages, steps, strict=True):
        for (step, tokens), layer in zip(_STEPS.items(), layers, strict=True):
            for launch in layer:
                shape, registers = (
                    f"{launch.blocks} of {launch.threads}",
                    usage[launch.kernel].registers,
                )
                row(gpu, step, launch.kernel, shape, f"{launch.moved / 1e6:.2f}", registers, "")
            work = [_multiplications(launch.kernel, tokens) for launch in layer]
            share = sum(n for n, launch in zip(work, layer, strict=True) if launch.on_tensor_cores)
            moved = f"{sum(launch.moved for launch in layer) / 1e6:.2f}"
            row(gpu, step, f"{len(layer)} launches", "", moved, "", f"{share / sum(work):.0%}")
