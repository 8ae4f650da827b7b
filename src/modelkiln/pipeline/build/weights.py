"""A build's config, and its weights: copied from an earlier version if they can be, or made."""

import logging
import time
from dataclasses import replace

from modelkiln.errors import InputError, KilnError
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build_plan import Job
from modelkiln.pipeline.model import Blueprint
from modelkiln.pipeline.plan import calibration_policy
from modelkiln.quantization import Calibrated, Method
from modelkiln.runtime.shards import is_weight_file, weight_files
from modelkiln.source import WEIGHTS_REVISION
from modelkiln.store import builds
from modelkiln.store.builds import Part
from modelkiln.store.index import read_index
from modelkiln.store.records import Version

log = logging.getLogger(__name__)


class Parts:
    def __init__(self, job: Job, blueprint: Blueprint, attempt: Attempt) -> None:
        self._job, self._blueprint, self._attempt = job, blueprint, attempt
        self.weights = job.weights
        """As planned, unless full effort had to give way to light."""

    def write_config(self) -> None:
        for name in self._blueprint.write_config(self._attempt.folder):
            self._attempt.send(self._attempt.folder / name)

    def make_weights(self) -> Part | None:
        """Returns them, if they are reused and were held to their source as they would be now."""
        blueprint, attempt, source = self._blueprint, self._attempt, self._blueprint.source
        part = self._stored_weights() if self._job.reuse_weights else None
        if part and attempt.reuse(part, "weights"):
            current = part.source_revision >= WEIGHTS_REVISION
            if current or blueprint.spec.gen_config_only:
                return part
            blueprint.converter.require_weights(fetch=True)
            return None
        if blueprint.spec.gen_config_only:
            raise InputError(
                f"The published weights of {blueprint.spec.name} are gone or damaged. Remove "
                "gen_config_only."
            )
        with attempt.step("fetch") as step:
            source.make_room()
            source.fetch(source.weight_files)
            step.bytes = source.weight_bytes
        self._convert()
        return None

    def _convert(self) -> None:
        """A failed calibration fails the build, so that a later try calibrates again."""
        method = self._blueprint.choice.method
        if not isinstance(method, Calibrated):
            self._write(method, None)
            return
        try:
            self._calibrate(method)
        except InputError:
            raise
        except KilnError as error:
            lighter = "KILN_CALIBRATION=light, or " if method.effort == "full" else ""
            raise KilnError(
                f"{error} Nothing is published, and the next run calibrates again. To make do "
                f'with less, set {lighter}"calibrate": false.'
            ) from error

    def _calibrate(self, method: Calibrated) -> None:
        """Full effort gives way to light, unless the published weights had full effort."""
        job, start = self._job, time.monotonic()
        try:
            self._write(method, self._time_left(method, start))
        except KilnError as error:
            if method.effort == "light" or job.published_rank >= job.weights.rank:
                raise
            log.warning("%s: calibrating with light effort instead. %s", job.spec.name, error)
            light = replace(method, effort="light")
            self._write(light, self._time_left(light, start))
            self.weights = replace(
                self._blueprint, choice=calibration_policy.Choice(light)
            ).weights()

    def _time_left(self, method: Calibrated, start: float) -> float | None:
        """The least calibration that a manifest insists on has all of the build's time."""
        limit = self._job.calibration_limit
        if limit is None or (self._job.spec.calibrate and method.effort == "light"):
            return None
        return max(limit - (time.monotonic() - start), 1)

    def _write(self, method: Method, limit: float | None) -> None:
        attempt = self._attempt
        if isinstance(method, Calibrated):
            method = replace(method, label=f"{attempt.name}: calibrate", limit=limit)
        with attempt.step(method.step) as step:
            self._blueprint.converter.convert(method, attempt.folder, attempt.send)
            step.bytes = sum(path.stat().st_size for path in weight_files(attempt.folder))

    def _stored_weights(self) -> Part | None:
        key, index = self._job.weights.key, read_index(self._attempt.store)
        published = (weights_of(e) for e in index.entries() if e.weights.key == key)
        return builds.find_part(self._attempt.store, index, key) or next(published, None)


def weights_of(version: Version) -> Part:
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
