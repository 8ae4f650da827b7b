"""Has transformers judge a build's folder against its source."""

from dataclasses import dataclass
from pathlib import Path

from modelkiln._util.machine import scratch_folder
from modelkiln.checks.answers import Question
from modelkiln.checks.smoke import Expected, trial_ends
from modelkiln.reference import texts
from modelkiln.reference.evaluation import Evaluation, Result
from modelkiln.reference.pretrained import lay_out
from modelkiln.reference.process import with_torch
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.source.prompts import Prompt
from modelkiln.store.records import Measuring, Quality
from modelkiln.weights.design import Design

REVISION = 2
"""Raised when the same weights and text would give other figures."""


@dataclass(frozen=True)
class Scored:
    quality: Quality | None
    expected: Expected
    source_answers: dict[str, str]
    """The source's answers, by their questions' keys."""


def method(design: Design) -> Measuring:
    context = design.limits.context
    ropes = [attention.rope for attention in design.transformer.attentions.values()]
    return Measuring(
        revision=REVISION,
        sequence=min(texts.SEQUENCE, context),
        long_rotary=any(rope and rope.table(context) != rope.table(1) for rope in ropes),
    )


def score(
    source: Source,
    design: Design,
    prompt: Prompt,
    folder: Path,
    sample: texts.Text,
    questions: list[Question],
    settings: Settings,
    *,
    against_source: bool,
    nearest: bool,
) -> Scored:
    """Check and measure a folder. `nearest` is whether each weight was rounded by itself."""
    ends = trial_ends(design)
    with scratch_folder(settings.scratch) as scratch:
        saved = lay_out(source, scratch, weights=against_source)
        unpacked = against_source and saved.dtype is None
        reading = source.tensors() if unpacked or (against_source and not nearest) else None
        asked = [(question.tokens, question.limit) for question in questions]
        own, content = prompt.chat_template, sample.content
        evaluation = Evaluation(saved, design, folder, content, settings, own, ends, asked, reading)
        result = with_torch(evaluation, "Measuring quality")
    return scored(result, design, sample, questions, by_transformers=not unpacked)


def scored(
    result: Result,
    design: Design,
    sample: texts.Text,
    questions: list[Question],
    *,
    by_transformers: bool,
) -> Scored:
    """An evaluation's result, with how it was measured."""
    about = {
        "method": method(design),
        "text": sample.name,
        "text_sha256": sample.sha256,
        "source_read_by": "transformers" if by_transformers else "modelkiln",
    }
    quality = Quality.model_validate(about | result.figures) if result.figures else None
    rounded = result.exact if "f32" in design.quantization else result.rounded
    said = {q.key: answer for q, answer in zip(questions, result.answers, strict=False)}
    return Scored(quality, Expected(result.tokens, trial_ends(design), result.exact, rounded), said)
