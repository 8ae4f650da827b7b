"""Plain and calibrated quantization of the SmolLM2 models, beside llama.cpp's.

All of it takes hours of CPU time. The variables SIZES and FORMATS choose a part.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.llama_cpp import read_gguf, write_gguf
from benchmarks.measure import KILN, downloaded, process, row
from modelkiln import families
from modelkiln.reference import compare, texts
from modelkiln.reference.layerwise import (
    Loaded,
    Network,
    Reader,
    source_reader,
    start_torch,
    stored_reader,
)
from modelkiln.runtime.chat.prompter import load_tokenizer
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.weights.kernels import Kernels
from support import ROOT, find_tool

TOKENS = 1024
Made = tuple[str, int, Reader, str]
"""A method, the bytes and values of its weights, and its cost."""


def _reader(folder: Path) -> Reader:
    source = open_source(str(folder))
    transformer, kernels = families.describe(source.config), Kernels(load_settings().cache)
    return source_reader(transformer, source.tensors(), kernels)


def _ours(folder: Path, quantization: str, scratch: Path) -> Iterator[Made]:
    command = [*KILN, "convert", folder, "--quantization", quantization, "--output", scratch]
    for effort in os.environ.get("EFFORTS", "plain light full").split():
        flags, variables = (
            ([], {}) if effort == "plain" else (["--calibrate"], {"KILN_CALIBRATION": effort})
        )
        cost = process(*command, *flags, **variables)
        size = sum(path.stat().st_size for path in scratch.glob("*.bin"))
        spent = f"{cost.cpu_seconds:,.0f} s, {cost.memory / 1e9:.1f} GB"
        yield effort, size, stored_reader(read_shards(scratch), quantization), spent


def _theirs(folder: Path, quantization: str, scratch: Path) -> Iterator[Made]:
    """Its importance matrix comes from our calibration text."""
    imatrix, quantize = find_tool("llama-imatrix"), find_tool("llama-quantize")
    if not (imatrix and quantize):
        raise SystemExit("llama.cpp is not installed: `scripts/install-tools bench`")
    whole, matrix, made = (scratch / f"{folder.name}-{n}.gguf" for n in ("f16", "matrix", "made"))
    threads = load_settings().thread_count
    if not matrix.exists():
        write_gguf(folder, whole)
        (scratch / "text.txt").write_text(texts.calibration(None).content)
        options = ["-f", scratch / "text.txt", "-c", texts.SEQUENCE, "-t", threads, "--no-ppl"]
        process(imatrix, "-m", whole, "-o", matrix, *options)
    for method, flags in (("llama.cpp", []), ("llama.cpp `--pure`", ["--pure"])):
        process(quantize, *flags, "--imatrix", matrix, whole, made, quantization, threads)
        yield method, read_gguf(made, folder, scratch / "read"), _reader(scratch / "read"), ""


def run(scratch: Path) -> None:
    samples = {
        "Evaluation text": texts.evaluation(None).content,
        "Technical prose": Path(__file__).with_name("technical.txt").read_text(),
        "Licence": " ".join((ROOT / "LICENSE").read_text().split()),
    }
    row("SmolLM2", "Format", "Method", "MB", *samples, "CPU time, memory")
    row(*["---"] * 8)
    device = start_torch(load_settings().thread_count)
    for size in os.environ.get("SIZES", "135M 1.7B").split():
        folder = downloaded(size)
        config = open_source(str(folder)).config
        ours, theirs = (Network(config, families.describe(config), device) for _ in range(2))
        source, tokenizer = (
            Loaded(theirs, _reader(folder)),
            load_tokenizer((folder / "tokenizer.json").read_text()),
        )
        pieces = [
            texts.sequences(tokenizer.encode(s).ids, [], texts.SEQUENCE, TOKENS)
            for s in samples.values()
        ]
        for form in os.environ.get("FORMATS", "q4f16_ft q4f16_1 q3f16_1 Q4_0 IQ4_NL").split():
            make = _theirs if form.isupper() else _ours
            for method, count, reader, cost in make(folder, form, scratch):
                kl = [compare.measure(Loaded(ours, reader), source, p)["kl"] for p in pieces]
                row(
                    size, f"`{form}`", method, f"{count / 1e6:.1f}", *(f"{n:.3f}" for n in kl), cost
                )
