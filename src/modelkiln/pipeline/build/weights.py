"""A build's weights: copied from an earlier version if they can be, or converted."""

import logging
import time
from itertools import pairwise

from modelkiln.errors import InputError, KilnError
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build_plan import BuildPlan, Conversion
from modelkiln.pipeline.model import SourceModel
from modelkiln.runtime.shards import is_weight_file, weight_files
from modelkiln.source import WEIGHTS_REVISION
from modelkiln.store import Store, builds
from modelkiln.store.builds import Part
from modelkiln.store.index import read_index
from modelkiln.store.records import Version, Weights

log = logging.getLogger(__name__)


def make_weights(
    plan: BuildPlan, model: SourceModel, attempt: Attempt
) -> tuple[Weights, Part | None]:
    """Put the weights in the attempt's folder, and describe them.

    The Part is that of reused weights whose figures still hold.
    """
    spec, source = plan.spec, model.source
    part = _stored(attempt.store, plan.weights.key) if plan.reuse_weights else None
    if part and attempt.reuse(part, "weights"):
        if part.source_revision >= WEIGHTS_REVISION or spec.gen_config_only:
            return plan.weights, part
        model.converter.require_weights(fetch=True)
        return plan.weights, None
    if spec.gen_config_only:
        raise InputError(
            f"The published weights of {spec.name} are gone or damaged. Remove gen_config_only."
        )
    with attempt.step("fetch") as step:
        source.make_room()
        source.fetch(source.weight_files)
        step.bytes = source.weight_bytes
    try:
        return _first_that_works(plan.conversions, model, attempt), None
    except KilnError as error:
        if isinstance(error, InputError) or not plan.weights.calibrated:
            raise
        lighter = "KILN_CALIBRATION=light, or " if plan.weights.effort == "full" else ""
        raise KilnError(
            f"{error} Nothing is published, and the next run calibrates again. To make do with "
            f'less, set {lighter}"calibrate": false.'
        ) from error


def _first_that_works(
    conversions: list[Conversion], model: SourceModel, attempt: Attempt
) -> Weights:
    start = time.monotonic()
    for conversion, fallback in pairwise(conversions):
        try:
            return _convert(conversion, model, attempt, start)
        except KilnError as error:
            log.warning("%s: making weights %s instead. %s", attempt.name, fallback.weights, error)
    return _convert(conversions[-1], model, attempt, start)


def _convert(conversion: Conversion, model: SourceModel, attempt: Attempt, start: float) -> Weights:
    left = conversion.seconds and max(conversion.seconds - (time.monotonic() - start), 1)
    method = conversion.load_method().for_build(attempt.name, left)
    with attempt.step(method.step) as step:
        model.converter.convert(method, attempt.folder, attempt.send)
        step.bytes = sum(path.stat().st_size for path in weight_files(attempt.folder))
    return conversion.weights


def _stored(store: Store, key: str) -> Part | None:
    index = read_index(store)
    published = (weights_of(entry) for entry in index.entries() if entry.weights.key == key)
    return builds.find_part(store, index, key) or next(published, None)


def weights_of(version: Version) -> Part:
    """A version's weights with their figures, for other builds to reuse."""
    files = [file for file in version.files if is_weight_file(file.path)]
    checks = version.checks
    return Part(
        prefix=version.prefix,
        files=files,
        quality=checks.measured,
        source_answers={
            a.key: a.source_answer for a in checks.answers if a.source_answer is not None
        },
        source_revision=checks.source_revision,
    )
