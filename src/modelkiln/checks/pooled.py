"""Holds an embedder's or a reranker's libraries to sentence-transformers, and measures them."""

import math
import re
import textwrap
from contextlib import closing
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modelkiln._util.gpu import device_name
from modelkiln._util.machine import scratch_folder
from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.reference import texts
from modelkiln.reference.pooled import Judged, PooledEvaluation, Search
from modelkiln.reference.pretrained import lay_out
from modelkiln.reference.process import with_torch
from modelkiln.runtime.folder import start_encoder
from modelkiln.runtime.pooling import probe
from modelkiln.runtime.pooling.encoder import unit
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.probe import relative_error
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.store.pooling_records import POOLING_PROBE_FILE, Parity, PoolingProbe
from modelkiln.store.records import Run
from modelkiln.targets import Target
from modelkiln.weights.design import Design

_PROBE_TEXTS = [
    "How hot does a kiln get?",
    "A pottery kiln reaches about 1,200 degrees.",
    "The train to Lyon leaves at a quarter past six.",
    "Whisk the eggs, and then fold in the flour.",
    "def area(r): return 3.14159 * r ** 2",
    "The tenant must give two months' notice in writing.",
    "Der Hund schläft unter dem Küchentisch.",
    "明日の天気は晴れです。",
    "Bees tell each other where flowers are by dancing, and the angle of the dance is a bearing.",
    "Invoice 4471 is overdue",
    "Take one tablet twice a day, with food.",
    "Interest rates rose for the third quarter running.",
]
"""Every release must record these, or it could not compare its vectors with an earlier one's."""
_SENTENCES, _NEIGHBOURS, _QUERIES, _DOCUMENTS = 128, 5, 16, 8
_LONG_CHARACTERS = 4000


def _sentences(content: str) -> list[str]:
    whole = re.split(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n\n", content)
    found = list(dict.fromkeys(piece for each in whole for piece in textwrap.wrap(each, 300)))
    if len(found) < _QUERIES:
        found = textwrap.wrap(content, len(content.strip()) // (2 * _QUERIES))
    return found[:: -(-len(found) // _SENTENCES)]


def _searches(content: str, task: str) -> list[Search]:
    """What is asked of both sides. One input is long, so that it reaches the late positions."""
    sentences, long = _sentences(content), content[:_LONG_CHARACTERS]
    if task == "embedding":
        return [Search(long, sentences)]
    searches = []
    for place in range(0, len(sentences), -(-len(sentences) // _QUERIES)):
        near = (sentences * 2)[place : place + _DOCUMENTS]
        searches.append(Search(near[0][: len(near[0]) // 2 + 1], near if place else [*near, long]))
    return searches


class Expected(NamedTuple):
    sample: texts.Text
    searches: list[Search]
    judged: Judged


def judge(
    source: Source,
    design: Design,
    folder: Path,
    sample: texts.Text,
    settings: Settings,
    overridden: bool,
) -> Expected:
    """Check a folder's tokens and weights. `overridden` is whether the task set its context."""
    searches = _searches(sample.content, design.transformer.task)
    with scratch_folder(settings.scratch) as scratch:
        saved = lay_out(source, scratch, weights=True)
        call = PooledEvaluation(saved, design, folder, searches, settings.thread_count, overridden)
        return Expected(sample, searches, with_torch(call, "Measuring quality"))


def _nearest(vectors: Array) -> list[set[int]]:
    alike = unit(vectors) @ unit(vectors).T
    np.fill_diagonal(alike, -2)
    return [set(row) for row in np.argsort(-alike, kind="stable")[:, :_NEIGHBOURS].tolist()]


def _parity(ours: list[Array], expected: Expected, task: str) -> Parity:
    theirs, figures = expected.judged.source, {}
    if task == "embedding":
        cosines = (unit(ours[0]) * unit(theirs[0])).sum(1).clip(max=1)
        shared = map(set.intersection, _nearest(ours[0]), _nearest(theirs[0]))
        figures = {"cosine": cosines.mean(), "least_cosine": cosines.min()}
        figures["neighbours"] = np.mean(list(map(len, shared))) / _NEIGHBOURS
    else:
        agreeing = [
            np.sign(got[a] - got[b]) == np.sign(wanted[a] - wanted[b])
            for got, wanted in zip(ours, theirs, strict=True)
            for a, b in combinations(range(len(got)), 2)
        ]
        figures["order"] = np.mean(agreeing)
    about = {"text": expected.sample.name, "text_sha256": expected.sample.sha256}
    return Parity.model_validate(about | figures | {"inputs": sum(map(len, ours))})


def run(
    folder: Path, target: Target, expected: Expected | None, settings: Settings
) -> tuple[Run, Parity | None]:
    """Run a library, and hold it to the folder's probe. The first one records that."""
    form, (query, *documents), parity = InputFormat.of_folder(folder), _PROBE_TEXTS, None
    encoder = start_encoder(folder, target, form, settings.thread_count, settings.check_timeout)
    with closing(encoder):
        scores = form.scores(encoder.encode(form.ranking(query, documents, form.context)))
        if not np.isfinite(scores).all():
            raise CheckError(
                f"The {target} library's results are not finite. Try q4f32_1 or q0f32."
            )
        answer = documents[scores.argmax()]
        ran = Run(target=str(target), device=device_name(target), prompt=query, answer=answer)
        if expected:
            asked = (form.ranking(*search, form.context) for search in expected.searches)
            ours = [form.vectors(encoder.encode(inputs)) for inputs in asked]
            ran.logit_error = _require_its_weights(ours, expected.judged.stored, target)
            parity = _parity(ours, expected, form.task)
        if (folder / POOLING_PROBE_FILE).exists():
            probe.require_as_recorded(encoder, form, folder, target)
        else:
            results = probe.probe_results(encoder, form, _PROBE_TEXTS)
            short = [[float(f"{value:.6g}") for value in row] for row in results.tolist()]
            record = PoolingProbe(texts=_PROBE_TEXTS, results=short, prompts=form.pooling.prompts)
            (folder / POOLING_PROBE_FILE).write_bytes(record.to_bytes())
    return ran, parity


def _require_its_weights(ours: list[Array], stored: list[Array], target: Target) -> float:
    got, wanted = np.concatenate(ours), np.concatenate(stored)
    error = relative_error(got, wanted) if got.shape == wanted.shape else math.inf
    if not error <= probe.MAX_ERROR:
        raise CheckError(
            f"The {target} library's results differ by {error:.1%} from those of its own weights "
            f"in sentence-transformers, and {probe.MAX_ERROR:.0%} is allowed. It does not compute "
            "this model. Try q0f32, in case it outgrows float16, or else report it."
        )
    return error
