"""Picks the version that a consumer asked for, and the libraries that this machine can run."""

import logging
from pathlib import Path

from modelkiln._util import spelling
from modelkiln._util.gpu import find_gpu, misfit
from modelkiln.client.runtimes import Server, cannot_load, installed_server
from modelkiln.errors import InputError
from modelkiln.store.base import Store
from modelkiln.store.history import find_version
from modelkiln.store.index import read_index
from modelkiln.store.records import Entry, Index, Library, Version
from modelkiln.targets import Target

log = logging.getLogger(__name__)


def published_index(store: Store, public_key: Path | None) -> Index:
    index = read_index(store, public_key)
    if not index.generation:
        raise InputError(
            f"{store.address} has no index.json. Check --store, or publish with `kiln run`."
        )
    return index


def choose_entry(
    store: Store,
    name: str | None,
    compat_hash: str | None,
    version: str | None,
    public_key: Path | None,
) -> Entry:
    index = published_index(store, public_key)
    if compat_hash:
        matches = [
            e.name
            for e in index.models.values()
            if e.compat_hash == compat_hash and name in (None, e.name)
        ]
        if not matches:
            known = [entry.compat_hash for entry in index.models.values() if entry.compat_hash]
            raise InputError(
                f"No model has the compat hash {compat_hash!r}."
                f"{spelling.nearest(compat_hash, known)}"
            )
        if len(matches) > 1:
            raise InputError(
                f"Several models have that compat hash: {', '.join(matches)}. Name one."
            )
        name = matches[0]
    if name is None:
        raise InputError("Give a model's name or a compat hash. `kiln list` shows both.")
    if version:
        return find_version(store, index, name, version, public_key)
    if name in index.models:
        return index.models[name]
    if name in index.held:
        raise InputError(
            f"{name} waits for `kiln promote`. To try it, ask for the version "
            f"{index.held[name].version}."
        )
    raise InputError(
        f"{store.address} has no model {name!r}.{spelling.nearest(name, index.models)}"
    )


def choose_libraries(version: Version, targets: list[str], told: Server | None) -> list[Library]:
    """Those that were asked for, or else those that fit, GPU first.

    Any that the runtime which we were `told` of cannot load is left out. MLC's engine can do
    without, so for that there may be none.
    """
    by_target = {library.target: library for library in version.libraries}
    for target in targets:
        if target not in by_target:
            raise InputError(
                f"{version.name} has no library for {target}. It has {', '.join(by_target)}. "
                "Choose one, or use --weights-only and compile on the device."
            )
    server, gpu = (told, None) if targets else (told or installed_server(), find_gpu())
    reasons = {}
    for target in targets or by_target:
        reasons[target] = None if targets else misfit(Target.parse(target), gpu)
        if not reasons[target] and server and (why := cannot_load(server, by_target[target])):
            reasons[target] = why
            log.warning("Left out %s: %s.", target, why)
    fitting = [by_target[target] for target, reason in reasons.items() if not reason]
    if not fitting and not (told and told.engine):
        listing = "".join(f"\n  {target}: {reason}" for target, reason in reasons.items())
        raise InputError(
            f"No library of {version.name} fits this machine:{listing}\nName one with --target, or "
            "use --weights-only and compile on the device."
        )
    if not targets:
        fitting.sort(key=lambda library: Target.parse(library.target).rank(), reverse=True)
    return fitting
