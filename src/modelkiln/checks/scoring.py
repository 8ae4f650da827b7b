"""Has transformers judge a build's folder against its source."""

from dataclasses import dataclass
from pathlib import Path

from modelkiln._util.machine import scratch_folder
from modelkiln.checks.smoke import Expected, trial_ends
from modelkiln.reference import texts
from modelkiln.reference.judge import Hearing
from modelkiln.reference.process import with_torch
from modelkiln.reference.view import lay_out
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.source.prompts import Prompt
from modelkiln.store.records import Quality
from modelkiln.weights.design import Design


@dataclass(frozen=True)
class Scored:
    quality: Quality | None
    expected: Expected


def score(
    source: Source,
    design: Design,
    prompt: Prompt,
    folder: Path,
    sample: texts.Text,
    settings: Settings,
    *,
    against_source: bool,
    nearest: bool,
) -> Scored:
    """`nearest` is whether the weights were rounded one by one."""
    ends = trial_ends(design)
    with scratch_folder(settings.scratch) as scratch:
        view = lay_out(source, scratch, weights=against_source)
        unpacked = source.tensors() if against_source and view.dtype is None else None
        hearing = Hearing(
            view, design, folder, sample.content, settings, prompt.proven, ends, nearest, unpacked
        )
        verdict = with_torch(hearing, "Measuring quality")
    about = {
        "text": sample.name,
        "text_sha256": sample.sha256,
        "source_read_by": "modelkiln" if unpacked else "transformers",
    }
    quality = Quality.model_validate(about | verdict.figures) if verdict.figures else None
    rounded = verdict.exact if "f32" in design.quantization else verdict.rounded
    return Scored(quality, Expected(verdict.tokens, ends, verdict.exact, rounded))
