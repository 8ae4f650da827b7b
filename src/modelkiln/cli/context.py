"""What a command starts from. Each calls one of these once, and passes the result down."""

import getpass
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from modelkiln.settings import Settings
    from modelkiln.store import Store
    from modelkiln.store.records import Author


def read_settings() -> "Settings":
    from modelkiln.settings import load_settings

    return load_settings()


def author(why: str = "") -> "Author":
    """Who is at this shell."""
    from modelkiln.store.records import Author

    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        user = f"user {os.getuid()}"
    return Author.of(os.environ.get("SUDO_USER") or user, why)


def connect(address: str | None) -> "tuple[Store, Settings]":
    from modelkiln.store import open_store

    settings = read_settings()
    return open_store(address, settings), settings
