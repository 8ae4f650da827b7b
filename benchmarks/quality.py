"""The KL divergence of our quantizations of real models, beside llama.cpp's.

All of it takes hours of CPU time. The variables MODELS, FORMATS and EFFORTS choose a part, as in
MODELS=135M FORMATS="q4f16_1 q4f16_mix:90MB IQ4_NL" EFFORTS=light.
"""

import os
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.llama_cpp import PROGRAMS, convert_gguf, read_gguf, write_gguf
from benchmarks.measure import KILN, downloaded, process, row
from modelkiln import families
from modelkiln.manifest.names import MIX
from modelkiln.quantization.calibrated import CHAT_TOKENS
from modelkiln.reference import compare, conversations, texts
from modelkiln.reference.layerwise import (
    Loaded,
    Network,
    Reader,
    source_reader,
    start_torch,
    stored_reader,
)
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.weights.kernels import Kernels
from support import ROOT

TOKENS = 1024
GRANITE = "granite-4.0-350m"
_NEAR_Q4_K_M = "IQ4_NL Q4_K_S Q4_K_M"
_FORMATS = {
    "135M": "q3f16_1 q4f16_ft q4f16_1 q4f16_mix:66MB q4f16_mix:75.7MB q4f16_mix:90MB "
    "q4f16_mix:103.6MB IQ3_M Q4_0 IQ4_NL Q4_K_M Q5_K_M",
    "360M": f"q4f16_mix:268.8MB {_NEAR_Q4_K_M} Q5_0",
    GRANITE: f"q4f16_mix:233.4MB {_NEAR_Q4_K_M} Q4_1",
}
"""Each model's formats. The last budget is the size of its Q4_K_M."""
Made = tuple[str, int, Reader, str]
"""A method, the bytes and values of its weights, and its cost."""


class _Subject:
    def __init__(self, name: str, scratch: Path) -> None:
        self.name, self.scratch = name, scratch
        self.folder = downloaded(f"HF://ibm-granite/{name}" if name == GRANITE else name)
        self.source = open_source(str(self.folder))
        self.transformer = families.describe(self.source.config)
        self.vocabulary = read_vocabulary(self.source, self.transformer.vocab_size)

    def samples(self) -> list[list[list[int]]]:
        """The sequences of the three texts, and of conversations in the model's own template."""
        contents = (
            texts.evaluation(None).content,
            Path(__file__).with_name("technical.txt").read_text(),
            " ".join((ROOT / "LICENSE").read_text().split()),
        )
        each = [self.vocabulary.loaded.encode(content).ids for content in contents]
        chats = Path(__file__).with_name("conversations.jsonl")
        each.append(conversations.tokens(self.vocabulary, chats))
        return [texts.sequences(tokens, [], texts.SEQUENCE, TOKENS) for tokens in each]

    def ours(self, form: str) -> Iterator[Made]:
        quantization, _, budget = form.partition(":")
        output = self.scratch / "ours"
        command = [
            *KILN,
            "convert",
            self.folder,
            "--quantization",
            quantization,
            "--output",
            output,
        ]
        command += ["--max-size", budget] if budget else []
        for effort in os.environ.get("EFFORTS", "plain light full").split():
            if effort != "plain":
                cost = process(*command, "--calibrate", KILN_CALIBRATION=effort)
            elif quantization == MIX:
                continue
            else:
                cost = process(*command)
            size = sum(path.stat().st_size for path in output.glob("*.bin"))
            spent = f"{cost.cpu_seconds:,.0f} s, {cost.memory / 1e9:.1f} GB"
            yield effort, size, stored_reader(read_shards(output), quantization), spent

    def theirs(self, form: str) -> Iterator[Made]:
        """Its importance matrix comes from our calibration text and conversations."""
        whole, matrix, made = (self.scratch / f"{self.name}-{n}.gguf" for n in ("f16", "im", "q"))
        threads, sample = load_settings().thread_count, self.scratch / "text.txt"
        if not matrix.exists():
            (convert_gguf if self.name == GRANITE else write_gguf)(self.folder, whole)
            chats = conversations.tokens(self.vocabulary)[:CHAT_TOKENS]
            written = self.vocabulary.loaded.decode(chats, skip_special_tokens=False)
            sample.write_text(texts.calibration(None).content + written)
            options = ["-f", sample, "-c", texts.SEQUENCE, "-t", threads, "--parse-special"]
            process(PROGRAMS / "llama-imatrix", "-m", whole, "-o", matrix, *options, "--no-ppl")
        methods = {"llama.cpp": []} | ({"llama.cpp `--pure`": ["--pure"]} if "IQ4" in form else {})
        for method, flags in methods.items():
            process(
                PROGRAMS / "llama-quantize", *flags, "--imatrix", matrix, whole, made, form, threads
            )
            yield method, *read_gguf(made, self.transformer), ""


def run(scratch: Path) -> None:
    kinds = "Evaluation text", "Technical prose", "Licence", "Mean", "Conversations"
    row("Model", "Format", "Method", "MB", *kinds, "CPU time, memory")
    row(*["---"] * 10)
    settings = load_settings()
    device = start_torch(settings.thread_count)
    for name in os.environ.get("MODELS", " ".join(_FORMATS)).split():
        model = _Subject(name, scratch)
        ours, theirs = (Network(model.source.config, model.transformer, device) for _ in range(2))
        exact = source_reader(model.transformer, model.source.tensors(), Kernels(settings.cache))
        source, samples = Loaded(theirs, exact), model.samples()
        for form in os.environ.get("FORMATS", _FORMATS.get(name, "q4f16_1")).split():
            for method, count, reader, cost in (model.theirs if form.isupper() else model.ours)(
                form
            ):
                *kl, chat = (
                    compare.measure(Loaded(ours, reader), source, s)["kl"] for s in samples
                )
                figures = (f"{n:.4f}" for n in (*kl, statistics.geometric_mean(kl), chat))
                row(
                    name,
                    f"`{form.partition(':')[0]}`",
                    method,
                    f"{count / 1e6:.1f}",
                    *figures,
                    cost,
                )
