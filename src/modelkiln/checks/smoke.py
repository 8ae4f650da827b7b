"""Loads an artifact as a consumer would, and has it answer a question."""

from pathlib import Path

from modelkiln._util.gpu import device_name
from modelkiln.backends.base import Compiler, Trial
from modelkiln.errors import CheckError
from modelkiln.runtime.dialogue import Dialogue
from modelkiln.runtime.probe import ANSWER_TOKENS, MAX_LOGIT_ERROR, Probe, relative_error
from modelkiln.store.records import Run
from modelkiln.targets import Target

QUESTION = "What is the capital of France?"
_PASSAGE = "A kiln is an oven that is hot enough to turn clay into pottery, bricks or tiles. It"
_PROBE_TOKENS = 32


def probe_length(prefill_chunk: int) -> int:
    """mlc-llm's libraries take the probe in one step, and ours need two tokens."""
    return min(_PROBE_TOKENS, max(prefill_chunk, 2))


def _probe_tokens(folder: Path) -> list[int]:
    dialogue = Dialogue(folder)
    length = min(dialogue.context, probe_length(dialogue.config["prefill_chunk_size"]))
    return (dialogue.prefix + dialogue.encode(_PASSAGE))[:length]


def run(compiler: Compiler, folder: Path, target: Target, probe: Probe | None) -> tuple[Run, Probe]:
    """`probe` was computed without a library. Also returns what this one gave."""
    tokens = probe.tokens if probe else _probe_tokens(folder)
    answer, logits = compiler.run(folder, target, Trial(QUESTION, ANSWER_TOKENS, tokens))
    error = relative_error(logits, probe.logits) if probe else None
    if error is not None and not error <= MAX_LOGIT_ERROR:
        raise CheckError(
            f"The {target} library's logits differ by {error:.1%} from those of its own weights, "
            f"and {MAX_LOGIT_ERROR:.0%} is allowed. It does not compute this model; try the other "
            "compiler, or q4f32_1 if the model outgrows float16."
        )
    device = device_name(target)
    ran = Run(target=str(target), device=device, prompt=QUESTION, answer=answer, logit_error=error)
    return ran, Probe(tokens, logits)
