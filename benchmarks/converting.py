"""Converting, against reading the file, llama.cpp and mlc-llm."""

import json
import math
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks.llama_cpp import PEER, write_gguf
from benchmarks.measure import KILN, Cost, compare, downloaded, process, row
from modelkiln import families
from modelkiln.backends.mlc.commands import BRIDGE
from modelkiln.kit.models import noise
from modelkiln.settings import load_settings
from modelkiln.source import open_source

_HASH = "import hashlib, sys; hashlib.file_digest(open(sys.argv[1], 'rb'), 'sha256')"


def convert(source: Path, quantization: str, output: Path, **variables: object) -> Cost:
    def clear() -> None:
        shutil.rmtree(output, ignore_errors=True)
        shutil.rmtree(str(variables.get("KILN_CACHE", output)), ignore_errors=True)

    command = [*KILN, "convert", source, "--quantization", quantization, "--output", output]
    return process(*command, repeats=5, before=clear, **variables)


def run(scratch: Path) -> None:
    folder, output = downloaded("1.7B"), scratch / "out"
    hashing = process(sys.executable, "-c", _HASH, folder / "model.safetensors", repeats=5)
    costs = {q: convert(folder, q, output) for q in ("q4f16_ft", "q4f16_1")}
    for quantization, cost in costs.items():
        compare(f"Convert 1.7B, {quantization}", cost, "read and SHA-256", hashing)
    first = convert(folder, "q4f16_ft", output, KILN_CACHE=scratch / "cache")
    compare("Convert 1.7B, q4f16_ft, first use on a machine", first, "read and SHA-256", hashing)
    write_gguf(folder, scratch / "f16.gguf")
    command = [*PEER, "quantize", scratch / "f16.gguf", quantized := scratch / "q4.gguf"]
    threads = load_settings().thread_count
    theirs = process(*command, threads, repeats=5, before=lambda: quantized.unlink(missing_ok=True))
    compare("Convert 1.7B, q4f16_1", costs["q4f16_1"], "llama.cpp, Q4_0", theirs)
    if python := os.environ.get("KILN_MLC_PYTHON"):
        options = ["--quantization=q4f16_1", "--device=cpu", f"--output={scratch / 'mlc'}"]
        theirs = process(python, BRIDGE, "convert_weight", folder, *options)
        compare("Convert 1.7B, q4f16_1", costs["q4f16_1"], "mlc-llm on the CPU", theirs)


def write_generated(folder: Path, config: dict[str, Any]) -> None:
    """A checkpoint of any size, without holding it in memory. One block of noise repeats."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    header, end = {}, 0
    for param in families.describe(config).params():
        for name, rows in param.sources.items():
            shape = [rows, *param.shape[1:]]
            header[name] = {
                "dtype": "BF16",
                "shape": shape,
                "data_offsets": [end, end := end + 2 * math.prod(shape)],
            }
    listing, block = json.dumps(header).encode(), noise("block", 2**23).tobytes()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(listing).to_bytes(8, "little") + listing)
        for start in range(0, end, len(block)):
            file.write(block[: end - start])


def scaling(scratch: Path) -> None:
    config, costs = open_source(str(downloaded("1.7B"))).config, []
    for factor in (1, 10):
        folder = scratch / str(factor)
        write_generated(
            folder, config | {"num_hidden_layers": 3 * factor, "vocab_size": 8192 * factor}
        )
        costs.append(convert(folder, "q4f16_ft", scratch / "out"))
    row(
        "Convert 2.2 billion weights",
        costs[1],
        f"a tenth of them: {costs[0]}",
        f"{costs[1].seconds / costs[0].seconds:.3g}",
    )
