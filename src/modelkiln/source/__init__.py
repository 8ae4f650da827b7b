"""Where a model comes from: the Hub, S3, a folder, or the generated `_lorem`."""

from pathlib import Path

from modelkiln.manifest import names
from modelkiln.settings import Settings
from modelkiln.source.base import FolderSource, Pins, Source

__all__ = ["Source", "open_source"]


def open_source(
    model: str,
    revision: str | None = None,
    *,
    settings: Settings | None = None,
    pins: Pins | None = None,
) -> Source:
    """Only S3 needs `settings`."""
    if model.startswith(names.HUB_PREFIX):
        from modelkiln.source.hub import HubSource

        return HubSource(model, (pins or {}).get(model, revision))
    if model.startswith(names.S3_PREFIX):
        from modelkiln.source.s3 import S3Source

        assert settings
        return S3Source(model, settings, pins or {})
    if model == names.LOREM:
        from modelkiln.source.lorem import LoremSource

        return LoremSource()
    return FolderSource(Path(model))
