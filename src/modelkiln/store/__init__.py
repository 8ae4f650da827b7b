"""Where artifacts are published: S3, a folder or, for reading, a web server."""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from modelkiln.errors import InputError
from modelkiln.settings import Settings
from modelkiln.store.base import KeyFiles, Store
from modelkiln.store.folder import FolderStore

__all__ = ["Store", "open_store", "store_address"]


def store_address(given: str | Path) -> str:
    """The store as any process can find it: a URL, or an absolute path."""
    address = str(given).removeprefix("file://")
    scheme, is_url, rest = address.partition("://")
    if not is_url:
        return str(Path(address).expanduser().absolute())
    shown = re.sub("://.*@", "://***@", address)
    if scheme not in ("s3", "https", "http"):
        raise InputError(f"{shown} is not a store. Give s3://bucket/prefix, https:// or a folder.")
    if scheme == "s3" and re.match("[^/]*:.*@", rest):
        raise InputError(f"{shown} cannot hold keys. Set AWS_ACCESS_KEY_ID and its secret instead.")
    try:
        _ = scheme == "s3" or urlsplit(address).port
    except ValueError:
        raise InputError(
            f"{shown} has no proper host and port. In a password, write / as %2F, # as %23 and ? "
            "as %3F."
        ) from None
    return address.rstrip("/")


def open_store(
    given: str | Path | None, settings: Settings, environment: Mapping[str, str] | None = None
) -> Store:
    """Open the store at an address. AWS_ variables in `environment` override the process's own."""
    address = store_address(given or settings.store)
    key_files = KeyFiles(settings.signing_key, settings.public_key)
    if address.startswith("s3://"):
        from modelkiln.store.s3 import S3Store

        return S3Store(address, key_files, environment or {}, anonymous=settings.anonymous)
    if address.startswith(("https://", "http://")):
        from modelkiln.store.web import WebStore

        return WebStore(address, key_files)
    return FolderStore(Path(address), key_files)
