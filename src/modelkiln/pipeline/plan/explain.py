"""Puts into words why a build is needed, and what it will do."""

from modelkiln.pipeline.build_plan import Job
from modelkiln.pipeline.model import Blueprint
from modelkiln.store.records import Entry, Weights


def what_changed(blueprint: Blueprint, weights: Weights, published: Entry | None) -> str:
    if published is None:
        return "new"
    spec, commit = blueprint.spec, blueprint.source.commit
    old_libraries = {library.target: library.key for library in published.libraries}
    libraries = {str(target): blueprint.library_key(target) for target in blueprint.compilers}
    changes = {
        "source": (published.source.model, published.source.commit) != (spec.model, commit),
        "quantization": published.quantization != spec.quantization,
        "calibration": published.weights.rank != weights.rank,
        "template": published.conv_template != blueprint.prompt.name,
        "limits": any(published.limits.get(k) != v for k, v in blueprint.limits.items())
        or published.compat_hash != spec.compat_hash,
        "targets": old_libraries.keys() != libraries.keys(),
    }
    changed = [word for word, differs in changes.items() if differs]
    recompiled = any(old_libraries.get(target, key) != key for target, key in libraries.items())
    if not changed and (recompiled or published.weights.converter != weights.converter):
        changed = ["toolchain"]
    return f"{' and '.join(changed or ['settings'])} changed"


def work(jobs: list[Job]) -> str:
    parts = {"weights": jobs[0].reuse_weights} | {
        library.target + (f" on {job.builder}" if job.builder else ""): library.reuse
        for job in jobs
        for library in job.libraries
    }
    lists = {
        verb: [part for part, reused in parts.items() if reused == (verb == "reuse")]
        for verb in ("make", "reuse")
    }
    return "; ".join(f"{verb} {', '.join(items)}" for verb, items in lists.items() if items)
