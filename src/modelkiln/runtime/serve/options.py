"""The options of `kiln serve`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    api_key: str | None
    no_api_key: bool
    allowed_origins: list[str]
    target: str | None
    public_key: Path | None
    batch: int
    queue: int
    cache_tokens: int
    prefix_cache: bool
    speculation: bool
    client_timeout: int
    drain_timeout: int
    load_timeout: int
    threads: int
