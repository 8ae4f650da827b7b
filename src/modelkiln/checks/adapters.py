"""Holds a folder's adapters to PEFT, and its libraries to what each adapter does to the weights."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import numpy as np

from modelkiln._util.machine import scratch_folder
from modelkiln._util.tensors import Array
from modelkiln.backends.base import Compiler, Trial
from modelkiln.checks import scoring, smoke
from modelkiln.checks.smoke import Expected, Tried
from modelkiln.errors import CheckError
from modelkiln.reference import texts
from modelkiln.reference.adapter_evaluation import AdapterEvaluation, Saved
from modelkiln.reference.pretrained import lay_out
from modelkiln.reference.process import with_torch
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.probe import AdapterProbe
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.targets import Target
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.design import Design

_SLOPE_ERROR = 0.05
"""By how much a library may scale an adapter's effect, beyond what rounding explains."""


def score(
    base: Source,
    adapted: Mapping[str, Source],
    basis: ChangeOfBasis,
    design: Design,
    folder: Path,
    sample: texts.Text,
    settings: Settings,
) -> dict[str | None, scoring.Scored]:
    """Check and measure each adapter, given the base with it. Under None are the base's logits."""
    with scratch_folder(settings.scratch) as scratch:

        def saved(source: Source, place: str) -> Saved:
            (scratch / place).mkdir()
            pretrained = lay_out(source, scratch / place, weights=True, floats=scratch / ".floats")
            return Saved(pretrained, None if pretrained.dtype else source.tensors())

        own = saved(base, ".base")
        others = {name: saved(source, name) for name, source in adapted.items()}
        ends = smoke.trial_ends(design)
        call = AdapterEvaluation(own, others, basis, design, folder, sample.content, settings, ends)
        results = with_torch(call, "Checking the adapters")
    return {
        name: scoring.scored(result, design, sample, [], by_transformers=not own.reading)
        for name, result in results.items()
    }


def require_effect(
    target: Target, base: Tried, adapted: Tried, before: Expected | None, after: Expected | None
) -> None:
    """Check that an adapter moves a library's logits, and as far as it moves the weights' own.

    `before` and `after` have those of the weights, without it and with it, if they were scored.
    """
    moved = (adapted.logits - base.logits).astype(float)
    if not (before and after):
        if not moved.any():
            raise CheckError(f"it has no effect on the {target} library. Check its training.")
        return
    wanted = (after.logits - before.logits).astype(float)
    effect = np.linalg.norm(wanted)
    rounding = max(np.linalg.norm(base.logits - before.logits), 1e-6 * np.linalg.norm(after.logits))
    if not effect > rounding:
        raise CheckError(
            f"it has no effect: it moves the logits by less than the {target} library's rounding "
            "does. Check that the trained weights were saved."
        )
    slope = np.vdot(moved, wanted) / effect**2
    if not abs(slope - 1) <= _SLOPE_ERROR + rounding / effect / 2:
        raise CheckError(
            f"the {target} library gives it {slope:.2f} times the effect that it has on the "
            "library's own weights. Merge the adapter, and report it."
        )


def require_as_recorded(
    compiler: Compiler, folder: Path, target: Target, names: Iterable[str]
) -> None:
    """Hold a library that a later stage adds to the recorded logits of some adapters."""
    chunk = Dialogue(folder).config["prefill_chunk_size"]

    @cache
    def logits(adapter: str | None, *tokens: int) -> Array:
        last = len(tokens) - 1
        steps = smoke.steps_of(list(tokens), [*range(chunk, last, chunk), last, last + 1])
        return np.asarray(compiler.run(folder, target, Trial([], steps, adapter))[1][-1])

    for name in names:
        probe = AdapterProbe.load(folder, name)
        probe.require(name, logits(None, *probe.tokens), logits(name, *probe.tokens))
