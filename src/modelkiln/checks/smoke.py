"""Loads an artifact as a consumer would, and has it answer a question."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelkiln._util.gpu import find_gpu
from modelkiln._util.tensors import Array
from modelkiln.backends.base import Compiler, Trial
from modelkiln.errors import CheckError
from modelkiln.store.records import Run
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


def relative_error(got: Array, expected: Array) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def run(compiler: Compiler, folder: Path, target: Target, probe: Probe | None) -> Run:
    trial = Trial(QUESTION, _TOKENS, probe.tokens if probe else [])
    answer, logits = compiler.run(folder, target, trial)
    error = relative_error(logits, probe.logits) if probe and logits is not None else None
    if error is not None and not error <= MAX_LOGIT_ERROR:
        raise CheckError(
            f"The {target} library's logits differ by {error:.1%} from those of its own weights, "
            f"and {MAX_LOGIT_ERROR:.0%} is allowed. It does not compute this model; try the other "
            "compiler, or q4f32_1 if the model outgrows float16."
        )
    gpu = find_gpu() if target.sm else None
    device = f"GPU sm{gpu.sm}" if gpu else f"CPU {target.cpu}"
    return Run(target=str(target), device=device, prompt=QUESTION, answer=answer, logit_error=error)
