"""Adds a library for the GPU that a build finds, where its plan could not know that GPU.

The pod that reports a toolchain has no GPU, and one pool of nodes can have several kinds.
"""

import logging
from dataclasses import replace

from modelkiln.backends.choose import library_for_gpu
from modelkiln.pipeline.build_plan import Job, LibraryJob
from modelkiln.pipeline.model import Blueprint

log = logging.getLogger(__name__)


def with_own_gpu(job: Job, blueprint: Blueprint) -> tuple[Job, Blueprint]:
    """The job and its blueprint. With one more library, the job has that version's key."""
    if not job.default_targets:
        return job, blueprint
    config, toolchain = blueprint.source.config, blueprint.toolchain
    own = library_for_gpu(blueprint.compilers, job.spec, config, toolchain, blueprint.settings)
    if own is None:
        return job, blueprint
    target, compiler = own
    log.info("%s: adding %s, for this builder's GPU", job.spec.name, target)
    blueprint = replace(blueprint, compilers=blueprint.compilers | {target: compiler})
    key = blueprint.library_key(target)
    library = LibraryJob(target=str(target), compiler=compiler.name, key=key, reuse=job.reuse_parts)
    changes = {"libraries": [*job.libraries, library], "key": blueprint.key(job.weights)}
    return job.model_copy(update=changes), blueprint
