"""Speculation through `kiln serve`, beside llama.cpp's server with the best of its own kinds."""

import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.chatting import Server
from benchmarks.llama_cpp import llama_server, q4_0
from benchmarks.measure import row, smollm
from modelkiln.targets import Target, host_cpu
from support.serving import pulled, serving

PROMPTS = json.loads(Path(__file__).with_name("prompts.json").read_text())
_NGRAMS = [
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 15",
    "--spec-type ngram-map-k --spec-ngram-map-k-size-n 4 --spec-ngram-map-k-size-m 7",
    "--spec-type ngram-cache",
]
_DRAFTS = [
    "--spec-type draft-simple --spec-draft-n-max 3",
    "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6",
    f"{_NGRAMS[0].replace('ngram-simple ', 'ngram-simple,draft-simple ', 1)} --spec-draft-n-max 3",
]
_REST = 0.2
"""Seconds, in which the threads of the server that ran before stop spinning."""


def _speeds(servers: Sequence[Server], prompts: list[str], tokens: int) -> np.ndarray:
    """Each server's tokens a second after the first. Taking turns evens out the machine."""
    counts, seconds = np.zeros((2, len(servers)))
    for turn, prompt in enumerate(prompts):
        texts = {}
        for number in list(range(len(servers)))[:: (-1) ** turn]:
            time.sleep(_REST)
            timed = servers[number].timed(prompt, tokens)
            counts[number] += timed.tokens - 1
            seconds[number] += (timed.tokens - 1) / timed.tokens_per_second
            texts[number] = timed.text
        if texts[0] != texts[1]:
            raise SystemExit(f"Speculation changed the answer to {prompt!r}.")
    return counts / seconds


def _compare(
    folder: Path, weights: Path, kinds: list[str], works: dict[str, tuple[str, int]], *draft: object
) -> None:
    with ExitStack() as stack:
        running = [serving(folder, "--no-speculation"), serving(folder), llama_server(weights)]
        running += [llama_server(weights, *kind.split(), *draft) for kind in kinds]
        servers = [Server(stack.enter_context(server), {}) for server in running]
        for title, (prompts, tokens) in works.items():
            plain, ours, their_plain, *theirs = _speeds(servers, PROMPTS[prompts], tokens)
            best, kind = max(zip(theirs, kinds, strict=True))
            row(
                title,
                f"{ours:.1f} tokens a second, {ours / plain:.2f} times {plain:.1f}",
                f"llama.cpp's server: {best:.1f}, {best / their_plain:.2f} times "
                f"{their_plain:.1f}, with {kind}",
                f"{best / ours:.3g}",
            )


def run(scratch: Path) -> None:
    task = {"conv_template": "chatml", "calibrate": False, "targets": [str(Target(host_cpu()))]}
    folder = pulled(scratch / "360M", smollm("360M"), **task)
    works = {"Edit code, 360M": ("edits", 200), "Write a story, 360M": ("stories", 100)}
    _compare(folder, q4_0("360M", scratch), _NGRAMS, works)
    folder = pulled(scratch / "1.7B", smollm("1.7B"), draft=smollm("135M"), **task)
    works = {"A mix of prompts, 1.7B with 135M as its draft": ("mix", 80)}
    draft = ("--model-draft", q4_0("135M", scratch))
    _compare(folder, q4_0("1.7B", scratch), _DRAFTS, works, *draft)
