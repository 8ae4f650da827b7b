"""One build: fetch, convert, compile, check, upload and commit."""

import logging
from concurrent.futures import ThreadPoolExecutor

from modelkiln.backends.choose import local_toolchain
from modelkiln.pipeline.build.attempt import new_attempt
from modelkiln.pipeline.build.checks import check, remembering_stops
from modelkiln.pipeline.build.commit import describe, seal
from modelkiln.pipeline.build.libraries import Libraries
from modelkiln.pipeline.build.weights import Parts
from modelkiln.pipeline.build_plan import Job
from modelkiln.pipeline.extend import extend
from modelkiln.pipeline.model import resolve_job
from modelkiln.pipeline.own_gpu import with_own_gpu
from modelkiln.settings import Settings
from modelkiln.store import builds, open_store
from modelkiln.store.builds import Part
from modelkiln.store.records import Version

log = logging.getLogger(__name__)


def build(job: Job, settings: Settings) -> Version:
    name, store = job.spec.name, open_store(job.store, settings)
    toolchain = local_toolchain(settings)
    job.require_toolchain(toolchain.fingerprint)
    done = builds.find_build(store, name, job.key)
    if done and done.version != job.replaces:
        log.info("%s: an earlier try already committed %s", name, done.version)
        return done
    blueprint = resolve_job(job, toolchain, settings)
    if job.extends:
        return extend(job, blueprint, store)
    for warning in blueprint.warnings:
        log.warning("%s: %s", name, warning)

    planned, room = job, blueprint.converter.weight_bytes
    job, blueprint = with_own_gpu(planned, blueprint)
    # The pod's memory was sized without that library.
    at_once = settings.thread_count if job.libraries == planned.libraries else 1
    with (
        new_attempt(store, name, settings.scratch, room) as attempt,
        remembering_stops(store, planned),
    ):
        with blueprint.source.steady():
            parts, libraries = Parts(job, blueprint, attempt), Libraries(job, blueprint, attempt)
            reused = _make(parts, libraries, at_once)
            job = job.model_copy(update={"weights": parts.weights})
            checks = check(job, blueprint, attempt, libraries.runnable, reused)
        return seal(attempt, describe(job, blueprint, attempt, libraries.records, checks), planned)


def _make(parts: Parts, libraries: Libraries, threads: int) -> Part | None:
    """Returns the weights, if they were reused and their figures still hold."""
    parts.write_config()
    pool = ThreadPoolExecutor(threads)
    try:
        # Compiling needs only the config, so it overlaps fetching and converting.
        compiling = libraries.start(pool)
        reused = parts.make_weights()
        for library in compiling:
            library.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return reused
