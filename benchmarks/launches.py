"""What one decoded token asks of an Orin in a layer of Llama 3.1 8B, counted on the emulator."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.converting import write_generated
from benchmarks.measure import downloaded, row
from modelkiln.backends.native import library
from modelkiln.backends.native.cuda import nvrtc
from modelkiln.backends.native.graph.functions import Graph
from modelkiln.source import open_source
from modelkiln.targets import Target, host_cpu
from support import cuda_emulator
from support.cuda_emulator import counting
from support.models import converted

_CONTEXT = 1024
_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "vocab_size": 512,
}
# The context is reserved and not computed, which changes no count. The first token records graphs.
_DECODE = f"""
import pathlib, sys
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.vm import builtin
folder = pathlib.Path(sys.argv[1])
model = Model(folder, folder / "cuda.so", threads=1, gpu=True, capacity={_CONTEXT})
model.decode(1)
for _ in range({_CONTEXT} - 2):
    builtin("kv_state_begin_forward")(model.cache, (0,), (1,))
    builtin("kv_state_end_forward")(model.cache)
model.decode(1)
"""


def _occupancy(usage: nvrtc.Usage, threads: int) -> float:
    """The share of a core's 48 warps that can be resident, by NVIDIA's limits for sm87."""
    warps, registers = -(-threads // 32), -(-usage.registers // 8) * 8 * 32
    by_registers = 2**14 // registers * 4 // warps
    return (
        min(16, 48 // warps, by_registers, 164 * 1024 // (usage.shared_bytes + 1024)) * warps / 48
    )


def _count(folder: Path, quantization: str, scratch: Path) -> None:
    design, target = converted(folder, quantization, scratch), Target(host_cpu(), 126, 87)
    device = library.tvm_target(target)
    executable = library.lower(Graph(design, device).module(), device)
    with cuda_emulator.emulating():
        library.export(executable, target, scratch / "cuda.so", 1)
    usages = {}
    for source in library.cuda_sources(executable):
        usages |= nvrtc.compile_unspilled(source, target)[1]
    for path in cuda_emulator.sources_of(scratch / "cuda.so"):
        cuda_emulator.build_kernels(path, cuda_emulator.COUNTING)
    driver = cuda_emulator.build_driver(scratch / "driver", 126, 87)
    environment = os.environ | driver | {"EMULATED_LOG": str(scratch / "log")}
    subprocess.run([sys.executable, "-c", _DECODE, scratch], env=environment, check=True)
    layer = [n for n in counting.last_whole_layer(counting.read(scratch / "log")) if n.kernel]
    for launch in layer:
        usage = usages[launch.kernel]
        row(
            quantization,
            launch.kernel + " (in the graph)" * (launch.how == "replay"),
            f"{launch.blocks} of {launch.threads}",
            f"{launch.moved / 1e6:.2f}",
            usage.registers,
            f"{_occupancy(usage, launch.threads):.0%}",
        )
    row(
        quantization,
        f"{len(layer)} launches",
        "",
        f"{sum(n.moved for n in layer) / 1e6:.2f}",
        "",
        "",
    )


def run(scratch: Path) -> None:
    write_generated(scratch / "source", open_source(str(downloaded("1.7B"))).config | _SIZES)
    row("Format", "Kernel", "Blocks of threads", "MB loaded and stored", "Registers", "Occupancy")
    row(*["---"] * 6)
    for quantization in ("q4f16_ft", "q4f16_1"):
        _count(scratch / "source", quantization, scratch / quantization)
