"""Puts into words why a build is needed, and what it will do."""

from collections.abc import Iterable, Mapping
from typing import Any

from modelkiln.manifest import Overrides
from modelkiln.pipeline.build_plan import BuildPlan
from modelkiln.pipeline.decisions import Difference
from modelkiln.pipeline.plan.resolved import ResolvedBuild
from modelkiln.store import builds
from modelkiln.store.records import Origin, Version, Weights

_KINDS = {
    **dict.fromkeys(("model", "commit", "adapter", "adapter commit"), "source"),
    **dict.fromkeys(("draft", "draft commit"), "draft"),
    "quantization": "quantization",
    "calibration": "calibration",
    "size budget": "size budget",
    "prompt format": "template",
    **dict.fromkeys((*Overrides.model_fields, "compat_hash"), "limits"),
    "targets": "targets",
}
"""The word under which a plan's `why` has each fact. Any other it names with its values."""
_SAME_KEYS = {"quantization", "compat_hash", "model_id"}


def _facts(
    source: Origin, weights: Weights, prompt: str, limits: Mapping[str, Any], targets: Iterable[str]
) -> dict[str, Any]:
    return {
        "model": source.model,
        "commit": source.base_commit or source.commit,
        "adapter": source.adapter,
        "adapter commit": source.adapter_commit,
        "calibration": weights.effort or weights.kind,
        "size budget": weights.budget and f"{weights.budget:,} bytes",
        "prompt format": prompt,
        **limits,
        "targets": " ".join(sorted(targets)),
        "license": source.license,
    }


def _of_adapter(name: str, source: str, commit: str, licence: str | None) -> dict[str, Any]:
    facts = {"source": source, "commit": commit, "license": licence}
    return {f"adapters.{name}.{key}": value for key, value in facts.items()}


def _kind(setting: str) -> str | None:
    section, _, rest = setting.partition(".")
    return f"adapter {rest.rpartition('.')[0]}" if section == "adapters" else _KINDS.get(setting)


def _of_version(version: Version, limits: Iterable[str]) -> dict[str, Any]:
    known = {key: version.limits.get(key) for key in limits}
    targets = (library.target for library in version.libraries)
    facts = _facts(version.source, version.weights, version.conv_template, known, targets)
    if version.draft:
        facts |= {"draft": version.draft.source.model, "draft commit": version.draft.source.commit}
    for name, adapter in version.adapters.items():
        facts |= _of_adapter(name, adapter.source, adapter.commit, adapter.license)
    return facts | version.model_dump(include=_SAME_KEYS)


def _between(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Difference]:
    return [
        Difference(setting=key, old=old.get(key), new=new.get(key), kind=_kind(key))
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


def _with_settings(
    build: ResolvedBuild, published: Version, weights: Weights, found: list[Difference]
) -> list[Difference]:
    """`found`, and the task's own settings that differ, less those whose effect it has."""
    old, new = published.weights.calibration_sha256, weights.calibration_sha256
    if old and new and old != new:
        found = [*found, Difference(setting="calibration_text", old=old[:12], new=new[:12])]
    record = builds.read_provenance(build.context.store, published.name, published.version)
    if record is None or record.settings is None:
        return found
    told = {"conv_template" if d.kind == "template" else f"overrides.{d.setting}" for d in found}
    return found + [
        d for d in _between(record.settings, build.spec.settings) if d.setting not in told
    ]


def differences_of_plan(build: ResolvedBuild, plan: BuildPlan) -> list[Difference]:
    """How a planned version differs from the published one."""
    if (published := build.published) is None:
        return []
    limits, targets = build.model.limits, map(str, build.compilers)
    new = _facts(plan.origin, plan.weights, plan.prompt.name, limits, targets)
    if build.draft:
        new |= {"draft": build.spec.draft, "draft commit": build.draft.source.commit}
    for name, adapter in build.adapters.items():
        new |= _of_adapter(name, adapter.spec.source, adapter.commit, adapter.license)
    found = _between(_of_version(published, limits), new | plan.spec.model_dump(include=_SAME_KEYS))
    return _with_settings(build, published, plan.weights, found)


def differences_of_version(build: ResolvedBuild, version: Version) -> list[Difference]:
    """How a version that is reused differs from the published one."""
    if (published := build.published) is None or published.version == version.version:
        return []
    found = _between(_of_version(published, version.limits), _of_version(version, version.limits))
    return _with_settings(build, published, version.weights, found)


def what_changed(
    build: ResolvedBuild, differences: list[Difference], libraries: dict[str, str]
) -> str:
    """Why a build differs from the published version. `libraries` has the key of each target."""
    if (published := build.published) is None:
        return "new"
    kinds = [each.kind for each in differences if each.kind]
    changed = [kind for kind in dict.fromkeys([*_KINDS.values(), *kinds]) if kind in kinds]
    changed += [each.named() for each in differences if not each.kind]
    old_libraries = {library.target: library.key for library in published.libraries}
    recompiled = any(old_libraries.get(target, key) != key for target, key in libraries.items())
    if not changed and (recompiled or published.weights.converter != build.weights.converter):
        changed = ["toolchain"]
    if not changed:
        return f"something that {published.version} did not record has changed"
    return f"{' and '.join(changed)} changed"


def work(plan: BuildPlan) -> str:
    """Which parts a build makes, and which it reuses."""
    parts = {"weights": plan.reuse_weights} | {
        library.target + (f" on {stage.builder}" if stage.builder else ""): library.reuse
        for stage in plan.stages
        for library in stage.libraries
    }
    if plan.draft:
        parts["draft"] = plan.draft.plan is None
    parts |= {f"adapter {name}": adapter.reuse for name, adapter in plan.adapters.items()}
    lists = {
        verb: [part for part, reused in parts.items() if reused == (verb == "reuse")]
        for verb in ("make", "reuse")
    }
    return "; ".join(f"{verb} {', '.join(items)}" for verb, items in lists.items() if items)
