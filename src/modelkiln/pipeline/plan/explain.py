"""Puts into words why a build is needed, and what it will do."""

from modelkiln.pipeline.build_plan import BuildPlan
from modelkiln.store.records import Entry


def what_changed(
    plan: BuildPlan, limits: dict[str, int], libraries: dict[str, str], published: Entry | None
) -> str:
    """How a build differs from the published version. `libraries` has the key of each target."""
    if published is None:
        return "new"
    spec, weights, source = plan.spec, plan.weights, published.source
    old_libraries = {library.target: library.key for library in published.libraries}
    changes = {
        "source": (source.model, source.commit) != (spec.model, plan.origin.commit),
        "quantization": published.quantization != spec.quantization,
        "calibration": published.weights.rank != weights.rank,
        "template": published.conv_template != plan.prompt.name,
        "limits": not limits.items() <= published.limits.items()
        or published.compat_hash != spec.compat_hash,
        "targets": old_libraries.keys() != libraries.keys(),
    }
    changed = [word for word, differs in changes.items() if differs]
    recompiled = any(old_libraries.get(target, key) != key for target, key in libraries.items())
    if not changed and (recompiled or published.weights.converter != weights.converter):
        changed = ["toolchain"]
    return f"{' and '.join(changed or ['settings'])} changed"


def work(plan: BuildPlan) -> str:
    """Which parts a build makes, and which it reuses."""
    parts = {"weights": plan.reuse_weights} | {
        library.target + (f" on {stage.builder}" if stage.builder else ""): library.reuse
        for stage in plan.stages
        for library in stage.libraries
    }
    lists = {
        verb: [part for part, reused in parts.items() if reused == (verb == "reuse")]
        for verb in ("make", "reuse")
    }
    return "; ".join(f"{verb} {', '.join(items)}" for verb, items in lists.items() if items)
