"""Spares a version that a correction to the reading of sources does not touch.

Which models a correction touches shows only in their files, and a key is made without those.
"""

from modelkiln._util import text
from modelkiln._util.machine import scratch_folder
from modelkiln.pipeline.model import Blueprint, Recipe
from modelkiln.store import Store, builds
from modelkiln.store.records import Version, Weights


def earlier_build(store: Store, recipe: Recipe, weights: Weights) -> Version | None:
    """The latest that this request gave under an earlier revision."""
    revisions = range(recipe.toolchain.source_revision - 1, 0, -1)
    found = (builds.find_build(store, recipe.spec.name, recipe.key(weights, n)) for n in revisions)
    return next(filter(None, found), None)


def is_untouched(blueprint: Blueprint, version: Version) -> bool:
    """Whether a build would give the same files. It refuses a source that is now refused."""
    vouched = blueprint.spec.gen_config_only or blueprint.converter.require_weights()
    libraries = {blueprint.library_key(target) for target in blueprint.compilers}
    without_mlc = blueprint.design and blueprint.prompt.template
    if not (vouched and without_mlc) or libraries != {library.key for library in version.libraries}:
        return False
    with scratch_folder(blueprint.settings.scratch) as folder:
        made = {name: text.file_sha256(folder / name) for name in blueprint.write_config(folder)}
    return made.items() <= {file.path: file.sha256 for file in version.files}.items()
