"""Loads an artifact as a consumer would, and has it answer a question."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from modelkiln._util.gpu import Gpu, find_gpu, misfit
from modelkiln._util.isolate import isolated
from modelkiln._util.tensors import Array
from modelkiln.backends.mlc import commands as mlc
from modelkiln.errors import CheckError
from modelkiln.runtime import loading
from modelkiln.runtime.dialogue import Dialogue
from modelkiln.runtime.loading import load_cuda_runtime
from modelkiln.settings import Settings
from modelkiln.store.records import Library, Run
from modelkiln.targets import Target

QUESTION = "What is the capital of France?"
MAX_LOGIT_ERROR = 0.05
"""float16 activations stay near 0.01. A wrong layout or rotation is above 0.1."""
_TOKENS = 12


@dataclass(frozen=True)
class Probe:
    """The logits that the stored weights give after some tokens, computed without a library."""

    tokens: list[int]
    logits: Array


def obstacle(
    target: Target, compiler: str, gpu: Gpu | None, overrides: dict[str, int]
) -> str | None:
    """Why a library cannot be run on this machine, or None if it can."""
    if compiler == "tvm":
        return loading.obstacle(target, gpu)
    if reason := misfit(target, gpu):
        return reason
    if (
        max(overrides.get(key, 1) for key in ("tensor_parallel_shards", "pipeline_parallel_stages"))
        > 1
    ):
        return "it spans several GPUs"
    return None


def _run_here(
    folder: Path, library: Path, gpu: bool, probe: list[int], threads: int
) -> tuple[str, Array | None]:
    if gpu:
        load_cuda_runtime()
    from modelkiln.runtime.model import Model

    dialogue, model = Dialogue(folder), Model(folder, library, threads=threads, gpu=gpu)
    prompt = dialogue.prompt(QUESTION)[-max(model.capacity - _TOKENS, 1) :]
    answer = "".join(dialogue.answer(model.generate(prompt, _TOKENS, dialogue.stop_ids)))
    if not probe:
        return answer, None
    model.prefill(probe[:-1], sequence=1)
    return answer, model.decode(probe[-1], sequence=1)


def relative_error(got: Array, expected: Array) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def run(folder: Path, library: Library, probe: Probe | None, settings: Settings) -> Run:
    target, path = Target.parse(library.target), folder / library.path
    if library.compiler == "tvm":
        call = partial(
            _run_here,
            folder,
            path,
            bool(target.sm),
            probe.tokens if probe else [],
            settings.thread_count,
        )
        answer, logits = isolated(call, f"Running {target}", settings.check_timeout)
    else:
        tokens = probe.tokens if probe else Dialogue(folder).prompt(QUESTION)[:16]
        logits = np.array(mlc.run_library(settings, "logits", folder, path, target, probe=tokens))
        if not np.isfinite(logits).all():
            raise CheckError(
                f"The {target} library gave logits that are not finite. Try q4f32_1 or q0f32."
            )
        answer = mlc.run_library(
            settings, "answer", folder, path, target, question=QUESTION, tokens=_TOKENS
        )
    error = relative_error(logits, probe.logits) if probe and logits is not None else None
    if error is not None and not error <= MAX_LOGIT_ERROR:
        raise CheckError(
            f"The {target} library's logits differ by {error:.1%} from those of its own weights, "
            f"and {MAX_LOGIT_ERROR:.0%} is allowed. It does not compute this model; try the other "
            "compiler, or q4f32_1 if the model outgrows float16."
        )
    gpu = find_gpu() if target.sm else None
    device = f"GPU sm{gpu.sm}" if gpu else f"CPU {target.cpu}"
    return Run(
        target=library.target, device=device, prompt=QUESTION, answer=answer, logit_error=error
    )
