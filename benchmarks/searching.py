"""An embedder beside ONNX Runtime, and an image's first token beside llama.cpp."""

import base64
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks.decoding import THREADS, in_turns
from benchmarks.llama_cpp import llama_server
from benchmarks.measure import row
from modelkiln.checks.images import photograph
from modelkiln.reference import texts
from modelkiln.runtime.folder import open_encoder
from modelkiln.runtime.pooling.encoder import Encoder, unit
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.source import open_source
from modelkiln.store.index import read_index
from modelkiln.targets import Target
from support import CPU, KILN, ROOT, open_store, write_manifest
from support.retrievers import MARCO, MINILM
from support.serving import pulled, serving
from support.vision import SMOLVLM, showing

_BATCHES = (8, 16, 32)
"""ONNX Runtime is given the best of these, with its sentences sorted by length."""


def _pulled(folder: Path, model: str, quantization: str) -> Path:
    folder.mkdir()
    with patch.dict(os.environ, KILN_QUALITY="false"):
        return pulled(folder, model, conv_template=None, quantization=quantization, targets=[CPU])


def _timed(call: Callable[[], object]) -> Callable[[], list[float]]:
    def turn() -> list[float]:
        start = time.perf_counter()
        call()
        return [time.perf_counter() - start]

    return turn


def _onnx(session: Any, form: InputFormat, sentences: list[str], batch: int) -> np.ndarray:
    ids = [each.ids for each in form.tokenizer.encode_batch_fast(sentences)]
    order, vectors = np.argsort(list(map(len, ids))), np.zeros((len(ids), 384))
    for places in np.split(order, range(batch, len(ids), batch)):
        padded = np.array([np.pad(ids[n], (0, len(ids[places[-1]]) - len(ids[n]))) for n in places])
        mask = (padded > 0).astype(np.int64)
        given = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
        vectors[places] = unit((session.run(None, given)[0] * mask[..., None]).sum(1))
    return vectors


def _embed(encoder: Encoder, form: InputFormat, sentences: list[str]) -> np.ndarray:
    return encoder.encode(list(map(form.text, sentences)))


def embedding(scratch: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options)
    sentences = re.split(r"(?<=[.!?])\s+", texts.calibration(None).content.strip())
    sentences = [sentence for sentence in sentences if len(sentence) < 400]
    for quantization in ("q0f16", "q4f16_1"):
        folder = _pulled(scratch / quantization, MINILM, quantization)
        form = InputFormat.of_folder(folder)
        encoder = open_encoder(folder, Target.parse(CPU), form, THREADS)
        calls = [partial(_embed, encoder, form, sentences)]
        calls += [partial(_onnx, session, form, sentences, batch) for batch in _BATCHES]
        cosine = (calls[0]() * calls[1]()).sum(1).mean()
        ours, *theirs = len(sentences) / np.median(in_turns(list(map(_timed, calls)), 7)[..., 0], 0)
        row(
            f"Embed {len(sentences)} sentences, all-MiniLM-L6-v2 {quantization}",
            f"{ours:.0f} a second, with a cosine of {cosine:.4f} to the peer's",
            f"ONNX Runtime in float32: {max(theirs):.0f}",
            f"{max(theirs) / ours:.3g}",
        )


def _ggufs(scratch: Path) -> list[object]:
    """llama-server's arguments for SmolVLM in float16, from llama.cpp's own converter."""
    source = open_source(SMOLVLM)
    folder = source.fetch([*source.small_files, *source.weight_files])
    script = ROOT / ".tools" / ".llama-server" / "llama.cpp" / "convert_hf_to_gguf.py"
    files = scratch / "text.gguf", scratch / "mmproj-tower.gguf"
    for file, more in zip(files, ([], ["--mmproj"]), strict=True):
        command = [sys.executable, script, folder, "--outtype", "f16", "--outfile", file, *more]
        subprocess.run(command, check=True, capture_output=True)
    return [files[0], "--mmproj", files[1]]


def seeing(scratch: Path) -> None:
    url = f"data:image/jpeg;base64,{base64.b64encode(photograph().read_bytes()).decode()}"
    folder, tokens = _pulled(scratch / "ours", SMOLVLM, "q0f16"), {}

    def ask(client: Any) -> None:
        body = {"messages": showing(url), "max_tokens": 1, "extra_body": {"cache_prompt": False}}
        tokens[client] = client.chat.completions.create(model="", **body).usage.prompt_tokens

    with serving(folder, "--no-prefix-cache") as ours, llama_server(*_ggufs(scratch)) as theirs:
        own, other = np.median(
            in_turns([_timed(partial(ask, c)) for c in (ours, theirs)], 3)[..., 0], 0
        )
    row(
        "The first token after a photograph, SmolVLM-256M in float16",
        f"{own:.1f} s, for {tokens[ours]} tokens",
        f"llama.cpp: {other:.1f} s, for {tokens[theirs]}",
        f"{own / other:.3g}",
    )


_MODELS = [
    MINILM,
    "HF://intfloat/e5-small-v2",
    "HF://sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    MARCO,
    SMOLVLM,
]


def parity(scratch: Path) -> None:
    """Delivers five real models by the DAG, for this CPU and an Orin, and gives their figures."""
    tasks = [{"model_id": model.rpartition("/")[2], "model": model} for model in _MODELS]
    usual = {"default_quantization": ["q0f16", "q4f16_1"], "default_devices": "orin-nano-8gb"}
    path, store = write_manifest(scratch, *tasks, default_targets=[CPU], **usual), scratch / "store"
    subprocess.run([*KILN, "run", path, "--store", store], stdout=sys.stderr, check=True)
    index = read_index(open_store(store))
    for entry in index.entries():
        checks, targets = entry.checks, " and ".join(each.target for each in entry.libraries)
        after_image = (
            "" if checks.image_kl is None else f"; KL after a photograph {checks.image_kl:.2g}"
        )
        row(entry.name, f"{checks.figures}{after_image}", targets, entry.degraded or "")
