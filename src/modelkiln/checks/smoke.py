"""Loads an artifact as a consumer would, has it answer a question, and judges its logits."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modelkiln._util.gpu import device_name
from modelkiln._util.tensors import Array
from modelkiln.backends.base import Compiler, Trial
from modelkiln.checks.answers import Question
from modelkiln.errors import CheckError
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.probe import (
    ANSWER_TOKENS,
    MAX_DIVERGENCE,
    MAX_LOGIT_ERROR,
    Probe,
    divergence,
    relative_error,
)
from modelkiln.store.records import Run
from modelkiln.targets import Target
from modelkiln.weights.design import Design

QUESTION = "What is the capital of France?"
_OPENING = "The capital of France is"
"""The prompt for a base model, which would go on from a question with blank lines."""
_PASSAGE = "A kiln is an oven that is hot enough to turn clay into pottery, bricks or tiles. It"
_PROBE, _TAIL = 32, 48
_USUAL, _LONGEST = 256, _PROBE + 1024 + _TAIL
_WORK = 4e11
"""The most tokens times weights in a trial: a minute or two on a builder's CPU."""
_ROUNDINGS = 4
"""A library's allowed KL, as a multiple of what float16 alone costs the model."""


@dataclass(frozen=True)
class Expected:
    """What the stored weights give without a library, after each number of tokens in `ends`."""

    tokens: list[int]
    ends: list[int]
    logits: Array
    """The logits at the last of `ends`, or at all of them."""
    rounded: Array | None
    """The same logits, with every result rounded as the library's format allows."""

    @classmethod
    def recorded(cls, folder: Path) -> "Expected":
        """The logits that a folder's probe recorded from a library that has passed."""
        probe, chunk = Probe.load(folder), Dialogue(folder).config["prefill_chunk_size"]
        return cls(probe.tokens, _ends(len(probe.tokens), chunk), probe.logits[None], None)

    def divergence_of(self, logits: Array) -> float:
        return float(np.mean([divergence(*pair) for pair in zip(logits, self.logits, strict=True)]))

    def limit(self, compiler: Compiler) -> float:
        if self.rounded is None or not np.isfinite(self.rounded).all():
            return MAX_DIVERGENCE
        return compiler.max_kl + _ROUNDINGS * self.divergence_of(self.rounded)


def _ends(length: int, chunk: int) -> list[int]:
    """Where a trial's steps end: short ones at its start and end, and whole chunks between."""
    probe, tail = min(_PROBE, length), max(length - _TAIL, 0)
    wanted = {0, 2, 3, 4, probe - 1, probe, tail, length}
    wanted |= {n for n in range(tail, length) if n % 8 < 4}
    marks = sorted(n for n in wanted if n <= length)
    return [min(n + chunk, b) for a, b in pairwise(marks) for n in range(a, b, chunk)]


def trial_ends(design: Design) -> list[int]:
    """The ends of a trial's steps, which go past a prefill chunk if context and time allow."""
    context, chunk = design.limits.context, design.limits.prefill_chunk
    weights = sum(map(design.transformer.used_weights, design.transformer.params()))
    affordable = min(max(int(_WORK / weights), _PROBE + _TAIL), _LONGEST)
    past = _PROBE + chunk + _TAIL
    wanted = max(past, _USUAL) if chunk < context and past <= affordable else _USUAL
    return _ends(min(wanted, affordable, context), chunk)


def _passage(folder: Path) -> tuple[list[int], list[int]]:
    dialogue = Dialogue(folder)
    tokens = dialogue.bare_prompt(_PASSAGE)[: min(dialogue.context, _PROBE)]
    return tokens, _ends(len(tokens), dialogue.config["prefill_chunk_size"])


class Tried(NamedTuple):
    run: Run
    probe: Probe
    """The logits for devices to be held to."""
    answers: list[str]
    logits: Array
    """Those after each step."""


def steps_of(tokens: list[int], ends: list[int]) -> list[list[int]]:
    return [tokens[start:end] for start, end in pairwise([0, *ends])]


def run(
    compiler: Compiler,
    folder: Path,
    target: Target,
    expected: Expected | None,
    more: list[Question],
    adapter: str | None = None,
) -> Tried:
    """Run a library on a trial and some `more` questions, and hold it to what is `expected`."""
    tokens, ends = (expected.tokens, expected.ends) if expected else _passage(folder)
    prompt = QUESTION if Dialogue(folder).has_turns else _OPENING
    asked = [(prompt, ANSWER_TOKENS), *((question.text, question.limit) for question in more)]
    trial = Trial(asked, steps_of(tokens, ends), adapter)
    (answer, *answers), logits = compiler.run(folder, target, trial)
    ran = Run(target=str(target), device=device_name(target), prompt=prompt, answer=answer)
    if expected:
        judged = logits[-len(expected.logits) :]
        ran.kl, ran.positions = expected.divergence_of(judged), len(judged)
        ran.logit_error = relative_error(judged, expected.logits)
        limit = expected.limit(compiler)
        if not (ran.kl <= limit and ran.logit_error <= MAX_LOGIT_ERROR):
            raise CheckError(
                f"The {target} library's logits differ by {ran.logit_error:.1%} from those of its "
                f"own weights, with a KL of {ran.kl:.4f} over {len(judged)} positions, and "
                f"{MAX_LOGIT_ERROR:.0%} and {limit:.4f} are allowed. It does not compute "
                "this model; try the other compiler, or q4f32_1 if the model outgrows float16."
            )
    probe = min(_PROBE, len(tokens))
    return Tried(ran, Probe(tokens[:probe], logits[ends.index(probe)]), answers, logits)
