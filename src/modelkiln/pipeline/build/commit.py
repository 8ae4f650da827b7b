"""Records a checked build in the store, where `publish` and later plans find it."""

import logging

from modelkiln._util import text
from modelkiln.backends.capabilities import NEUTRAL
from modelkiln.errors import KilnError
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build.weights import weights_of
from modelkiln.pipeline.build_plan import Job
from modelkiln.pipeline.model import Blueprint
from modelkiln.runtime.chat.dialogue import CHAT_CONFIG
from modelkiln.store import Store, builds
from modelkiln.store.builds import Part
from modelkiln.store.records import PROVENANCE, Checks, Library, Version, now

log = logging.getLogger(__name__)


def describe(
    job: Job, blueprint: Blueprint, attempt: Attempt, libraries: list[Library], checks: Checks
) -> Version:
    """The record of the attempt's version, once its files are uploaded."""
    files, spec = attempt.finish(), job.spec
    config = text.read_json(attempt.folder / CHAT_CONFIG)
    return Version(
        name=spec.name,
        version=attempt.version,
        prefix=attempt.prefix,
        key=job.key,
        built_at=now(),
        model_id=spec.model_id,
        source=job.origin or blueprint.origin,
        quantization=spec.quantization,
        conv_template=blueprint.prompt.name,
        limits={
            key: config.get(key, NEUTRAL.get(key))
            for key in ("context_window_size", "prefill_chunk_size", *NEUTRAL)
        },
        compat_hash=spec.compat_hash,
        memory=blueprint.serving_memory,
        weights=job.weights,
        libraries=libraries,
        checks=checks,
        tools=blueprint.toolchain.versions,
        warnings=[*blueprint.warnings, *attempt.warnings],
        notes=blueprint.notes,
        only_our_libraries=blueprint.only_our_libraries,
        steps=attempt.steps,
        files=files,
    )


def seal(attempt: Attempt, version: Version, planned: Job) -> Version:
    """Returns the version that the planned key now leads to, which may be another attempt's."""
    (attempt.folder / PROVENANCE).write_text(version.model_dump_json(indent=2), encoding="utf-8")
    attempt.send(attempt.folder / PROVENANCE)
    version.files = attempt.files()
    winner = builds.commit_build(attempt.store, version, planned.replaces, planned.key)
    if winner.key != planned.key:  # it has a library more, with which later plans look for it
        attempt.store.write(builds.build_key(winner.name, winner.key), winner.to_bytes())
    _offer_parts(attempt.store, winner)
    return winner


def _offer_parts(store: Store, version: Version) -> None:
    parts = {version.weights.key: weights_of(version)}
    for library in version.libraries:
        files = [file for file in version.files if file.path == library.path]
        parts[library.key] = Part(prefix=version.prefix, files=files)
    try:
        for key, part in parts.items():
            store.write(builds.part_key(key), part.to_bytes())
    except KilnError as error:
        log.warning("%s is built, but later builds may not find its parts. %s", version.name, error)
