"""MLC's own engine serves the libraries of our compiler. It needs an mlc-llm on our TVM."""

import json
import os
import subprocess
from importlib import metadata

import numpy as np
import pytest

import modelkiln
from modelkiln import families
from modelkiln.backends.mlc import commands as mlc
from modelkiln.runtime.folder import open_encoder
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.targets import Target
from support import CPU, CUDA, MLC_PYTHON, ROOT, THREADS, cuda_emulator, kiln, task, write_manifest
from support.delivery import deliver, source_model
from support.libraries import shared_library
from support.models import MLC_CASES, NEWEST, write_model, write_tokenizer
from support.retrievers import MINILM, pulled_real

QUESTION, TOKENS = "Name three colours.", 6


@pytest.fixture(scope="module", autouse=True)
def _same_runtime():
    if not MLC_PYTHON:
        pytest.skip("KILN_MLC_PYTHON is not set")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_MLC_PYTHON", MLC_PYTHON)
        if (
            f"apache-tvm=={metadata.version('apache-tvm')}"
            not in mlc.describe(load_settings()).wheels.split()
        ):
            pytest.skip("this mlc-llm is built on another TVM")


def delivered(source, quantization, chunk, store, folder):
    limits = {quantization: {"context_window_size": 8 * chunk, "prefill_chunk_size": chunk}}
    path = write_manifest(source.parent, task(source, quantization=quantization, overrides=limits))
    (outcome,) = deliver(path, store).outcomes
    modelkiln.pull(outcome.name, store=store.address, output=folder)
    return path


def serve(folder, library, device, *requests, environment=None):
    common = {
        "messages": [{"role": "user", "content": QUESTION}],
        "max_tokens": TOKENS,
        "temperature": 0,
    }
    script = ROOT / "tests" / "support" / "mlc_requests.py"
    listing = json.dumps([common | request for request in requests])
    done = subprocess.run(
        [MLC_PYTHON, "-I", script, folder, folder / library, device, listing],
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def visible(answer):
    """Random weights pick stray bytes, which the two sides replace in different ways."""
    return "".join(letter for letter in answer if "!" <= letter <= "~")


@pytest.mark.parametrize("name", [*MLC_CASES, *(n for n in NEWEST if n != "gemma4_text")])
def test_the_engine_answers_as_kiln_chat_does(tmp_path, folder_store, name):
    source, folder = write_model(tmp_path / "source", name), tmp_path / "pulled"
    write_tokenizer(source, size=families.embedding_rows(open_source(str(source)).config) - 8)
    delivered(source, "q4f16_1", 16, folder_store, folder)
    ours = visible(kiln("chat", folder, QUESTION, "--max-tokens", 24).stdout)
    ((theirs,),) = serve(folder, f"{CPU}.so", "cpu", {"max_tokens": 24})
    assert visible(theirs) == ours != ""


def test_on_an_emulated_gpu_the_engine_samples_as_on_the_cpu(tmp_path, folder_store):
    source, folder = write_model(tmp_path / "source", num_hidden_layers=1), tmp_path / "pulled"
    write_tokenizer(source, size=500)
    # In a small context the engine fails to fork a request, with mlc-llm's own libraries too.
    path = delivered(source, "q4f16_ft", 128, folder_store, folder)
    design = source_model(path).design
    shared_library(design, Target.parse(CUDA), folder / "cuda.so")
    requests = [
        {},
        {"temperature": 1, "top_p": 0.0001, "n": 2},
        {"logit_bias": {"400": 100}},
        {"frequency_penalty": 2, "presence_penalty": 2},
        {"logprobs": True, "top_logprobs": 2},
        {"response_format": {"type": "json_object"}},
    ]
    cpu = serve(folder, f"{CPU}.so", "cpu", *requests)
    *same, sampled = serve(
        folder,
        "cuda.so",
        "cuda",
        *requests,
        {"temperature": 1, "top_p": 0.9, "n": 2, "seed": 1},
        environment=cuda_emulator.build_driver(tmp_path / "driver"),
    )
    assert same == cpu
    greedy, narrow, biased, penalised, _, constrained = cpu
    assert narrow == greedy * 2
    assert biased == ["word139" * TOKENS]  # after 5 special tokens and 256 bytes
    assert penalised != greedy
    assert constrained[0][0] in "[{"
    assert len({*sampled, *greedy}) == 3


EMBED = """
import json, sys
from mlc_llm.serve.embedding_engine import AsyncEmbeddingEngine
folder, library, texts = sys.argv[1:]
print(json.dumps(AsyncEmbeddingEngine(folder, library, "cpu").embed(json.loads(texts))[0]))
"""


def test_mlcs_embedding_engine_gives_our_vectors(tmp_path):
    folder = pulled_real(tmp_path, MINILM, "embedder")
    texts, form = (
        ["A kiln.", "Bees dance to tell each other of flowers."],
        InputFormat.of_folder(folder),
    )
    command = [MLC_PYTHON, "-c", EMBED, folder, folder / f"{CPU}.so", json.dumps(texts)]
    theirs = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    ours = open_encoder(folder, Target.parse(CPU), form, THREADS).encode(
        list(map(form.text, texts))
    )
    np.testing.assert_allclose(theirs, ours, atol=1e-3)
