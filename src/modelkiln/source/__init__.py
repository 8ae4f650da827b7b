"""Where a model comes from: the Hub, a folder, or the generated `_lorem`."""

from pathlib import Path

from modelkiln.manifest import names
from modelkiln.source.base import FolderSource, Source

__all__ = ["Source", "open_source"]


def open_source(model: str, revision: str | None = None) -> Source:
    if model.startswith(names.HUB_PREFIX):
        from modelkiln.source.hub import HubSource

        return HubSource(model, revision)
    if model == names.LOREM:
        from modelkiln.source.lorem import LoremSource

        return LoremSource()
    return FolderSource(Path(model))
