"""Reads index.json and its earlier generations."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from modelkiln.errors import StoreAccessError
from modelkiln.store import signing
from modelkiln.store.base import Store
from modelkiln.store.records import FORMAT_VERSION, File, Index

INDEX = "index.json"


def history_key(generation: int) -> str:
    return f"history/{generation:010}.json"


def parse(store: Store, key: str, data: bytes, public_key: Path | None = None) -> Index:
    where = f"{store.address}/{key}"
    try:
        raw = json.loads(data)
        if raw["format_version"] > FORMAT_VERSION:
            raise StoreAccessError(
                f"{where} has format {raw['format_version']}, and this modelkiln knows "
                f"{FORMAT_VERSION}. Upgrade modelkiln. Nothing was changed."
            )
        index = Index.model_validate(raw)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        else:
            cause = repr(error)
        raise StoreAccessError(
            f"{where} is damaged ({cause}). Nothing was changed. Restore it from the bucket's "
            "versions, or copy the newest file in history/ over it."
        ) from None
    if public_key and not signing.is_signed_by(raw, signing.public_key(public_key)):
        problem = "was altered, or signed with another key" if index.signature else "is not signed"
        raise StoreAccessError(
            f"{where} {problem}, so {public_key} does not vouch for it. Ask the store's operator."
        )
    return index


def empty() -> Index:
    return Index(format_version=FORMAT_VERSION, generation=0, models={})


def read_index(store: Store, public_key: Path | None = None) -> Index:
    """The current index. That of a new store is empty, with the generation 0."""
    found = store.find(INDEX)
    return parse(store, INDEX, found.data, public_key) if found else empty()


def read_generation(store: Store, generation: int, public_key: Path | None = None) -> Index | None:
    found = store.find(history_key(generation))
    return parse(store, history_key(generation), found.data, public_key) if found else None


def generations(store: Store, current: Index, public_key: Path | None = None) -> Iterator[Index]:
    """The current index and those before it, newest first, as far back as they are kept."""
    index: Index | None = current if current.generation else None
    while index:
        yield index
        index = read_generation(store, index.generation - 1, public_key)


def absent_files(store: Store, prefix: str, files: list[File]) -> list[str]:
    sizes = {item.key: item.size for item in store.scan(prefix)}
    return [file.path for file in files if sizes.get(prefix + file.path) != file.size]


def is_gone(store: Store, index: Index, prefix: str, files: list[File]) -> bool:
    """Read `index` first: gc retires a version in the index before it deletes any of its files."""
    return prefix in index.retired or bool(absent_files(store, prefix, files))
