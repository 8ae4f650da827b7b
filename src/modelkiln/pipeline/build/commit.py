"""Records a checked build in the store, where `publish` and later plans find it."""

import logging

from modelkiln.errors import KilnError
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build.weights import weights_of
from modelkiln.pipeline.build_plan import Stage
from modelkiln.store import Store, builds
from modelkiln.store.builds import Part
from modelkiln.store.records import PROVENANCE, Version

log = logging.getLogger(__name__)


def commit(attempt: Attempt, version: Version, planned: Stage) -> Version:
    """Commit a version, and return the one that won the planned key. It may be another try's."""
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
