"""What adapters cost in speed and memory, beside llama.cpp's `--lora`."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.decoding import DECODED, PREFILLED, THREADS, in_turns, peer, seconds_of
from benchmarks.llama_cpp import q4_0, write_lora_gguf
from benchmarks.measure import downloaded, row
from modelkiln.backends.native.compiler import compile_library
from modelkiln.families import Transformer
from modelkiln.runtime.engine.model import Model
from modelkiln.source import open_source
from modelkiln.source.unmerged import UnmergedAdapter
from modelkiln.targets import Target, adapter_weights_file, host_cpu
from modelkiln.weights.adapter import convert_adapter
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.lora import lora_modules
from support.models import converted

RANK, NAMES = 16, list("abcdefgh")
_ROUNDS = {"135M": 21, "360M": 21, "1.7B": 7}
_RESIDENT = """
import pathlib, psutil, sys
from modelkiln.runtime.engine.model import Model
folder, names = pathlib.Path(sys.argv[1]), sys.argv[2:]
model = Model(folder, folder / "library.so", threads=2, adapters=names)
for name in (None, *names):
    model.logits_after(range(100, 164), name)
print(psutil.Process().memory_info().rss)
"""


def _write_random_lora(transformer: Transformer, folder: Path) -> None:
    """As PEFT saves one with "all-linear"."""
    folder.mkdir()
    random, tensors = np.random.default_rng(0), {}
    for module in lora_modules(transformer)[:-1]:
        name, (rows, columns) = module.name.removesuffix(".weight"), module.shape
        for part, shape in {"A": (RANK, columns), "B": (rows, RANK)}.items():
            values = random.normal(0, 0.01, shape).astype(np.float32)
            tensors[f"base_model.model.model.{name}.lora_{part}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _resident(folder: Path, names: list[str]) -> int:
    return int(subprocess.check_output([sys.executable, "-c", _RESIDENT, folder, *names]))


def _one_size(size: str, folder: Path) -> None:
    design = replace(converted(downloaded(size), "q4f16_1", folder), lora=True)
    transformer, file = design.transformer, folder / adapter_weights_file(NAMES[0])
    compile_library(design, Target(host_cpu()), folder / "library.so", THREADS)
    _write_random_lora(transformer, lora := folder / "lora")
    adapter = UnmergedAdapter(open_source(str(downloaded(size))), open_source(str(lora)))
    convert_adapter(transformer, adapter, ChangeOfBasis(), file)
    head_dim, gguf = transformer.layers[0].attention.head_dim, q4_0(size, folder)
    write_lora_gguf(lora, head_dim, len(transformer.layers), folder / "lora.gguf")
    model = Model(folder, folder / "library.so", threads=THREADS, adapters=NAMES[:1])
    with peer(gguf) as plain, peer(gguf, folder / "lora.gguf") as adapted:
        turns = [partial(seconds_of, model), partial(seconds_of, model, NAMES[0]), plain, adapted]
        seconds = in_turns(turns, _ROUNDS[size])
    for work, tokens, times in zip(
        ("Prefill", "Decode"), (PREFILLED, DECODED), seconds.T, strict=True
    ):
        _, ours, _, theirs = tokens / np.median(times, axis=1)
        our_share, their_share = np.median(times[::2] / times[1::2], axis=1)
        row(
            f"{work} {size} with a rank of {RANK} on every layer",
            f"{ours:.1f} tokens a second, {our_share:.2f} of the base's",
            f"llama.cpp: {theirs:.1f}, {their_share:.2f} of its base's",
            f"{theirs / ours:.3g}",
        )
    for name in NAMES[1:]:
        shutil.copyfile(file, folder / adapter_weights_file(name))
    added, own = _resident(folder, NAMES) - _resident(folder, []), len(NAMES) * file.stat().st_size
    row(
        f"Memory of eight such adapters, {size}",
        f"{added / 1e6:.1f} MB",
        f"their files: {own / 1e6:.1f} MB",
        "",
    )


def run(scratch: Path) -> None:
    for size in _ROUNDS:
        _one_size(size, scratch / size)
