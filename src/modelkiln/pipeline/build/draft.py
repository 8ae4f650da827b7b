"""Copies a draft model's own build into the version that it serves."""

from collections.abc import Collection

from modelkiln.errors import InputError
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build_plan import DraftPlan
from modelkiln.runtime.shards import is_weight_file
from modelkiln.source.base import LICENCE
from modelkiln.store import Store, builds
from modelkiln.store.builds import Part
from modelkiln.store.records import Draft, Library, Version
from modelkiln.targets import DRAFT


def stored_draft(store: Store, draft: DraftPlan, builder: str | None) -> Version:
    """The draft model as it is by the turn of a builder that has nothing to add to it."""
    stages = draft.plan.stages if draft.plan else []
    later = (stage.extends for stage in stages if (stage.builder or "") > (builder or ""))
    if found := builds.find_build(store, draft.name, next(later, None) or draft.key):
        return found
    raise InputError(f"{draft.name} is gone from the store since the plan. Start a new run.")


def take_draft(
    attempt: Attempt, draft: Version, libraries: Collection[Library], *, weights: bool
) -> Draft:
    """Copy the draft model's libraries for the targets of some others, and perhaps its weights.

    Its licence comes with its weights.
    """
    paths = {library.path for library in libraries}
    files = [f for f in draft.files if f.path in paths or (weights and _is_of_weights(f.path))]
    attempt.take(Part(prefix=draft.prefix, files=files), "the draft model", DRAFT)
    attempt.warnings += [
        f"{library.target} has no library of the draft model, so it speculates without that."
        for library in libraries
        if library.path not in {file.path for file in files}
    ]
    return Draft(
        source=draft.source,
        quantization=draft.quantization,
        weights=draft.weights,
        prefix=draft.prefix,
    )


def _is_of_weights(name: str) -> bool:
    return is_weight_file(name) or bool(LICENCE.fullmatch(name))
