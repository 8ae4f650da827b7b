"""A version's adapters: each is copied from the version whose base is kept, or made and checked."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass

from modelkiln._util import text
from modelkiln.backends.base import Compiler
from modelkiln.checks import adapters as checks
from modelkiln.checks import gate, smoke
from modelkiln.checks.scoring import Scored
from modelkiln.errors import InputError, about
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build.weights import basis_of
from modelkiln.pipeline.build_plan import BuildPlan
from modelkiln.pipeline.model import SourceModel
from modelkiln.reference import texts
from modelkiln.runtime.engine.lora import loaded_bytes
from modelkiln.runtime.probe import AdapterProbe
from modelkiln.source import open_source
from modelkiln.source.unmerged import UnmergedAdapter
from modelkiln.store.builds import Part
from modelkiln.store.records import DEGRADED_KL, Adapter, Version
from modelkiln.targets import ADAPTER, Target, adapter_settings_file, adapter_weights_file
from modelkiln.weights.adapter import convert_adapter, ranks_of
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.design import Design
from modelkiln.weights.lora import lora_modules


def open_adapter(plan: BuildPlan, model: SourceModel, name: str) -> UnmergedAdapter:
    """One of the task's adapters, exactly as it was planned."""
    spec, planned = plan.spec.adapters[name], plan.adapters[name]
    settings = model.converter.settings
    source = open_source(spec.source, spec.revision, settings=settings, pins=planned.pins)
    if source.commit != planned.commit:
        raise InputError(f"{source.label} has changed since the plan. Start a new run.")
    return UnmergedAdapter(model.source, source)


def add_adapters(
    version: Version,
    plan: BuildPlan,
    model: SourceModel,
    attempt: Attempt,
    libraries: Mapping[Target, Compiler],
    earlier: Version | None = None,
) -> None:
    """Give a version its task's adapters. The attempt's folder has its weights and `libraries`."""
    assert model.design, "the planner refuses adapters on any other model"
    records = {}
    if earlier and (kept := [name for name, each in plan.adapters.items() if each.reuse]):
        files = [file for name in kept for file in earlier.files_of(name)]
        attempt.take(Part(prefix=earlier.prefix, files=files), "adapters")
        records = {name: earlier.adapters[name] for name in kept}
        for name, record in records.items():
            gate.require_adapter_quality(name, record, plan.spec.quality)
    if new := [name for name in plan.adapters if name not in records]:
        maker = _Maker(plan, model, model.design, attempt, basis_of(version.weights, attempt))
        records |= maker.make(new, libraries)
    version.adapters = dict(sorted(records.items()))
    version.warnings = [*version.warnings, *plan.adapter_warnings]
    in_memory = sum(record.memory for record in records.values())
    version.memory = {**(version.memory or {}), "adapters": in_memory}
    of_base = version.checks.degradation(version.weights, version.quantization)
    version.checks.degraded = of_base or _degradation(version.adapters)


def _degradation(adapters: Mapping[str, Adapter]) -> str | None:
    for name, adapter in adapters.items():
        if adapter.quality and adapter.quality.kl > DEGRADED_KL:
            return (
                f"its adapter {name} has a KL of {adapter.quality.kl:.2f} from PEFT's model, above "
                f"{DEGRADED_KL}. Merge that adapter, or choose a finer quantization."
            )
    return None


@dataclass(frozen=True)
class _Maker:
    plan: BuildPlan
    model: SourceModel
    design: Design
    attempt: Attempt
    basis: ChangeOfBasis

    def make(self, names: list[str], libraries: Mapping[Target, Compiler]) -> dict[str, Adapter]:
        opened, records = {}, {}
        for name in names:
            with about(f"Its adapter {name}"), self.attempt.step(f"convert adapter {name}") as step:
                opened[name] = open_adapter(self.plan, self.model, name)
                with opened[name].source.steady():
                    records[name] = self._write(name, opened[name])
                step.bytes = (self.attempt.folder / adapter_weights_file(name)).stat().st_size
        scored = self._score(opened) if self.plan.measure else {}
        for name, record in records.items():
            opened[name].source.require_unchanged()
            record.quality = scored[name].quality if scored else None
            gate.require_adapter_quality(name, record, self.plan.spec.quality)
        # Devices are held to the last one's logits, which is the CPU's where there is a choice.
        for target in sorted(libraries, key=Target.rank, reverse=True):
            with self.attempt.step(f"check adapters with {target}"):
                self._run(target, libraries[target], records, scored)
        for path in (path for record in records.values() for path in record.files):
            self.attempt.send(self.attempt.folder / path)
        return records

    def _write(self, name: str, adapter: UnmergedAdapter) -> Adapter:
        folder, transformer, planned = (
            self.attempt.folder,
            self.design.transformer,
            self.plan.adapters[name],
        )
        files = [adapter_weights_file(name), adapter_settings_file(name)]
        convert_adapter(transformer, adapter, self.basis, folder / files[0])
        changes = {}
        if planned.prompt:
            prompts = self.model.prompt, planned.prompt.load(self.model.vocabulary)
            usual, own = (self.model.chat_config(prompt, []) for prompt in prompts)
            changes = {key: value for key, value in own.items() if value != usual[key]}
        text.write_json(folder / files[1], {"chat_config": changes})
        for licence in adapter.source.licence_files:
            files.append(f"{ADAPTER}{name}.{licence}")
            shutil.copyfile(adapter.source.fetch([licence]) / licence, folder / files[-1])
        ranks = ranks_of(transformer, adapter)
        return Adapter(
            key=planned.key,
            source=self.plan.spec.adapters[name].source,
            commit=planned.commit,
            license=planned.license,
            rank=max(ranks),
            memory=loaded_bytes(ranks, [module.shape for module in lora_modules(transformer)]),
            warnings=planned.warnings,
            files=files,
        )

    def _score(self, adapters: Mapping[str, UnmergedAdapter]) -> dict[str | None, Scored]:
        source, settings, folder = (
            self.model.source,
            self.model.converter.settings,
            self.attempt.folder,
        )
        merged = {name: adapter.merged for name, adapter in adapters.items()}
        sample = texts.evaluation(self.plan.spec.evaluation_text)
        with self.attempt.step("measure the adapters' quality"):
            return checks.score(source, merged, self.basis, self.design, folder, sample, settings)

    def _run(
        self,
        target: Target,
        compiler: Compiler,
        records: Mapping[str, Adapter],
        scored: Mapping[str | None, Scored],
    ) -> None:
        folder, before = self.attempt.folder, scored[None].expected if scored else None
        base = smoke.run(compiler, folder, target, before, [])
        for name, record in records.items():
            with about(f"Its adapter {name}"):
                after = scored[name].expected if scored else None
                tried = smoke.run(compiler, folder, target, after, [], name)
                checks.require_effect(target, base, tried, before, after)
            record.runs = [*record.runs, tried.run]
            probe = AdapterProbe.of(base.probe.tokens, base.probe.logits, tried.probe.logits)
            probe.save(folder, name)
