"""Whether a version that the store has will do for a build."""

from modelkiln._util.machine import scratch_folder
from modelkiln.checks import gate, scoring
from modelkiln.manifest import BuildSpec
from modelkiln.pipeline.changes import must_still_run
from modelkiln.pipeline.model import SourceModel
from modelkiln.pipeline.plan.targets import Assignment
from modelkiln.reference import texts
from modelkiln.settings import Settings
from modelkiln.store.records import File, Version, Weights


def why_outdated(
    found: Version,
    spec: BuildSpec,
    weights: Weights,
    assignments: list[Assignment],
    settings: Settings,
    *,
    default_targets: bool,
) -> str | None:
    """Why a whole version with the right key must be built again, or None if it need not."""
    builders = {str(target): each.builder for each in assignments for target in each.compilers}
    if weights.calibrated and not found.weights.calibrated:
        return "its calibration had failed"
    if not default_targets and {library.target for library in found.libraries} != builders.keys():
        return "targets changed"  # its builder had added one for its own GPU
    must_run = settings.require_run and must_still_run(found.libraries, one_gpu=default_targets)
    # A library that has been given a builder since may be able to run there.
    may_run = any(
        library.not_run and builders.get(library.target) not in (None, library.builder)
        for library in found.libraries
    )
    if must_run or may_run or not _has_figures(found, spec):
        return "it needs checks that it has not had"
    return None


def _has_figures(found: Version, spec: BuildSpec) -> bool:
    """Whether a version has the quality figures that the task's limits judge."""
    quality, parity = found.checks.measured, found.checks.parity
    if parity and gate.must_measure(spec):
        return parity.text_sha256 == texts.evaluation(spec.evaluation_text).sha256
    if not gate.must_measure(spec) or (quality and found.weights.commit != found.source.commit):
        return True
    return (
        quality is not None
        and quality.method.revision == scoring.REVISION
        and quality.text_sha256 == texts.evaluation(spec.evaluation_text).sha256
    )


def require_limits(found: Version, spec: BuildSpec) -> None:
    """Hold a version to the task's limits, which may have been added since it was built."""
    if quality := found.checks.measured:
        gate.require_quality(quality, spec.quality, None)
    gate.require_other_figures(found.checks, spec.quality)
    for name, adapter in found.adapters.items():
        gate.require_adapter_quality(name, adapter, spec.quality)


def is_untouched(found: Version, model: SourceModel, library_keys: set[str]) -> bool:
    """Whether a version from before a correction to the reading of sources would come out the same.

    That shows only in a model's files, and a key is made without those. A source that the
    correction refuses is refused here.
    """
    vouched = model.spec.gen_config_only or model.converter.require_weights()
    if not vouched or library_keys != {each.key for each in found.libraries}:
        return False
    made = config_files(model)
    return made is not None and all(file in found.files for file in made)


def config_files(model: SourceModel) -> list[File] | None:
    """The files of a version that need no weight or compiler, unless mlc-llm must write them."""
    if not (model.design and model.prompt.template):
        return None
    with scratch_folder(model.converter.settings.scratch) as folder:
        return [File.of(folder / name) for name in model.write_config(folder)]
