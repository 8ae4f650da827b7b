"""What a command starts from. Each calls one of these once, and passes the result down."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from modelkiln.settings import Settings
    from modelkiln.store import Store
    from modelkiln.store.records import Author


def read_settings() -> "Settings":
    from modelkiln.settings import load_settings

    return load_settings()


def author(why: str = "") -> "Author":
    from modelkiln._util.machine import user_name
    from modelkiln.store.records import Author

    return Author.of(user_name(), why)


def connect(address: str | None) -> "tuple[Store, Settings]":
    from modelkiln.store import open_store

    settings = read_settings()
    return open_store(address, settings), settings
