"""One build: fetch, convert, compile, check, upload and commit. It knows nothing of Airflow."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from modelkiln._util import text
from modelkiln._util.gpu import find_gpu
from modelkiln._util.isolate import isolated
from modelkiln._util.machine import scratch_folder
from modelkiln.backends import cubin
from modelkiln.backends import native as tvm
from modelkiln.backends.libraries import NEUTRAL
from modelkiln.backends.mlc import commands as mlc
from modelkiln.backends.toolchain import Toolchain, local_toolchain
from modelkiln.checks import gate, scoring, smoke
from modelkiln.errors import CheckError, InputError, KilnError
from modelkiln.manifest.names import HUB_PREFIX
from modelkiln.pipeline import keys
from modelkiln.pipeline.job import Job, LibraryJob
from modelkiln.pipeline.resolve import Blueprint, draw_up
from modelkiln.pipeline.upload import Attempt
from modelkiln.quantization import choose_method
from modelkiln.reference import texts
from modelkiln.runtime.dialogue import CHAT_CONFIG
from modelkiln.runtime.shards import is_weight_file
from modelkiln.settings import Settings
from modelkiln.source import open_source
from modelkiln.store import builds, open_store
from modelkiln.store.index import read_index
from modelkiln.store.records import (
    NOT_MEASURED,
    PROVENANCE,
    Checks,
    Library,
    Origin,
    Part,
    Quality,
    Stop,
    Version,
    now,
)
from modelkiln.targets import Target, host_cpu

log = logging.getLogger(__name__)
_UPLOADS = 4
_LIBRARY_ROOM = 200 * 2**20


def build(job: Job, settings: Settings) -> Version:
    spec, store, toolchain = job.spec, open_store(job.store, settings), local_toolchain(settings)
    if toolchain.fingerprint != job.fingerprint:
        raise InputError(
            f"This build was planned for the toolchain {job.fingerprint}, and here is "
            f"{toolchain.fingerprint}: the image or installation changed since. Start a new run, "
            "and pin the image by digest."
        )
    done = builds.find_build(store, spec.name, job.key)
    if done and done.version != job.replaces:
        log.info("%s: an earlier try already committed %s", spec.name, done.version)
        return done
    source = open_source(spec.model, job.commit if spec.model.startswith(HUB_PREFIX) else None)
    if source.commit != job.commit:
        raise InputError(f"{source.label} has changed since the plan. Start a new run.")
    blueprint = draw_up(spec, source, toolchain)
    for warning in blueprint.warnings:
        log.warning("%s: %s", spec.name, warning)

    with ExitStack() as stack:
        folder = stack.enter_context(
            scratch_folder(settings.scratch, blueprint.weight_bytes + _LIBRARY_ROOM)
        )
        uploader = ThreadPoolExecutor(_UPLOADS)
        stack.callback(uploader.shutdown, cancel_futures=True)
        try:
            return _Build(
                job, blueprint, toolchain, Attempt(store, spec.name, folder, uploader), settings
            ).run()
        except CheckError as error:
            stop = Stop(cause=str(error), limits=keys.limits(spec))
            store.write(builds.stop_key(spec.name, job.key), stop.to_bytes())
            raise


class _Build:
    def __init__(
        self,
        job: Job,
        blueprint: Blueprint,
        toolchain: Toolchain,
        attempt: Attempt,
        settings: Settings,
    ) -> None:
        self.settings = settings
        self.job, self.spec, self.blueprint, self.source = (
            job,
            job.spec,
            blueprint,
            blueprint.source,
        )
        self.toolchain, self.attempt, self.folder, self.store = (
            toolchain,
            attempt,
            attempt.folder,
            attempt.store,
        )
        self.index = read_index(self.store)
        self.known_quality: Quality | None = None

    def run(self) -> Version:
        libraries = [self._describe(library) for library in self.job.libraries]
        self._write_config()
        with ThreadPoolExecutor(self.settings.thread_count) as compilers:
            # Compiling needs only the config, so it overlaps fetching and converting.
            compiled = [compilers.submit(self._library, library) for library in self.job.libraries]
            stand_in = compilers.submit(self._stand_in, libraries)
            try:
                self._weights()
                for library in compiled:
                    library.result()
            except BaseException:
                compilers.shutdown(cancel_futures=True)
                raise
        checks = self._check(
            [library for library in libraries if not library.not_run] + stand_in.result()
        )
        return self._commit(libraries, checks)

    def _describe(self, planned: LibraryJob) -> Library:
        target = Target.parse(planned.target)
        not_run = smoke.obstacle(target, planned.compiler, find_gpu(), self.blueprint.overrides)
        if not_run and self.job.require_run:
            raise InputError(
                f"KILN_REQUIRE_RUN forbids publishing a library that was not run, and {target} "
                f"cannot run here: {not_run}. Build on such a device, or unset it."
            )
        runtime = self.toolchain.runtime(planned.compiler)
        return Library(
            target=planned.target,
            path=target.library,
            key=planned.key,
            compiler=planned.compiler,
            runtime=runtime,
            not_run=not_run,
        )

    def _write_config(self) -> None:
        names = self.blueprint.vocabulary.write(self.source, self.folder)
        text.write_json(self.folder / CHAT_CONFIG, self.blueprint.chat_config(names, self.settings))
        for name in self.source.licence_files:
            shutil.copyfile(self.source.fetch([name]) / name, self.folder / name)
        for name in (CHAT_CONFIG, *names, *self.source.licence_files):
            self.attempt.send(self.folder / name)

    def _library(self, planned: LibraryJob) -> None:
        target = Target.parse(planned.target)
        if planned.reuse and self.attempt.reuse(
            builds.find_part(self.store, self.index, planned.key), planned.target
        ):
            return
        self._compile(target, planned.compiler)
        self.attempt.send(self.folder / target.library)

    def _compile(self, target: Target, compiler: str) -> None:
        output, design = self.folder / target.library, self.blueprint.design
        with self.attempt.step(f"compile {target}") as step:
            if compiler == "tvm" and design:
                isolated(
                    partial(
                        tvm.compile_library, design, target, output, self.settings.thread_count
                    ),
                    f"Compiling {target}",
                )
            else:
                mlc.compile_library(
                    self.settings,
                    self.folder / CHAT_CONFIG,
                    self.blueprint.overrides,
                    target,
                    output,
                )
            cubin.require_target(output, target)
            step.bytes = output.stat().st_size

    def _stand_in(self, libraries: list[Library]) -> list[Library]:
        """If no library can run here, an unpublished one for this CPU checks the weights."""
        target = Target(host_cpu())
        if self.blueprint.design is None or any(
            not lib.not_run or lib.path == target.library for lib in libraries
        ):
            return []
        self._compile(target, "tvm")
        return [
            Library(
                target=str(target),
                path=target.library,
                key="",
                compiler="tvm",
                runtime=self.toolchain.runtime("tvm"),
            )
        ]

    def _weights(self) -> None:
        spec, attempt, decoder = self.spec, self.attempt, self.blueprint.decoder
        part = self._weights_part() if self.job.reuse_weights else None
        if part and attempt.reuse(part, "weights"):
            self.known_quality = part.quality
            return
        if spec.gen_config_only:
            raise InputError(
                f"The published weights of {spec.name} are gone or damaged. Remove gen_config_only."
            )
        with attempt.step("fetch") as step:
            self.source.make_room()
            folder = self.source.fetch(self.source.weight_files)
            step.bytes = self.source.weight_bytes
        method = choose_method(calibrate=spec.calibrate, text_file=spec.calibration_text)
        with attempt.step(method.step) as step:
            if decoder is None:
                for path in mlc.convert_weight(
                    self.settings, folder, self.source.weight_files, spec.quantization, self.folder
                ):
                    attempt.send(path)
            else:
                method.write(
                    self.source, spec.quantization, self.folder, self.settings, attempt.send
                )
            step.bytes = sum(path.stat().st_size for path in self._weight_files())

    def _weight_files(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if is_weight_file(path.name)]

    def _weights_part(self) -> Part | None:
        key = self.job.weights.key
        published = (
            _weights_of(entry) for entry in self.index.entries() if entry.weights.key == key
        )
        return builds.find_part(self.store, self.index, key) or next(published, None)

    def _check(self, libraries: list[Library]) -> Checks:
        quality, probe, design = self.known_quality, None, self.blueprint.design
        if self.job.measure and design:
            sample = texts.evaluation(self.spec.evaluation_text)
            # The source of gen_config_only weights may have moved on, so they keep their figures.
            stale = (
                not (quality and quality.text_sha256 == sample.sha256)
                and self.job.weights.commit == self.job.commit
            )
            with self.attempt.step("measure quality"):
                scored = scoring.score(
                    self.source, design, self.folder, sample, self.settings, against_source=stale
                )
            quality, probe = scored.quality or quality, scored.probe
        if not quality and gate.has_limits(self.spec.quality):
            raise CheckError(
                "These weights were never measured, and their source has moved on. Remove "
                "gen_config_only or the quality limits."
            )
        if quality:
            gate.require_quality(quality, self.spec.quality, self.job.published_quality)
        runs = []
        for library in libraries:
            with self.attempt.step(f"check {library.target}"):
                runs.append(smoke.run(self.folder, library, probe, self.settings))
        return Checks(runs=runs, quality=quality or NOT_MEASURED)

    def _commit(self, libraries: list[Library], checks: Checks) -> Version:
        spec, attempt, memory = self.spec, self.attempt, self.blueprint.memory
        with attempt.step("finish uploading") as step:
            files = attempt.files()
            step.bytes = sum(file.size for file in files)
        config = text.read_json(self.folder / CHAT_CONFIG)
        version = Version(
            name=spec.name,
            version=attempt.version,
            prefix=attempt.prefix,
            key=self.job.key,
            built_at=now(),
            model_id=spec.model_id,
            source=Origin(
                model=spec.model,
                commit=self.job.commit,
                license=self.source.license,
                model_type=self.blueprint.model_type,
            ),
            quantization=spec.quantization,
            conv_template=spec.conv_template,
            limits={
                key: config.get(key, NEUTRAL.get(key))
                for key in ("context_window_size", "prefill_chunk_size", *NEUTRAL)
            },
            compat_hash=spec.compat_hash,
            memory=memory.model_dump() if memory else None,
            weights=self.job.weights,
            libraries=libraries,
            checks=checks,
            tools=self.toolchain.versions,
            warnings=self.blueprint.warnings,
            steps=attempt.steps,
            files=files,
        )
        (self.folder / PROVENANCE).write_text(version.model_dump_json(indent=2), encoding="utf-8")
        attempt.send(self.folder / PROVENANCE)
        version.files = attempt.files()
        winner = builds.commit_build(self.store, version, self.job.replaces)
        self._offer_parts(winner)
        return winner

    def _offer_parts(self, version: Version) -> None:
        parts = {version.weights.key: _weights_of(version)}
        for library in version.libraries:
            parts[library.key] = Part(
                prefix=version.prefix, files=[f for f in version.files if f.path == library.path]
            )
        try:
            for key, part in parts.items():
                self.store.write(builds.part_key(key), part.to_bytes())
        except KilnError as error:
            log.warning(
                "%s is built, but later builds may not find its parts. %s", version.name, error
            )


def _weights_of(version: Version) -> Part:
    files = [file for file in version.files if is_weight_file(file.path)]
    return Part(prefix=version.prefix, files=files, quality=version.checks.measured)
