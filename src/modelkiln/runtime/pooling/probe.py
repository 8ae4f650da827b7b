"""The vectors or scores that a build records, for devices and later versions to be held to."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.runtime.pooling.encoder import Encoder, Input
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.probe import ADVICE, relative_error
from modelkiln.store.pooling_records import POOLING_PROBE_FILE, PoolingProbe
from modelkiln.targets import Target

MAX_ERROR = 0.02
"""The relative error allowed. float16 gives about 0.002, and a wrong mask or pooling over 0.1."""


def probe_inputs(form: InputFormat, texts: Sequence[str]) -> list[Input]:
    """A reranker takes the first text for a query about the others."""
    if form.task == "rerank":
        return form.ranking(texts[0], texts[1:], form.context)
    return [form.text(text, truncate=form.context) for text in texts]


def probe_results(encoder: Encoder, form: InputFormat, texts: Sequence[str]) -> Array:
    return form.vectors(encoder.encode(probe_inputs(form, texts)))


def require_as_recorded(encoder: Encoder, form: InputFormat, folder: Path, target: Target) -> float:
    """Hold a library to a folder's probe, and return its relative error."""
    probe = PoolingProbe.model_validate_json((folder / POOLING_PROBE_FILE).read_bytes())
    error = relative_error(probe_results(encoder, form, probe.texts), np.array(probe.results))
    if not error <= MAX_ERROR:
        raise CheckError(
            f"The {target} library's results differ by {error:.1%} from those that the build "
            f"recorded, and {MAX_ERROR:.0%} is allowed. {ADVICE}"
        )
    return error


def speed(encoder: Encoder, form: InputFormat) -> float:
    """Tokens a second."""
    inputs, start = [Input([0] * min(form.context, 32))] * 8, time.perf_counter()
    encoder.step(inputs)
    return sum(len(each.ids) for each in inputs) / (time.perf_counter() - start)
