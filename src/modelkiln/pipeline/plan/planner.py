"""Decides for each build of a manifest whether to build it, reuse it or refuse it, and why."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from modelkiln.backends.toolchain import Toolchain
from modelkiln.checks import answers, gate, scoring
from modelkiln.client.runtimes import only_our_libraries
from modelkiln.errors import InputError, KilnError
from modelkiln.manifest import BuildSpec, Manifest
from modelkiln.pipeline import changes, keys
from modelkiln.pipeline.build.libraries import unproven
from modelkiln.pipeline.build_plan import Job
from modelkiln.pipeline.changes import Change, Policy
from modelkiln.pipeline.decisions import Decision, Options, Plan
from modelkiln.pipeline.model import (
    Blueprint,
    Recipe,
    draw_up,
    resolve,
    with_effort,
)
from modelkiln.pipeline.orders import Orders
from modelkiln.pipeline.plan import calibration_policy, corrections, explain
from modelkiln.pipeline.plan.targets import Builders, Stage, names_targets, stages_of
from modelkiln.reference import texts
from modelkiln.settings import Settings
from modelkiln.source import Source, open_model
from modelkiln.store import Store, builds, listings, releases
from modelkiln.store.index import is_gone, read_index
from modelkiln.store.listings import Listing
from modelkiln.store.records import Entry, Index, Library, Version, Weights, now
from modelkiln.store.status import read_status
from modelkiln.store.trust import read_head

log = logging.getLogger(__name__)
_PARALLEL = 8


def make_plan(
    manifest: Manifest,
    store: Store,
    toolchain: Toolchain,
    options: Options,
    settings: Settings,
    builders: Builders | None = None,
    deployment: str = "",
) -> Plan:
    """`deployment` is the address of the Airflow that plans, unless that is a local one."""
    specs = manifest.select(options.only)
    started = now()
    index = read_index(store) if options.dry_run else read_head(store).index
    orders = Orders(store, index, options, settings)
    planner = _Planner(manifest, store, index, toolchain, builders or {}, options, settings, orders)
    with ThreadPoolExecutor(_PARALLEL) as pool:
        decisions = list(pool.map(planner.decide, specs))
    for spec, decision in zip(specs, decisions, strict=True):
        decision.request = keys.request(spec)
    names = [spec.name for spec in manifest.builds]
    listing = None if manifest.given_name else Listing.of(manifest.path, deployment, names)
    unlisted, prunes = [], []
    if options.prune:
        unlisted = releases.prunable(index, manifest.name, set(names), (index.generation, started))
        prunes = listings.may_prune(read_status(store, manifest.name).files, listing, unlisted)
    return Plan(
        manifest=manifest.name,
        store=store.address,
        generation=planner.index.generation,
        planned_at=started,
        options=options,
        decisions=decisions,
        file_name=manifest.file_name,
        listing=listing,
        listed=names if options.prune else [],
        prunes=prunes,
        spares=[name for name in unlisted if name not in prunes],
    )


@dataclass
class _Planner:
    manifest: Manifest
    store: Store
    index: Index
    toolchain: Toolchain
    builders: Builders
    options: Options
    settings: Settings
    orders: Orders
    _sources: dict[object, Source] = field(default_factory=dict)
    _locks: dict[object, threading.Lock] = field(default_factory=dict)

    def decide(self, spec: BuildSpec) -> Decision:
        try:
            return self._decide_if_ours(spec)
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

    def _decide_if_ours(self, spec: BuildSpec) -> Decision:
        owner = releases.owner(self.index, spec.name)
        if owner in (None, self.manifest.name):
            return self._decide(spec)
        remedy = "remove it there and run that manifest with --prune"
        if owner == self.manifest.file_name:
            decision = self._decide(spec)
            present = {entry.key for entry in self.index.entries() if entry.name == spec.name}
            if decision.action == "reuse" and decision.key in present:
                return decision
            remedy = 'if this is that manifest, run it once with nothing changed but its "name"'
        raise InputError(
            f"The name {spec.name} belongs to the manifest {owner}. Give this build another "
            f"destination, or {remedy}."
        )

    def _decide(self, spec: BuildSpec) -> Decision:
        toolchain, settings = self.toolchain, self.settings
        source, instead = self._source(spec), self.options.targets
        stages = stages_of(
            spec, source.config, instead, self._libraries(spec), toolchain, self.builders, settings
        )
        recipe = resolve(spec, source, stages[-1].compilers, toolchain, settings)
        if not spec.gen_config_only:
            recipe = with_effort(recipe, lambda key: self.orders.stored(key) is not None)
        published = self.index.models.get(spec.name) or self.index.held.get(spec.name)
        weights = _published_weights(spec, published) if spec.gen_config_only else recipe.weights()
        calibration_policy.require_calibration_kept(
            spec, weights, self.index.models.get(spec.name), settings
        )
        key = recipe.key(weights)

        found = builds.find_build(self.store, spec.name, key)
        outdated = found and self._outdated(spec, stages, weights, found)
        if found and not outdated:
            return self._reuse(recipe, found, published)
        self._require_unstopped(spec, key)

        blueprint = draw_up(recipe)
        earlier = None if found else corrections.earlier_build(self.store, recipe, weights)
        if (
            earlier
            and not self._outdated(spec, stages, weights, earlier)
            and corrections.is_untouched(blueprint, earlier)
        ):
            return self._reuse(recipe, earlier, published)
        jobs = self._jobs(blueprint, stages, weights, found, published)
        if self.options.force:
            cause = "forced"
        elif outdated:
            cause = outdated
        elif earlier:
            cause = "the reading of its source was corrected"
        else:
            cause = explain.what_changed(blueprint, weights, published)
        why = f"{cause}: {explain.work(jobs)}"
        targets = {str(target): compiler.name for target, compiler in recipe.compilers.items()}
        return Decision(
            name=spec.name,
            action="build",
            change=self._change(spec, weights, targets, None),
            policy=self._policy(spec, weights),
            why=why,
            key=key,
            replaces=jobs[-1].replaces,
            warnings=[*spec.warnings, *blueprint.warnings, *self._passing_targets(spec)],
            notes=blueprint.notes,
            memory=blueprint.serving_memory,
            weights=str(weights),
            calibration_seconds=None if jobs[0].reuse_weights else recipe.choice.seconds,
            job=None if jobs[0].extends else jobs[0],
            later_jobs=[job for job in jobs if job.extends],
            builders=[job.builder for job in jobs if job.builder],
        )

    def _libraries(self, spec: BuildSpec) -> list[Library]:
        """Those of the versions that are held, rolling out and served, in that order."""
        return [x for entry in releases.versions(self.index, spec.name) for x in entry.libraries]

    def _passing_targets(self, spec: BuildSpec) -> list[str]:
        """A warning of an override's targets that the next ordinary run withdraws."""
        lasting = [choice.target for choice in spec.targets or []] or self.settings.targets
        return [
            f"The next run without an override withdraws {choice.target}. To keep it, list it "
            "with the task's targets."
            for choice in self.options.targets
            if lasting and choice.target not in lasting
        ]

    def _policy(self, spec: BuildSpec, weights: Weights) -> Policy:
        plain = not weights.calibrated and calibration_policy.declined_because(spec, self.settings)
        return Policy(
            may_be_degraded=bool(plain) or gate.allows_degraded(spec.quality),
            may_withdraw=names_targets(spec, self.options.targets, self.settings),
        )

    def _change(
        self, spec: BuildSpec, weights: Weights, targets: changes.Compilers, found: Version | None
    ) -> Change | None:
        """What publishing would change: with the version `found`, or with one yet to be built."""
        served, version = self.index.models.get(spec.name), found.version if found else None
        rejected = version in self.index.rejected.get(spec.name, [])
        if rejected or (served and served.version == version):
            return None
        held = self._policy(spec, weights).objection(served, targets, found)
        held = held or releases.hold_reason(self.index, spec.name, version, hold=self.settings.hold)
        return Change.of(served, version, targets, held)

    def _jobs(
        self,
        blueprint: Blueprint,
        stages: list[Stage],
        weights: Weights,
        found: Version | None,
        published: Entry | None,
    ) -> list[Job]:
        """Of the last stage, whose key leads to `found`, and of the earlier ones still to do."""
        *earlier, stage = stages
        spec, jobs, extends = blueprint.spec, [], None
        if earlier:
            so_far = replace(blueprint, compilers=earlier[-1].compilers)
            base = builds.find_build(self.store, spec.name, extends := so_far.key(weights))
            if base and not self._outdated(spec, earlier, weights, base):
                _require_limits(spec, base)
                if not self.options.dry_run:
                    builds.lease(self.store, base.prefix)
            else:
                self._require_unstopped(spec, extends)
                jobs = self._jobs(so_far, earlier, weights, base, published)
        key, replaces = blueprint.key(weights), found.version if found else None
        return [
            *jobs,
            self.orders.job(blueprint, stage, key, extends, replaces, weights, published),
        ]

    def _require_unstopped(self, spec: BuildSpec, key: str) -> None:
        stop = builds.find_stop(self.store, spec.name, key)
        if stop and stop.limits == keys.limits(spec) and not self.options.force:
            raise InputError(
                "An earlier run stopped this build, and its inputs are the same (force tries "
                f"again). {stop.cause}"
            )

    def _source(self, spec: BuildSpec) -> Source:
        """Pinned once, so that a model's quantizations all come from one commit."""
        which = spec.whereabouts
        with self._locks.setdefault(which, threading.Lock()):
            if which not in self._sources:
                source = open_model(which, self.settings)
                _ = source.commit
                self._sources[which] = source
        return self._sources[which]

    def _outdated(
        self, spec: BuildSpec, stages: list[Stage], weights: Weights, found: Version
    ) -> str | None:
        """Why a version that has the right key must be built again, if it must."""
        if self.options.force:
            return "forced"
        if is_gone(self.store, self.index, found.prefix, found.files):
            return "its files are no longer whole in the store"
        if weights.calibrated and not found.weights.calibrated:
            return "its calibration had failed"
        wanted = {str(target) for target in stages[-1].compilers}
        if not stages[0].default_targets and changes.compilers_of(found).keys() != wanted:
            return "targets changed"  # its builder had added one for its own GPU
        if not self._has_checks(spec, stages, found):
            return "it needs checks that it has not had"
        return None

    def _has_checks(self, spec: BuildSpec, stages: list[Stage], found: Version) -> bool:
        """Limits that were added since the build are applied to it too."""
        if self.settings.require_run and unproven(
            found.libraries, one_gpu=stages[0].default_targets
        ):
            return False
        named = {str(target): stage.builder for stage in stages for target in stage.own}
        if any(x.not_run and named.get(x.target) not in (None, x.builder) for x in found.libraries):
            return False  # it has been given a builder since, which may be able to run it
        if not all(answers.answer_to(check, found.checks.answers) for check in spec.prompts):
            return False
        quality = found.checks.measured
        if not gate.must_measure(spec) or (quality and found.weights.commit != found.source.commit):
            return True
        return (
            quality is not None
            and quality.method.revision == scoring.REVISION
            and quality.text_sha256 == texts.evaluation(spec.evaluation_text).sha256
        )

    def _reuse(self, recipe: Recipe, found: Version, published: Entry | None) -> Decision:
        spec = recipe.spec
        _require_limits(spec, found)
        if spec.gpu_memory:
            draw_up(recipe)
        current = published is not None and published.version == found.version
        if not current and not self.options.dry_run:
            builds.lease(self.store, found.prefix)
        why = "up to date" if current else f"already built, as {found.version}"
        unrecorded = only_our_libraries(found)
        warnings = [*spec.warnings, *found.warnings, unrecorded, *self._passing_targets(spec)]
        return Decision(
            name=spec.name,
            action="reuse",
            change=self._change(spec, found.weights, changes.compilers_of(found), found),
            policy=self._policy(spec, found.weights),
            why=why,
            key=found.key,
            warnings=list(dict.fromkeys(filter(None, warnings))),
            notes=found.notes,
            memory=found.memory,
            weights=_as_planned(found.weights, recipe.choice.plain_because),
        )


def _require_limits(spec: BuildSpec, found: Version) -> None:
    if quality := found.checks.measured:
        gate.require_quality(quality, spec.quality, None)
    answers.require_answers(spec.prompts, found.checks.answers)


def _published_weights(spec: BuildSpec, published: Entry | None) -> Weights:
    if published is None or published.quantization != spec.quantization:
        raise InputError(
            f"gen_config_only reuses published weights, and {spec.name} has none in "
            f"{spec.quantization}. Remove gen_config_only for its first build."
        )
    return published.weights


def _as_planned(weights: Weights, plain_because: str | None) -> str:
    """Today's reason for plain weights may not be the one that they were built for."""
    return str(weights.model_copy(update={"plain_because": plain_because or weights.plain_because}))
