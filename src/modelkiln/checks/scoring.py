"""The way into everything that needs torch. Each call runs in a process of its own."""

import importlib
import json
import os
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from modelkiln import families
from modelkiln._util.isolate import isolated
from modelkiln.checks.smoke import Probe
from modelkiln.errors import InputError
from modelkiln.reference import texts
from modelkiln.runtime.dialogue import Dialogue, load_tokenizer
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.store.records import Quality
from modelkiln.weights.design import Design

SEQUENCE = 256
EVALUATION_TOKENS = 2048
CALIBRATION_TOKENS = 16384
_PROBE_TOKENS = 32


@dataclass(frozen=True)
class Scored:
    quality: Quality | None
    probe: Probe


def _call(module: str, function: str, *arguments: object) -> Any:
    # Threads that spin while they wait make two builds on one machine many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    return getattr(importlib.import_module(f"modelkiln.{module}"), function)(*arguments)


def sequences(tokens: list[int], prefix: list[int], length: int, budget: int) -> list[list[int]]:
    """Pieces of equal length, each after the model's BOS. A long text is sampled evenly."""
    step = max(min(length - len(prefix), len(tokens)), 2)
    starts = range(0, len(tokens) - step + 1, step)
    count = min(len(starts), max(budget // length, 1))
    chosen = [starts[i * len(starts) // count] for i in range(count)]
    return [prefix + tokens[start : start + step] for start in chosen]


def score(
    source: Source,
    design: Design,
    folder: Path,
    sample: texts.Text,
    settings: Settings,
    *,
    against_source: bool,
) -> Scored:
    """Read the weights back from `folder`, and run them in transformers."""
    dialogue, length = Dialogue(folder), min(SEQUENCE, design.limits.context)
    pieces = sequences(dialogue.encode(sample.content), dialogue.prefix, length, EVALUATION_TOKENS)
    probe = pieces[0][: min(_PROBE_TOKENS, max(design.limits.prefill_chunk, 2))]
    tensors = source.tensors() if against_source else None
    call = partial(
        _call,
        "reference.compare",
        "measure",
        source.config,
        design,
        folder,
        tensors,
        pieces,
        len(probe),
        settings,
    )
    figures, logits = isolated(call, "Measuring quality")
    quality = Quality(text=sample.name, text_sha256=sample.sha256, **figures) if figures else None
    return Scored(quality, Probe(probe, logits))


def calibrate(
    source: Source, quantization: str, folder: Path, text_file: Path | None, settings: Settings
) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise InputError(
            "Calibrating needs torch. Install modelkiln's `quality` extra, or run `make setup`."
        )
    decoder = families.describe(source.config)
    vocabulary = read_vocabulary(source, decoder.vocab_size)
    content = texts.calibration(text_file).content
    tokens = (
        load_tokenizer(json.dumps(vocabulary.tokenizer))
        .encode(content, add_special_tokens=False)
        .ids
    )
    prefix = [] if vocabulary.bos is None else [vocabulary.bos]
    pieces = sequences(tokens, prefix, min(SEQUENCE, decoder.context), CALIBRATION_TOKENS)
    call = partial(
        _call,
        "quantization.calibrated.layers",
        "calibrate",
        source.config,
        source.tensors(),
        quantization,
        folder,
        pieces,
        settings,
    )
    isolated(call, "Calibrating")
