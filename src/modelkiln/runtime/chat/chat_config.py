"""Reads the config of a delivered folder."""

from pathlib import Path
from typing import Any

from modelkiln._util import text
from modelkiln.errors import InputError

CHAT_CONFIG = "mlc-chat-config.json"


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CHAT_CONFIG).exists():
        raise InputError(f"{folder} has no {CHAT_CONFIG}. Give a folder from `kiln pull`.")
    return text.read_json(folder / CHAT_CONFIG)


def is_pooled(folder: Path) -> bool:
    """Whether a folder has an embedder or a reranker."""
    return "pooling" in read_config(folder)
