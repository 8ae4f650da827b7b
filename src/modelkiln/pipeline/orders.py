"""Writes the job of a build: what it makes, what it reuses, and how large its pod is."""

from dataclasses import dataclass

from modelkiln.backends import capabilities
from modelkiln.checks import gate
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.pipeline.build_plan import Job, LibraryJob
from modelkiln.pipeline.decisions import Options
from modelkiln.pipeline.model import Blueprint
from modelkiln.pipeline.plan import calibration_policy
from modelkiln.pipeline.plan.targets import Stage
from modelkiln.reference import texts
from modelkiln.settings import Settings
from modelkiln.store import Store, builds
from modelkiln.store.builds import Part
from modelkiln.store.records import Entry, Index, Quality, Weights
from modelkiln.targets import Target


@dataclass(frozen=True)
class Orders:
    store: Store
    index: Index
    options: Options
    settings: Settings

    def stored(self, key: str) -> Part | None:
        return None if self.options.force else builds.find_part(self.store, self.index, key)

    def _can_reuse(self, key: str) -> bool:
        part = self.stored(key)
        if part and not self.options.dry_run:
            builds.lease(self.store, part.prefix)
        return part is not None

    def _library(self, blueprint: Blueprint, target: Target) -> LibraryJob:
        compiler, config = blueprint.compilers[target], blueprint.source.config
        compiler.require_model(config, blueprint.spec.quantization, blueprint.overrides, target)
        if self.settings.require_run and target.cpu != compiler.toolchain.cpu:
            raise capabilities.cannot_run(target, compiler.toolchain.cpu)
        key = blueprint.library_key(target)
        reuse = self._can_reuse(key)
        return LibraryJob(target=str(target), compiler=compiler.name, key=key, reuse=reuse)

    def _measures(self, blueprint: Blueprint) -> bool:
        measure = self.settings.quality and blueprint.measurable
        if gate.must_measure(blueprint.spec) and not measure:
            raise InputError(
                "The manifest asks for quality figures, and this build cannot be measured. "
                "That needs the `quality` extra where builds run, KILN_QUALITY on and, if only "
                "mlc-llm converts it, a source that is not quantized."
            )
        if measure:
            texts.evaluation(blueprint.spec.evaluation_text)
        return measure

    def _baseline(self, spec: BuildSpec, published: Entry | None) -> Quality | None:
        """Plain weights that were asked for are not compared with calibrated ones."""
        if published is None:
            return None
        declined = published.weights.calibrated and calibration_policy.declined_because(
            spec, self.settings
        )
        return None if declined else published.checks.measured

    def job(
        self,
        blueprint: Blueprint,
        stage: Stage,
        key: str,
        extends: str | None,
        replaces: str | None,
        weights: Weights,
        published: Entry | None,
    ) -> Job:
        spec = blueprint.spec
        libraries = {target: self._library(blueprint, target) for target in stage.own}
        compiled = [target for target, library in libraries.items() if not library.reuse]
        if extends:
            reuse_weights, measure, memory = True, False, blueprint.extending_memory(compiled)
        else:
            reuse_weights = spec.gen_config_only or self._can_reuse(weights.key)
            if not spec.gen_config_only:
                blueprint.converter.require_weights()
            measure = self._measures(blueprint)
            # With a library for its own GPU added, a build compiles one at a time.
            alone = [[target] for target in stage.own if stage.default_targets]
            memory = max(blueprint.building_memory(c, measure=measure) for c in (compiled, *alone))
        return Job(
            spec=spec,
            store=self.store.address,
            commit=blueprint.source.commit,
            pins=dict(blueprint.source.pins),
            origin=blueprint.origin,
            fingerprint=stage.toolchain.fingerprint,
            key=key,
            replaces=replaces,
            weights=weights,
            reuse_weights=reuse_weights,
            libraries=list(libraries.values()),
            measure=measure,
            published_quality=self._baseline(spec, published),
            published_rank=published.weights.rank if published else 0,
            calibration_limit=calibration_policy.ALLOWED_SHARE * self.settings.build_timeout,
            require_run=self.settings.require_run,
            memory_bytes=memory,
            disk_bytes=blueprint.building_disk(fetching=not extends),
            default_targets=stage.default_targets,
            reuse_parts=not self.options.force,
            builder=stage.builder,
            extends=extends,
        )
