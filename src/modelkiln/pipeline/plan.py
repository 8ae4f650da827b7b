"""Decides for each build of a manifest whether to build it, reuse it or refuse it, and why."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from modelkiln.backends.libraries import require_library
from modelkiln.backends.toolchain import Toolchain
from modelkiln.checks import gate
from modelkiln.errors import InputError, KilnError
from modelkiln.manifest import BuildSpec, Manifest
from modelkiln.pipeline import keys
from modelkiln.pipeline.job import Job, LibraryJob
from modelkiln.pipeline.resolve import Blueprint, draw_up, require_weights
from modelkiln.quantization import choose_method
from modelkiln.quantization.plain import converts_here
from modelkiln.reference import texts
from modelkiln.settings import Settings
from modelkiln.source import Source, gptq, open_source, templates
from modelkiln.store import Store, builds, releases
from modelkiln.store.index import INDEX, is_gone, read_index, require_trusted
from modelkiln.store.records import Entry, Index, Version, Weights, now
from modelkiln.targets import Compiler, Target, TargetChoice

log = logging.getLogger(__name__)
_PARALLEL = 8
_GIB = 2**30
Libraries = dict[Target, Compiler]


class Options(BaseModel):
    only: list[str] = []
    targets: list[TargetChoice] = []
    """These replace the targets of the manifest and of the settings."""
    force: bool = False
    dry_run: bool = False
    prune: bool = False


class Decision(BaseModel):
    name: str
    action: Literal["build", "reuse", "refuse"]
    why: str
    key: str | None = None
    replaces: str | None = None
    transient: bool = False
    """Whether a refusal may be gone at the next try."""
    warnings: list[str] = []
    memory: dict[str, int] | None = None
    job: Job | None = None


class Plan(BaseModel):
    manifest: str
    store: str
    generation: int
    planned_at: datetime
    options: Options
    decisions: list[Decision]


def make_plan(
    manifest: Manifest, store: Store, toolchain: Toolchain, options: Options, settings: Settings
) -> Plan:
    specs = manifest.select(options.only)
    started = now()
    planner = _Planner(manifest.name, store, read_index(store), toolchain, options, settings)
    if not options.dry_run:
        require_trusted(store, INDEX, store.find(INDEX))
    with ThreadPoolExecutor(_PARALLEL) as pool:
        decisions = list(pool.map(planner.decide, specs))
    return Plan(
        manifest=manifest.name,
        store=store.address,
        generation=planner.index.generation,
        planned_at=started,
        options=options,
        decisions=decisions,
    )


@dataclass
class _Planner:
    manifest: str
    store: Store
    index: Index
    toolchain: Toolchain
    options: Options
    settings: Settings
    _sources: dict[object, Source] = field(default_factory=dict)
    _locks: dict[object, threading.Lock] = field(default_factory=dict)

    def decide(self, spec: BuildSpec) -> Decision:
        try:
            return self._decide(spec)
        except KilnError as error:
            transient = not isinstance(error, InputError)
            return Decision(name=spec.name, action="refuse", why=str(error), transient=transient)
        except Exception as error:  # one model must not hold back the others
            log.warning("Could not plan %s", spec.name, exc_info=True)
            why = (
                f"Planning met an error that it does not know ({type(error).__name__}: {error}). "
                "Check the model's files, and report it with the plan's log."
            )
            return Decision(name=spec.name, action="refuse", why=why, transient=True)

    def _decide(self, spec: BuildSpec) -> Decision:
        if (owner := releases.owner(self.index, spec.name)) not in (None, self.manifest):
            raise InputError(
                f"The name {spec.name} belongs to the manifest {owner}. Give this build another "
                "destination, or remove it there and run that manifest with --prune."
            )
        libraries = self._libraries(spec)
        if spec.calibrate and not self.toolchain.quality:
            raise InputError(
                "calibrate needs torch. Install modelkiln's `quality` extra where builds run."
            )
        published = self.index.models.get(spec.name) or self.index.held.get(spec.name)
        source = self._source(spec)
        weights = self._weights(spec, source, published)
        key = self._key(spec, source, weights, libraries)

        found = builds.find_build(self.store, spec.name, key)
        whole = found is not None and not is_gone(self.store, self.index, found.prefix, found.files)
        if found and whole and not self.options.force and self._is_checked_enough(spec, found):
            return self._reuse(spec, found, published)
        stop = builds.find_stop(self.store, spec.name, key)
        if stop and stop.limits == keys.limits(spec) and not self.options.force:
            raise InputError(
                "An earlier run stopped this build, and its inputs are the same (force tries "
                f"again). {stop.cause}"
            )

        blueprint = draw_up(spec, source, self.toolchain)
        job = self._job(
            blueprint, key, found.version if found else None, weights, libraries, published
        )
        if self.options.force:
            cause = "forced"
        elif found:
            cause = (
                "it needs checks that it has not had"
                if whole
                else "its files are no longer whole in the store"
            )
        else:
            cause = _what_changed(blueprint, job, published)
        why = f"{cause}: {_work(job)}"
        return Decision(
            name=spec.name,
            action="build",
            why=why,
            key=key,
            replaces=job.replaces,
            warnings=blueprint.warnings,
            memory=blueprint.memory.model_dump() if blueprint.memory else None,
            job=job,
        )

    def _source(self, spec: BuildSpec) -> Source:
        """Pinned once, so that a model's quantizations all come from one commit."""
        which = (spec.model, spec.revision)
        with self._locks.setdefault(which, threading.Lock()):
            if which not in self._sources:
                source = open_source(*which)
                _ = source.commit
                self._sources[which] = source
        return self._sources[which]

    def _libraries(self, spec: BuildSpec) -> Libraries:
        settings = self.settings
        defaults = [
            TargetChoice(target=t) for t in settings.targets or self.toolchain.default_targets
        ]
        in_manifest = {choice.target: choice.compiler for choice in spec.targets or []}
        libraries = {}
        for choice in self.options.targets or spec.targets or defaults:
            target = Target.parse(choice.target)
            libraries[target] = self.toolchain.compiler_for(
                target, in_manifest.get(choice.target) or settings.compiler
            )
        return libraries

    def _weights(self, spec: BuildSpec, source: Source, published: Entry | None) -> Weights:
        if spec.gen_config_only:
            if published is None or published.quantization != spec.quantization:
                raise InputError(
                    f"gen_config_only reuses published weights, and {spec.name} has none in "
                    f"{spec.quantization}. Remove gen_config_only for its first build."
                )
            return published.weights
        if converts_here(source, spec.quantization):
            converter = f"modelkiln {self.toolchain.converter_revision}"
        else:
            work = f"{spec.quantization} for a {source.config.get('model_type')} model"
            converter = f"mlc-llm {self.toolchain.need_mlc(work).identity}"
        method = choose_method(calibrate=spec.calibrate, text_file=spec.calibration_text)
        return Weights(
            key=keys.weights(source.commit, spec.quantization, converter, method.text_sha256()),
            converter=converter,
            commit=source.commit,
            calibrated=spec.calibrate,
            quantized_twice=gptq.method(source.config) == "gptq",
        )

    def _key(self, spec: BuildSpec, source: Source, weights: Weights, libraries: Libraries) -> str:
        borrowed = spec.conv_template not in templates.TEMPLATES and self.toolchain.mlc_llm
        return keys.build(
            spec,
            commit=source.commit,
            weights=weights.key,
            config_revision=self.toolchain.converter_revision,
            template_from=borrowed.identity if borrowed else None,
            compilers={t: self.toolchain.identity(c, t) for t, c in libraries.items()},
        )

    def _is_checked_enough(self, spec: BuildSpec, found: Version) -> bool:
        """Limits that were added since the build are applied to it too."""
        if self.settings.require_run and any(library.not_run for library in found.libraries):
            return False
        quality = found.checks.measured
        if not _must_measure(spec) or (quality and found.weights.commit != found.source.commit):
            return True
        return (
            quality is not None
            and quality.text_sha256 == texts.evaluation(spec.evaluation_text).sha256
        )

    def _reuse(self, spec: BuildSpec, found: Version, published: Entry | None) -> Decision:
        if quality := found.checks.measured:
            gate.require_quality(quality, spec.quality, None)
        if spec.gpu_memory:
            draw_up(spec, self._source(spec), self.toolchain)
        current = published is not None and published.version == found.version
        if not current and not self.options.dry_run:
            builds.lease(self.store, found.prefix)
        why = "up to date" if current else f"already built, as {found.version}"
        return Decision(
            name=spec.name,
            action="reuse",
            why=why,
            key=found.key,
            warnings=found.warnings,
            memory=found.memory,
        )

    def _has_part(self, key: str) -> bool:
        part = builds.find_part(self.store, self.index, key)
        if part and not self.options.dry_run:
            builds.lease(self.store, part.prefix)
        return part is not None

    def _job(
        self,
        blueprint: Blueprint,
        key: str,
        replaces: str | None,
        weights: Weights,
        libraries: Libraries,
        published: Entry | None,
    ) -> Job:
        spec, settings, force = blueprint.spec, self.settings, self.options.force
        planned = []
        for target, compiler in libraries.items():
            require_library(
                blueprint.source.config,
                spec.quantization,
                blueprint.overrides,
                target,
                compiler,
                self.toolchain,
            )
            if settings.require_run and (target.cpu != self.toolchain.cpu):
                raise InputError(
                    f"KILN_REQUIRE_RUN is set, and an {self.toolchain.cpu} builder cannot run "
                    f"{target}. Build on that CPU, or unset it."
                )
            library_key = blueprint.library_key(target, compiler, self.toolchain)
            reuse = not force and self._has_part(library_key)
            planned.append(
                LibraryJob(target=str(target), compiler=compiler, key=library_key, reuse=reuse)
            )
        reuse_weights = spec.gen_config_only or (not force and self._has_part(weights.key))
        if not reuse_weights:
            require_weights(blueprint)
        measure = self.toolchain.quality and settings.quality and blueprint.design is not None
        if _must_measure(spec) and not measure:
            raise InputError(
                "The manifest asks for quality figures, and this build cannot be measured. "
                "That needs "
                "the `quality` extra where builds run, KILN_QUALITY on, and a model that "
                "modelkiln's own converter covers."
            )
        if measure:
            texts.evaluation(spec.evaluation_text)
        return Job(
            spec=spec,
            store=self.store.address,
            commit=blueprint.source.commit,
            fingerprint=self.toolchain.fingerprint,
            key=key,
            replaces=replaces,
            weights=weights,
            reuse_weights=reuse_weights,
            libraries=planned,
            measure=measure,
            published_quality=published.checks.measured if published else None,
            require_run=settings.require_run,
            memory_bytes=_memory(blueprint, planned, measure=measure),
            disk_bytes=blueprint.weight_bytes + blueprint.source.weight_bytes + _GIB,
        )


def _must_measure(spec: BuildSpec) -> bool:
    return bool(spec.evaluation_text) or gate.has_limits(spec.quality)


def _memory(blueprint: Blueprint, libraries: list[LibraryJob], *, measure: bool) -> int:
    """Compilers run beside the conversion. The checks come after both, one at a time."""
    compilers = (
        sum(6 if library.compiler == "mlc" else 1 for library in libraries if not library.reuse)
        * _GIB
    )
    if blueprint.decoder is None or blueprint.memory is None:
        return 2 * _GIB + compilers + blueprint.source.weight_bytes * 3 // 2
    decoder = blueprint.decoder
    layer = 4 * decoder.largest_layer
    method = choose_method(calibrate=blueprint.spec.calibrate, text_file=None)
    checks = max(blueprint.memory.weights * 5 // 4 + _GIB, 4 * layer + 2 * _GIB if measure else 0)
    return _GIB + max(compilers + method.memory(decoder), checks)


def _what_changed(blueprint: Blueprint, job: Job, published: Entry | None) -> str:
    if published is None:
        return "new"
    spec, old_libraries = job.spec, {library.target: library.key for library in published.libraries}
    limits = spec.overrides.given()
    if design := blueprint.design:
        limits |= {
            "context_window_size": design.limits.context,
            "prefill_chunk_size": design.limits.prefill_chunk,
        }
    changes = {
        "source": (published.source.model, published.source.commit) != (spec.model, job.commit),
        "quantization": published.quantization != spec.quantization,
        "calibration": published.weights.calibrated != job.weights.calibrated,
        "template": published.conv_template != spec.conv_template,
        "limits": any(published.limits.get(k) != v for k, v in limits.items())
        or published.compat_hash != spec.compat_hash,
        "targets": old_libraries.keys() != {library.target for library in job.libraries},
    }
    changed = [word for word, differs in changes.items() if differs]
    recompiled = any(old_libraries.get(lib.target, lib.key) != lib.key for lib in job.libraries)
    if not changed and (recompiled or published.weights.converter != job.weights.converter):
        changed = ["toolchain"]
    return f"{' and '.join(changed or ['settings'])} changed"


def _work(job: Job) -> str:
    parts = {"weights": job.reuse_weights} | {
        library.target: library.reuse for library in job.libraries
    }
    lists = {
        verb: [part for part, reused in parts.items() if reused == (verb == "reuse")]
        for verb in ("make", "reuse")
    }
    return "; ".join(f"{verb} {', '.join(items)}" for verb, items in lists.items() if items)
