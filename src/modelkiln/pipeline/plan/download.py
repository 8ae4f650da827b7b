"""How much a device on the served version will fetch, for a version that is yet to be built."""

from modelkiln.pipeline import keys
from modelkiln.pipeline.build_plan import BuildPlan
from modelkiln.pipeline.plan.resolved import ResolvedBuild
from modelkiln.pipeline.plan.reuse import config_files
from modelkiln.runtime.probe import PROBE_FILE
from modelkiln.runtime.shards import INDEX_NAMES
from modelkiln.store.records import PROVENANCE, Version


def estimate(build: ResolvedBuild, plan: BuildPlan, served: Version) -> int:
    """A device's bytes, with one library. What will be made again is taken to differ."""
    sizes = {file.path: file.size for file in served.files}
    same_weights = plan.reuse_weights and served.weights.key == plan.weights.key
    total = sizes.get(PROVENANCE, 0)
    for name, adapter in build.adapters.items():
        if not (
            same_weights and name in served.adapters and served.adapters[name].key == adapter.key
        ):
            total += adapter.file_bytes
    if keys.base_of(plan.stages[0].keeps_base_of or "") == keys.base_of(served.key):
        return total
    total += sum(file.size for file in config_files(build.model) or () if file not in served.files)
    if not same_weights:
        total += build.converter.weight_bytes + sum(sizes.get(name, 0) for name in INDEX_NAMES)
    had = {library.key for library in served.libraries}
    new_library = any(not (each.reuse and each.key in had) for each in plan.libraries)
    if new_library:
        total += max((sum(sizes.get(p, 0) for p in x.paths) for x in served.libraries), default=0)
    if new_library or not same_weights:
        total += sizes.get(PROBE_FILE, 0)
    if build.draft and not (served.draft and served.draft.weights.key == build.draft.weights.key):
        total += build.draft.converter.weight_bytes
    return total
