"""Fetches a published model into a folder, which appears only once it is whole."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.client.choose import choose_entry, choose_libraries
from modelkiln.client.install import Installation, with_libraries
from modelkiln.client.ledger import Watermark
from modelkiln.client.runtimes import named_runtime
from modelkiln.errors import InputError
from modelkiln.settings import load_settings
from modelkiln.store import open_store
from modelkiln.store.mlc_limits import cannot_compile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pulled:
    name: str
    version: str
    folder: Path
    libraries: tuple[Path, ...]
    """The pulled libraries, with the best for this machine first."""
    changed: bool = field(default=True, compare=False)
    """Whether any file changed. It is False if the folder was up to date."""


def pull(
    name: str | None = None,
    *,
    store: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    targets: Iterable[str] = (),
    weights_only: bool = False,
    runtime: str | os.PathLike[str] | None = None,
    version: str | None = None,
    compat_hash: str | None = None,
    public_key: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], object] | None = None,
    allow_older: bool = False,
) -> Pulled:
    """Fetch a model by `name` or `compat_hash`, checking every file's SHA-256.

    `store`, `runtime` and `public_key` default to KILN_STORE, KILN_RUNTIME and KILN_PUBLIC_KEY,
    and `output` to a folder in the cache. Without `targets`, the libraries that fit this machine
    are fetched. `progress` is called, from several threads, with the bytes that have just arrived
    and the total. `allow_older` lets a store whose index is older than the folder's change it.
    Raises modelkiln.KilnError.
    """
    settings = load_settings()
    if public_key:
        settings = settings.model_copy(update={"public_key": Path(public_key)})
    source = open_store(os.fspath(store) if store else None, settings)
    chosen = choose_entry(source, name, compat_hash, version, settings.public_key)
    entry = chosen.entry
    wanted = [targets] if isinstance(targets, str) else list(targets)
    if weights_only and wanted:
        raise InputError("Ask for targets or for the weights only, not both.")
    runtime = runtime or settings.runtime
    named = named_runtime(os.fspath(runtime)) if runtime else None
    libraries = [] if weights_only else choose_libraries(entry, wanted, named)
    if not libraries and (why := cannot_compile(entry)):
        log.warning("%s", why)
    receipt = with_libraries(entry, libraries)
    folder = Path(output or settings.cache / "models" / entry.name).expanduser().resolve()
    report = progress or (lambda *_: None)
    changed = Installation(
        source,
        receipt,
        Watermark.of(chosen.index),
        chosen.signed_index,
        allow_older=allow_older or bool(version),
        progress=lambda count: report(count, receipt.size),
    ).into(folder)
    if recall := chosen.index.state(entry.name).recall_of(entry.version):
        log.warning("%s was %s", entry.version, recall)
    if entry.degraded:
        log.warning("%s is degraded: %s", entry.name, entry.degraded)
    paths = tuple(folder / library.path for library in libraries)
    return Pulled(entry.name, entry.version, folder, paths, changed)
