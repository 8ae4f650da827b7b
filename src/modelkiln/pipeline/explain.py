"""Puts into words why a build is needed, and what it will do."""

from modelkiln.pipeline.job import Job
from modelkiln.pipeline.resolve import Blueprint
from modelkiln.store.records import Entry


def what_changed(blueprint: Blueprint, job: Job, published: Entry | None) -> str:
    if published is None:
        return "new"
    spec, old_libraries = job.spec, {library.target: library.key for library in published.libraries}
    changes = {
        "source": (published.source.model, published.source.commit) != (spec.model, job.commit),
        "quantization": published.quantization != spec.quantization,
        "calibration": published.weights.rank != job.weights.rank,
        "template": published.conv_template != blueprint.prompt.name,
        "limits": any(published.limits.get(k) != v for k, v in blueprint.limits.items())
        or published.compat_hash != spec.compat_hash,
        "targets": old_libraries.keys() != {library.target for library in job.libraries},
    }
    changed = [word for word, differs in changes.items() if differs]
    recompiled = any(old_libraries.get(lib.target, lib.key) != lib.key for lib in job.libraries)
    if not changed and (recompiled or published.weights.converter != job.weights.converter):
        changed = ["toolchain"]
    return f"{' and '.join(changed or ['settings'])} changed"


def work(job: Job) -> str:
    parts = {"weights": job.reuse_weights} | {
        library.target: library.reuse for library in job.libraries
    }
    lists = {
        verb: [part for part, reused in parts.items() if reused == (verb == "reuse")]
        for verb in ("make", "reuse")
    }
    return "; ".join(f"{verb} {', '.join(items)}" for verb, items in lists.items() if items)
