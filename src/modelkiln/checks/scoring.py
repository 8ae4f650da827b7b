"""Scores the stored weights against their source."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from modelkiln._util.tensors import Array
from modelkiln.checks.smoke import probe_length
from modelkiln.reference import texts
from modelkiln.reference.process import with_torch
from modelkiln.runtime.dialogue import Dialogue
from modelkiln.runtime.probe import Probe
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.store.records import Quality
from modelkiln.weights.design import Design

EVALUATION_TOKENS = 2048


@dataclass(frozen=True)
class Scored:
    quality: Quality | None
    probe: Probe


def _measure(*arguments: Any) -> tuple[dict[str, float] | None, Array]:
    from modelkiln.reference.compare import measure

    return measure(*arguments)


def score(
    source: Source,
    design: Design,
    folder: Path,
    sample: texts.Text,
    settings: Settings,
    *,
    against_source: bool,
) -> Scored:
    """Read the weights back from `folder`, and run them in transformers."""
    dialogue, length = Dialogue(folder), min(texts.SEQUENCE, design.limits.context)
    pieces = texts.sequences(
        dialogue.encode(sample.content), dialogue.prefix, length, EVALUATION_TOKENS
    )
    probe = pieces[0][: probe_length(design.limits.prefill_chunk)]
    tensors = source.tensors() if against_source else None
    call = partial(
        _measure,
        source.config,
        design,
        folder,
        tensors,
        pieces,
        len(probe),
        settings,
    )
    figures, logits = with_torch(call, "Measuring quality")
    about = {"text": sample.name, "text_sha256": sample.sha256}
    quality = Quality.model_validate(about | figures) if figures else None
    return Scored(quality, Probe(probe, logits))
