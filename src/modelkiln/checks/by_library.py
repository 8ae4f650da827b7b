"""Scores weights that we cannot read, by running their library beside the source."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from modelkiln._util.machine import scratch_folder
from modelkiln._util.tensors import Array
from modelkiln.backends.base import Compiler, Trial
from modelkiln.checks.scoring import REVISION
from modelkiln.reference import evaluation, texts
from modelkiln.reference.pretrained import lay_out
from modelkiln.reference.process import with_torch
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.probe import divergence
from modelkiln.source import Source
from modelkiln.source.vocabulary import Vocabulary
from modelkiln.store.records import Measuring, Quality
from modelkiln.targets import Target

_ON_GPU, _ON_CPU = 1024, 64
"""The tokens to score. A library takes one at a time, and mlc-llm's are slow on a CPU."""


def _budget(target: Target) -> int:
    return _ON_GPU if target.sm else _ON_CPU


def method(target: Target, context: int) -> Measuring:
    return Measuring(revision=REVISION, sequence=min(texts.SEQUENCE, context, _budget(target)))


def score(
    source: Source,
    vocabulary: Vocabulary,
    compiler: Compiler,
    target: Target,
    folder: Path,
    sample: texts.Text,
) -> Quality | str:
    """The quality of a folder's weights as its library runs them, or why it cannot be measured."""
    settings, dialogue = compiler.settings, Dialogue(folder)
    how = method(target, dialogue.context)
    tokens = dialogue.encode(sample.content)
    pieces = texts.sequences(tokens, vocabulary.start, how.sequence or 0, _budget(target))

    def positions(files: dict[Path, list[int]]) -> Iterator[tuple[Array, Array, int]]:
        for path, piece in files.items():
            _, logits = compiler.run(folder, target, Trial([], [[token] for token in piece[:-1]]))
            yield from zip(logits, np.load(path, mmap_mode="r")[:-1], piece[1:], strict=True)

    with scratch_folder(settings.scratch) as scratch:
        files = {scratch / f"{number}.npy": piece for number, piece in enumerate(pieces)}
        saved = lay_out(source, scratch, weights=True)
        saving = partial(evaluation.save_logits, saved, files, settings.thread_count)
        if obstacle := with_torch(saving, "Measuring quality"):
            return obstacle
        figures = _figures(positions(files), vocabulary.active_size)
    about = {"text": sample.name, "text_sha256": sample.sha256, "source_read_by": "transformers"}
    return Quality.model_validate(figures | about | {"method": how, "library": str(target)})


def _figures(positions: Iterable[tuple[Array, Array, int]], active: int) -> dict[str, float]:
    """Perplexity, KL and top-1 agreement over the `active` tokens, since either side may pad."""
    rows = []
    for ours, theirs, following in positions:
        pair = np.array([ours[:active], theirs[:active]], float)
        losses = np.logaddexp.reduce(pair, axis=1) - pair[:, following]
        rows.append((*losses, divergence(*pair), pair[0].argmax() == pair[1].argmax()))
    loss, source_loss, kl, top1 = np.mean(rows, axis=0).tolist()
    return {
        "tokens": len(rows),
        "perplexity": math.exp(min(loss, 80)),
        "source_perplexity": math.exp(min(source_loss, 80)),
        "kl": kl,
        "top1": top1,
    }
