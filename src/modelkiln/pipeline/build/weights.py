"""A build's weights: copied from an earlier version if they can be, or converted."""

import logging
import time
from contextlib import suppress
from itertools import pairwise

from modelkiln.errors import InputError, KilnError, MissingObjectError
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build_plan import BuildPlan, Conversion
from modelkiln.pipeline.model import SourceModel
from modelkiln.runtime.shards import is_weight_file, read_shards, weight_files
from modelkiln.source import WEIGHTS_REVISION
from modelkiln.store import Store, builds
from modelkiln.store.builds import Part
from modelkiln.store.index import read_index
from modelkiln.store.records import Version, Weights
from modelkiln.store.transfer import download_all
from modelkiln.weights.change_of_basis import BASIS_FILE, ChangeOfBasis
from modelkiln.weights.design import Design
from modelkiln.weights.packing import stored_bits
from modelkiln.weights.tower import convert_tower

log = logging.getLogger(__name__)


def make_weights(
    plan: BuildPlan, model: SourceModel, attempt: Attempt
) -> tuple[Weights, Part | None]:
    """Put the weights in the attempt's folder, and describe them.

    The Part is that of reused weights whose figures still hold.
    """
    spec, source = plan.spec, model.source
    part = _stored(attempt.store, plan.weights.key) if plan.reuse_weights else None
    needs_basis = spec.adapters or model.image_processor
    lacks_basis = part and needs_basis and plan.weights.calibrated and not part.basis
    if part and not lacks_basis and attempt.reuse(part, "weights"):
        weights = with_basis_of(part, plan.weights, attempt)
        if part.source_revision >= WEIGHTS_REVISION or spec.gen_config_only:
            return weights, part
        model.converter.require_weights(fetch=True)
        return weights, None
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
        plain = ", in q4f16_1" if plan.weights.budget else ""
        raise KilnError(
            f"{error} Nothing is published, and the next run calibrates again. To make do with "
            f'less, set {lighter}"calibrate": false{plain}.'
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
    path = attempt.folder / BASIS_FILE
    return conversion.weights.model_copy(
        update={"basis": attempt.upload(path) if path.exists() else None}
    )


def with_stored_bits(weights: Weights, model: SourceModel, attempt: Attempt) -> Weights:
    """Weights of q4f16_mix with their widths, as the shards in the attempt's folder have them."""
    if not (weights.budget and model.design):
        return weights
    bits = stored_bits(read_shards(attempt.folder), model.design.transformer.params())
    return weights.model_copy(update={"bits": bits})


def with_basis_of(part: Part, weights: Weights, attempt: Attempt) -> Weights:
    """Copy the basis of reused weights. If it is lost, later adapters will have them made again."""
    basis = None
    if part.basis:
        with suppress(MissingObjectError):
            attempt.store.copy(part.prefix + part.basis.path, attempt.prefix + part.basis.path)
            basis = part.basis
    return weights.model_copy(update={"basis": basis})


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
        basis=version.weights.basis,
        quality=checks.measured,
        source_answers={
            a.key: a.source_answer for a in checks.answers if a.source_answer is not None
        },
        source_revision=checks.source_revision,
    )


def basis_of(weights: Weights, attempt: Attempt) -> ChangeOfBasis:
    """What calibration did to the weights that an attempt has, if anything."""
    if not weights.calibrated:
        return ChangeOfBasis()
    if not weights.basis:
        raise KilnError(
            "The weights' basis is gone from the store since the plan. Start a new run."
        )
    download_all(attempt.store, attempt.prefix, [weights.basis], attempt.folder)
    return ChangeOfBasis.load(attempt.folder)


def add_tower(model: SourceModel, design: Design, basis: ChangeOfBasis, attempt: Attempt) -> None:
    """Put the image tower in the attempt's folder. That is only a cast, so none is reused."""
    with attempt.step("convert the image tower") as step:
        cache = model.converter.settings.cache
        for path in convert_tower(design, model.source.tensors(), basis, attempt.folder, cache):
            step.bytes += path.stat().st_size
            attempt.send(path)
