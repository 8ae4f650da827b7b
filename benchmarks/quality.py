"""Plain and calibrated quantization of the SmolLM2 models.

It takes over two hours of CPU time. The variables SIZES and FORMATS choose a part of it.
"""

import os
from pathlib import Path

from benchmarks.measure import KILN, downloaded, process, row
from modelkiln.reference import texts
from modelkiln.runtime.prompter import load_tokenizer
from modelkiln.source import open_source
from modelkiln.weights.design import own_design
from support import ROOT
from support.reference import measure

TOKENS = 1024


def run(scratch: Path) -> None:
    # Calibration sees no legal text, of any topic.
    samples = [" ".join((ROOT / "LICENSE").read_text().split()), texts.evaluation(None).content]
    row(
        "Model",
        "Format",
        "KL on the licence",
        "Ratio",
        "KL on the evaluation text",
        "Ratio",
        "Calibrating",
    )
    row(*["---"] * 7)
    for size in os.environ.get("SIZES", "135M 360M 1.7B").split():
        folder = downloaded(size)
        source, tokenizer = (
            open_source(str(folder)),
            load_tokenizer((folder / "tokenizer.json").read_text()),
        )
        pieces = [
            texts.sequences(tokenizer.encode(s).ids, [], texts.SEQUENCE, TOKENS) for s in samples
        ]
        for quantization in os.environ.get("FORMATS", "q4f16_ft q4f16_1").split():
            design, kl = own_design(source.config, quantization, {}, None), []
            for flags in ([], ["--calibrate"]):
                cost = process(
                    *KILN,
                    "convert",
                    folder,
                    "--quantization",
                    quantization,
                    "--output",
                    scratch,
                    *flags,
                )
                kl.append([measure(folder, design, scratch, p)["kl"] for p in pieces])
            cells = [
                cell
                for a, b in zip(*kl, strict=True)
                for cell in (f"{a:.3f} → {b:.3f}", f"{b / a:.2f}")
            ]
            row(
                size,
                quantization,
                *cells,
                f"{cost.cpu_seconds:.0f} CPU s, {cost.memory / 1e9:.1f} GB",
            )
