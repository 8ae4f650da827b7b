"""Where a model comes from: the Hub, S3, a folder, or the generated `_lorem`; and its adapter."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from modelkiln.errors import InputError
from modelkiln.manifest import names
from modelkiln.manifest.builds import Whereabouts
from modelkiln.manifest.schema import split_model
from modelkiln.settings import Settings
from modelkiln.source.base import FolderSource, Pins, Source

__all__ = ["Source", "open_model", "open_source"]

REVISION = 3
"""Raised when a source would be refused anew, or give another tokenizer, prompt or sampling."""
WEIGHTS_REVISION = 2
"""The last REVISION that refused checkpoints anew. Weights checked since then stay checked."""


def open_source(
    model: str,
    revision: str | None = None,
    *,
    settings: Settings | None = None,
    pins: Pins | None = None,
) -> Source:
    """The source that a manifest's `model` names. One in S3 needs `settings`."""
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


def open_model(where: Whereabouts, settings: Settings, pins: Pins | None = None) -> Source:
    """A model with its adapter merged in. An adapter given as the model finds its own base."""
    opened = partial(open_source, settings=settings, pins=pins)
    source = opened(where.model, where.revision)
    if not (where.adapter or source.has_adapter):
        return source
    from modelkiln.source.adapted import AdaptedSource, read_adapter

    if where.adapter:
        return AdaptedSource(source, opened(where.adapter, where.adapter_revision))
    if source.is_adapter:
        config = read_adapter(source)
        base, revision = _base_of(source, config.base_model_name_or_path)
        return AdaptedSource(opened(base, revision or config.revision), source)
    if where.adapter is None:
        raise InputError(
            f"{source.label} holds a LoRA adapter beside a whole model's weights. To merge it, "
            'give the same place as "adapter". If it is merged already, set "adapter": false.'
        )
    return source


def _base_of(adapter: Source, name: str | None) -> tuple[str, str | None]:
    """The base model that an adapter names. Only a local adapter may name a local folder."""
    name = name or ""
    folder = Path(adapter.label, name)
    if name and adapter.is_local and (folder / "config.json").is_file():
        return str(folder), None
    with suppress(ValueError):
        if not name.startswith(("/", ".")):
            return split_model(names.HUB_PREFIX + name)
    raise InputError(
        f"The adapter {adapter.label} names its base model as {name[:200]!r}, which is neither on "
        'the Hub nor here. Give the base as "model", and this as "adapter".'
    )
