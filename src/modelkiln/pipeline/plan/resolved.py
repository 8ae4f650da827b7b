"""One build's choices of targets, converter and method, and the keys that follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from modelkiln import families
from modelkiln.backends import memory
from modelkiln.backends.base import Compiler
from modelkiln.backends.chat_config import require_template, template_lender
from modelkiln.backends.choose import choose_converter
from modelkiln.backends.toolchain import Toolchain
from modelkiln.cases.case_set import TaskCases
from modelkiln.cases.gate import SIGNIFICANCE, CaseGate
from modelkiln.checks import answers, gate
from modelkiln.errors import CheckError, InputError
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.names import MIX, POOLED
from modelkiln.pipeline import keys
from modelkiln.pipeline.decisions import Options
from modelkiln.pipeline.model import SourceModel, design_of, is_lean
from modelkiln.pipeline.plan import calibration_policy, draft, offline, reuse, targets
from modelkiln.pipeline.plan.adapters import ResolvedAdapter
from modelkiln.pipeline.plan.budget import budget_of
from modelkiln.pipeline.plan.calibration_policy import Builder, Choice
from modelkiln.pipeline.plan.targets import Assignment, Builders, assigned_compilers
from modelkiln.quantization import Method, Plain
from modelkiln.reference import texts
from modelkiln.settings import Settings
from modelkiln.source import Source, packed
from modelkiln.source.base import PROCESSOR_FILES, PROCESSOR_TEMPLATE
from modelkiln.store import Store, builds
from modelkiln.store.builds import Part
from modelkiln.store.index import is_gone
from modelkiln.store.index_records import Index
from modelkiln.store.records import File, Version, Weights
from modelkiln.targets import Target
from modelkiln.weights.design import Design
from modelkiln.weights.tower import TOWER_REVISION


@dataclass(frozen=True)
class Context:
    """What all builds of a run are planned against."""

    store: Store
    index: Index
    toolchain: Toolchain
    builders: Builders
    options: Options
    settings: Settings
    manifest_commit: str | None = None

    def stored(self, key: str) -> Part | None:
        """The weights or the library with that key, if the run may reuse them."""
        return None if self.options.force else builds.find_part(self.store, self.index, key)

    def lease(self, prefix: str) -> None:
        """Keep gc from a version that the run means to use. It is all that planning writes."""
        if not self.options.dry_run:
            builds.lease(self.store, prefix)

    def reserve(self, key: str) -> bool:
        """Lease the part with that key, and say whether there is one."""
        if part := self.stored(key):
            self.lease(part.prefix)
        return part is not None


class ResolvedBuild:
    """A build with its choices made. Its key needs only config.json, so the rest is read late."""

    def __init__(
        self,
        spec: BuildSpec,
        source: Source,
        context: Context,
        draft_source: Source | None = None,
        adapter_sources: Mapping[str, Source] | None = None,
        draft_of: "ResolvedBuild | None" = None,
    ) -> None:
        """Resolve a build. One that is the `draft_of` another takes its targets from that."""
        self.spec, self.source, self.context = spec, source, context
        self.toolchain, self.settings = toolchain, settings = context.toolchain, context.settings
        index, instead = context.index, context.options.targets
        self.served = index.models.get(spec.name)
        self.published = self.served or index.held.get(spec.name)
        offline.require_keys_of_its_kind(spec, source.config)
        self.tower = families.describe_tower(source.config, spec.vision)
        self.adapters = self._resolve_adapters(adapter_sources) if adapter_sources else {}
        if draft_of:
            self.assignments: list[Assignment] = draft.draft_assignments(draft_of.assignments)
        else:
            libraries = [x for entry in index.state(spec.name).entries for x in entry.libraries]
            self.assignments = targets.assign(
                spec, source.config, instead, libraries, toolchain, context.builders, settings
            )
        self.compilers = assigned_compilers(self.assignments)
        self.default_targets = targets.takes_defaults((draft_of or self).spec, instead, settings)
        self.converter = choose_converter(source, spec.quantization, settings)
        self.draft = self._resolve_draft(draft_source) if draft_source else None
        if spec.gen_config_only:
            self.choice, self.weights = Choice(Plain()), self._published_weights()
            self.converter.budget = self.weights.budget
        else:
            if spec.quantization == MIX and (design := design_of(spec, self.converter, None)):
                self.converter.budget = budget_of(spec, design, self.extras)
            builder = Builder.of(toolchain, settings)
            self.choice = calibration_policy.choose(spec, self.converter, builder, self._is_stored)
            self.weights = self.weights_by(self.choice.method, self.choice.plain_because)
        calibration_policy.require_calibration_kept(spec, self.weights, self.served, settings)

    def _resolve_adapters(self, sources: Mapping[str, Source]) -> dict[str, ResolvedAdapter]:
        offline.require_lora_base(self.spec, self.source.config)
        transformer = families.describe(self.source.config)
        return {
            name: ResolvedAdapter(name, spec, self.source, sources[name], transformer)
            for name, spec in self.spec.adapters.items()
        }

    def _resolve_draft(self, source: Source) -> "ResolvedBuild":
        design = design_of(self.spec, self.converter, None)
        with offline.about_draft(self.spec):
            spec = draft.draft_spec(self.spec, design, source)
            return ResolvedBuild(spec, source, self.context, draft_of=self)

    @property
    def extras(self) -> memory.Extras:
        adapter_bytes = sum(adapter.memory for adapter in self.adapters.values())
        return memory.Extras(self.draft.design if self.draft else None, adapter_bytes)

    @cached_property
    def model(self) -> SourceModel:
        """The source's small files. Reading them refuses what they show cannot be built."""
        spec = self.spec
        self.converter.require_builder(self.toolchain, spec)
        model = SourceModel.read(spec, self.converter)
        require_template(model.prompt, self.toolchain)
        if model.design and spec.gpu_memory:
            lean = is_lean(self.compilers.values())
            memory.require_fit(model.design, spec.gpu_memory, lean=lean, extras=self.extras)
        if not model.pooling:
            answers.require_room_after_system_message(model.prompter, model.context)
        if self.draft:
            with offline.about_draft(spec):
                draft.require_match(model, self.draft.model)
        return model

    @cached_property
    def design(self) -> Design | None:
        """The model's design as config.json alone gives it, with all of its vocabulary active."""
        return design_of(self.spec, self.converter, None)

    @cached_property
    def cases(self) -> TaskCases:
        return TaskCases(self.spec, self.settings)

    @cached_property
    def case_gate(self) -> CaseGate | None:
        """What the task's cases must show, if it has any."""
        if not self.cases:
            return None
        limits, has_torch = self.spec.quality, self.settings.quality and self.toolchain.quality
        return CaseGate(
            digest=self.cases.digest,
            with_source=bool(
                has_torch and self.design and self.weights.commit == self.source.commit
            ),
            min_pass_rate=limits.min_pass_rate,
            significance=SIGNIFICANCE if limits.significance is None else limits.significance,
            adapters={part.adapter: len(part) for part in self.cases.parts if part.adapter},
        )

    def lacks_results(self, found: Version) -> bool:
        """Whether cases are yet to be run for a version. Results that stop it are raised."""
        if not (case_gate := self.case_gate):
            return False
        store = self.context.store
        if not (summary := case_gate.summary(store, found)):
            return True
        try:
            case_gate.require(found, summary)
        except CheckError:
            self.context.lease(found.prefix)  # or gc would have it built, and stopped, again
            raise
        return case_gate.lacks_baseline(store, found, self.served)

    def weights_by(self, method: Method, plain_because: str | None = None) -> Weights:
        commit, converter = self.source.commit, self.converter.identity(self.toolchain, method)
        return Weights(
            key=keys.weights(commit, self.spec.quantization, converter, method.key()),
            converter=converter,
            commit=commit,
            calibrated=bool(method.effort),
            effort=method.effort,
            plain_because=plain_because,
            quantized_twice=self.converter.quantizes_twice,
            calibration_sha256=method.text_sha256(),
            budget=self.converter.budget,
        )

    def key(self, compilers: dict[Target, Compiler], source_revision: int | None = None) -> str:
        """The key of the version that has these libraries."""
        reading = source_revision or self.toolchain.source_revision
        revisions = self.converter.design_revisions(self.toolchain)
        return keys.build(
            self.spec,
            commit=self.source.commit,
            weights=self.weights.key,
            config_revision=self.toolchain.converter_revision,
            template_from=template_lender(self.spec.conv_template, self.toolchain),
            processor_template=self.source.read_json(PROCESSOR_TEMPLATE) if reading > 2 else {},
            compilers={target: self._identity(c, target) for target, c in compilers.items()},
            revisions=revisions | ({"source": reading} if reading > 1 else {}),
            draft=self.draft.key(draft.in_our_engine(compilers)) if self.draft else None,
            adapters={name: adapter.key for name, adapter in self.adapters.items()},
            pooled=POOLED in self.source.config,
            vision=self.tower and [TOWER_REVISION, *map(self.source.read_json, PROCESSOR_FILES)],
        )

    def _identity(self, compiler: Compiler, target: Target) -> list[object]:
        """A compiler's identity. Ours has a revision of its own for models with windows."""
        design, revisions = self.model.design, self.toolchain.revisions_of("windows")
        counts = revisions and compiler.in_our_engine and design and design.pools_windows
        return [*compiler.identity(target), *([revisions] if counts else [])]

    @cached_property
    def _shape(self) -> object:
        if design := self.model.design:
            return keys.shape_of_design(design, self.converter.design_revisions(self.toolchain))
        active = self.model.vocabulary.active_size
        return keys.shape_of_config(self.source.config, self.spec.quantization, active)

    def library_key(self, target: Target, compiler: Compiler) -> str:
        """A library's key. That of q4f16_mix is known only if the published weights stay."""
        stays = self.published and self.published.weights.key == self.weights.key
        bits = self.published.weights.bits if self.published and stays else None
        return keys.with_bits(self.key_without_bits(target, compiler), bits)

    def key_without_bits(self, target: Target, compiler: Compiler) -> str:
        overrides = self.spec.effective_overrides
        return keys.library(self._identity(compiler, target), target, self._shape, overrides)

    def find(self, key: str) -> Version | None:
        return builds.find_build(self.context.store, self.spec.name, key)

    def _is_stored(self, method: Method) -> bool:
        return self.can_reuse(self.weights_by(method))

    def can_reuse(self, weights: Weights) -> bool:
        """Whether the store has these weights, with their basis if the task needs that."""
        part = self.context.stored(weights.key)
        return part is not None and self.has_basis(weights, part.prefix, part.basis)

    def has_basis(self, weights: Weights, prefix: str, basis: File | None) -> bool:
        """Whether weights under a prefix have the basis that adapters or an image tower need."""
        if not ((self.adapters or self.tower) and weights.calibrated):
            return True
        return basis is not None and not is_gone(
            self.context.store, self.context.index, prefix, [basis]
        )

    def _published_weights(self) -> Weights:
        spec, published = self.spec, self.published
        if published is None or published.quantization != spec.quantization:
            raise InputError(
                f"gen_config_only reuses published weights, and {spec.name} has none in "
                f"{spec.quantization}. Remove gen_config_only for its first build."
            )
        return published.weights

    def why_outdated(self, found: Version, assignments: list[Assignment]) -> str | None:
        context, defaults = self.context, self.default_targets
        if context.options.force:
            return "forced"
        if is_gone(context.store, context.index, found.prefix, found.files):
            return "its files are no longer whole in the store"
        return reuse.why_outdated(
            found, self.spec, self.weights, assignments, self.settings, default_targets=defaults
        )

    def require_unstopped(self, key: str) -> None:
        stop = builds.find_stop(self.context.store, self.spec.name, key)
        if stop and stop.limits == keys.limits(self.spec) and not self.context.options.force:
            raise InputError(
                "An earlier run stopped this build, and its inputs are the same (force tries "
                f"again). {stop.cause}"
            )

    @cached_property
    def measures(self) -> bool:
        """Whether quality is measured. Without a design, transformers must read the source."""
        offline.require_measuring(self.spec, self.settings)
        readable = self.model.design or not packed.method(self.source.config)
        measure = bool(self.settings.quality and self.toolchain.quality and readable)
        if gate.must_measure(self.spec) and not measure:
            raise InputError(
                "The manifest asks for quality figures, and this build cannot be measured. "
                "That needs the `quality` extra where builds run and, if only mlc-llm converts "
                "it, a source that is not quantized."
            )
        if measure:
            texts.evaluation(self.spec.evaluation_text)
        return measure
