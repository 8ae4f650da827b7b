"""Runs a folder's library on this device, and holds it to what the build recorded."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from modelkiln._util.gpu import device_name
from modelkiln._util.isolate import isolated, peak_memory
from modelkiln.errors import CheckError, InputError
from modelkiln.runtime.chat.chat_config import is_pooled
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.engine.checks import require_shortcuts_agree
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.vm import free_gpu_memory
from modelkiln.runtime.folder import Checked, check_folder, open_encoder, open_model
from modelkiln.runtime.image_probe import require_image_logits
from modelkiln.runtime.pooling import probe as pooling_probe
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.probe import (
    ADVICE,
    ANSWER_TOKENS,
    PROBE_FILE,
    AdapterProbe,
    Probe,
)
from modelkiln.settings import Settings
from modelkiln.store.records import Run, Version
from modelkiln.targets import Target

CAPACITY = 512
"""The tokens of KV cache that a self-test needs."""
_TIMED = 32
_TIE = 0.1
"""The gap under which two logits may come in either order on another device."""


@dataclass(frozen=True)
class Report:
    target: str
    device: str
    against: str
    """What the library was held to: `logits`, `answer`, `vectors` or `scores`."""
    logit_error: float | None
    kl: float | None
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None
    """None for an embedder or a reranker."""
    peak_memory: int
    gpu_memory: int | None

    @property
    def tokens_per_second(self) -> float:
        return self.decode_tokens_per_second or self.prefill_tokens_per_second


def selftest(folder: Path, wanted: str | None, settings: Settings, key: Path | None) -> Report:
    """Test a folder's library in another process, so that even a crash ends in a message."""
    check = partial(_check, folder, wanted, settings.thread_count, key)
    return isolated(check, "The library", settings.check_timeout)


def _check(folder: Path, wanted: str | None, threads: int, public_key: Path | None) -> Report:
    checked = check_folder(folder, wanted, public_key)
    run = _run_pooled if is_pooled(folder) else _run
    return run(folder, *checked, threads)


def _run_pooled(folder: Path, _: Version, target: Target, threads: int) -> Report:
    form, free = InputFormat.of_folder(folder), free_gpu_memory() if target.sm else 0
    encoder = open_encoder(folder, target, form, threads)
    return Report(
        target=str(target),
        device=device_name(target),
        against="vectors" if form.task == "embedding" else "scores",
        logit_error=pooling_probe.require_as_recorded(encoder, form, folder, target),
        kl=None,
        prefill_tokens_per_second=pooling_probe.speed(encoder, form),
        decode_tokens_per_second=None,
        peak_memory=peak_memory(),
        gpu_memory=free - free_gpu_memory() if target.sm else None,
    )


def _has_logits(version: Version) -> bool:
    return any(file.path == PROBE_FILE for file in version.files)


def can_test(version: Version) -> bool:
    """Whether a version's build recorded anything to hold its library to."""
    return _has_logits(version) or bool(version.checks.runs)


def _run(folder: Path, version: Version, target: Target, threads: int) -> Report:
    dialogue = Dialogue(folder)
    if not can_test(version):
        raise InputError(
            f"The build of {version.name} recorded neither logits nor an answer. Build it again "
            "with --force, or try it with `kiln chat`."
        )
    free = free_gpu_memory() if target.sm else 0
    checked = Checked(version, target)
    model = open_model(
        folder,
        target,
        threads=threads,
        capacity=CAPACITY,
        draft=checked.has_draft,
        adapters=checked.adapters,
    )
    error, kl = require_as_built(model, dialogue, folder, checked)
    prefill, decode = speeds(model)
    return Report(
        target=str(target),
        device=device_name(target),
        against="logits" if _has_logits(version) else "answer",
        logit_error=error,
        kl=kl,
        prefill_tokens_per_second=prefill,
        decode_tokens_per_second=decode,
        peak_memory=peak_memory(),
        gpu_memory=free - free_gpu_memory() if target.sm else None,
    )


def require_as_built(
    model: Model, dialogue: Dialogue, folder: Path, checked: Checked
) -> tuple[float, float] | tuple[None, None]:
    """Hold a model to its build's record. Returns the logits' error and KL, if it has logits."""
    if not _has_logits(checked.record):
        _require_answer(model, dialogue, checked.record.checks.runs[0])
        return None, None
    probe = Probe.load(folder)
    logits = model.logits_after(probe.tokens)
    error, kl = probe.require(logits, f"The {checked.target} library's logits")
    if dialogue.image_processor:
        require_image_logits(model, dialogue.image_processor, folder, checked.target)
    require_shortcuts_agree(model, probe.tokens)
    for name in checked.adapters:
        own = AdapterProbe.load(folder, name)
        base = logits if own.tokens == probe.tokens else model.logits_after(own.tokens)
        own.require(name, base, model.logits_after(own.tokens, name))
    return error, kl


def _require_answer(model: Model, dialogue: Dialogue, run: Run) -> None:
    """Require the recorded answer from greedy decoding, with each tie going that answer's way."""
    logits = model.prefill(model.fitted(dialogue.prompt(run.prompt), ANSWER_TOKENS))
    made: list[int] = []

    def agrees(token: int) -> bool:
        if token in dialogue.stop_ids:
            return dialogue.detokenizer().decode(made) == run.answer
        return run.answer.startswith(dialogue.detokenizer().decode([*made, token]).rstrip("\ufffd"))

    for _ in range(min(ANSWER_TOKENS, model.max_model_len - 1)):
        top = model.top(logits)
        tied = [top, *np.flatnonzero(logits >= logits[top] - _TIE).tolist()]
        token = next(filter(agrees, tied), top)
        if token in dialogue.stop_ids:
            break
        made.append(token)
        logits = model.decode(token)
    model.remove_sequence()
    if (answer := dialogue.detokenizer().decode(made)) != run.answer:
        raise CheckError(
            f"The library answers {answer!r}, and the build recorded {run.answer!r}. {ADVICE}"
        )


def speeds(model: Model) -> tuple[float, float]:
    """Tokens a second, in prefill and then in decode."""
    count = max(min(_TIMED, model.max_model_len // 3), 1)
    start = time.perf_counter()
    model.prefill([0] * 2 * count)
    middle = time.perf_counter()
    for _ in range(count):
        model.decode(0)
    end = time.perf_counter()
    model.remove_sequence()
    return 2 * count / (middle - start), count / (end - middle)
