"""Takes a finished folder through the checks, and remembers a build that they stopped."""

from collections.abc import Iterator
from contextlib import contextmanager

from modelkiln.backends.base import Compiler
from modelkiln.checks import gate, scoring, smoke
from modelkiln.errors import CheckError
from modelkiln.pipeline import keys
from modelkiln.pipeline.job import Job
from modelkiln.pipeline.resolve import Blueprint
from modelkiln.pipeline.upload import Attempt
from modelkiln.reference import texts
from modelkiln.store import Store, builds
from modelkiln.store.records import NOT_MEASURED, Checks, Quality, Stop
from modelkiln.targets import Target


def check(
    job: Job,
    blueprint: Blueprint,
    attempt: Attempt,
    libraries: dict[Target, Compiler],
    quality: Quality | None,
) -> Checks:
    """`quality` is what reused weights scored before."""
    expected, limits = None, job.spec.quality
    if job.measure and blueprint.design:
        sample = texts.evaluation(job.spec.evaluation_text)
        known = quality and quality.text_sha256 == sample.sha256
        # The source of gen_config_only weights may have moved on, so they keep their figures.
        stale = not known and job.weights.commit == job.commit
        with attempt.step("measure quality"):
            scored = scoring.score(
                blueprint.source,
                blueprint.design,
                blueprint.prompt,
                attempt.folder,
                sample,
                blueprint.settings,
                against_source=stale,
                nearest=blueprint.method.rounds_to_nearest,
            )
        quality, expected = scored.quality or quality, scored.expected
    if quality:
        gate.require_quality(quality, limits, job.published_quality)
    elif gate.has_limits(limits):
        raise CheckError(
            "These weights were never measured, and their source has moved on. Remove "
            "gen_config_only or the quality limits."
        )
    runs, given = [], {}
    for target, compiler in libraries.items():
        with attempt.step(f"check {target}"):
            ran, given[target] = smoke.run(compiler, attempt.folder, target, expected)
        runs.append(ran)
    if given:  # devices are held to the CPU's logits, where there is a choice
        attempt.send(given[min(given, key=Target.rank)].save(attempt.folder))
    revision = 1 if job.spec.gen_config_only else blueprint.toolchain.source_revision
    return Checks(runs=runs, quality=quality or NOT_MEASURED, source_revision=revision)


@contextmanager
def remembering_stops(store: Store, job: Job) -> Iterator[None]:
    """So that later plans start no pod for a build that is bound to fail."""
    try:
        yield
    except CheckError as error:
        stop = Stop(cause=str(error), limits=keys.limits(job.spec))
        store.write(builds.stop_key(job.spec.name, job.key), stop.to_bytes())
        raise
