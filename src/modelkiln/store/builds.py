"""The records through which a key finds a finished build, or a part of one."""

from pydantic import Field, ValidationError

from modelkiln.errors import CommitConflictError, CommitUnknownError, StoreError
from modelkiln.store.base import Store
from modelkiln.store.index import is_gone
from modelkiln.store.index_records import Index
from modelkiln.store.records import PROVENANCE, File, Quality, Version
from modelkiln.store.wire import Prefix, R, Record

_TRIES = 5


class Part(Record):
    """Where some weights or a library can be copied from."""

    prefix: Prefix
    files: list[File]
    basis: File | None = None
    quality: Quality | None = None
    source_answers: dict[str, str] = Field(default_factory=dict)
    """The source model's answers, by the key of their sample."""
    source_revision: int = 1


class Stop(Record):
    """A build that failed its checks. It is not tried again under the same limits and text."""

    cause: str
    limits: str


def build_key(name: str, key: str) -> str:
    return f"builds/{name}/{key}.json"


def part_key(key: str) -> str:
    return f"parts/{key}.json"


def stop_key(name: str, key: str) -> str:
    return f"stopped/{name}/{key}.json"


def lease_key(prefix: str) -> str:
    return f"leases/{prefix.removeprefix('models/').rstrip('/')}.json"


def parse_record(kind: type[R], data: bytes) -> R | None:
    """Parse a record. A damaged one counts as absent, since each can be made again."""
    try:
        return kind.model_validate_json(data)
    except ValidationError:
        return None


def read_record(store: Store, key: str, kind: type[R]) -> R | None:
    found = store.find(key)
    return parse_record(kind, found.data) if found else None


def find_build(store: Store, name: str, key: str) -> Version | None:
    return read_record(store, build_key(name, key), Version)


def read_provenance(store: Store, name: str, version: str) -> Version | None:
    """The record in a version's own folder."""
    return read_record(store, f"models/{name}/{version}/{PROVENANCE}", Version)


def find_part(store: Store, index: Index, key: str) -> Part | None:
    part = read_record(store, part_key(key), Part)
    return part if part and not is_gone(store, index, part.prefix, part.files) else None


def find_stop(store: Store, name: str, key: str) -> Stop | None:
    return read_record(store, stop_key(name, key), Stop)


def lease(store: Store, prefix: str) -> None:
    """Tell gc that a run means to use this version."""
    store.write(lease_key(prefix), b"{}")


def commit_build(
    store: Store, version: Version, replaces: str | None, planned_key: str | None = None
) -> Version:
    """Make `version` the build for the key that was planned, by default its own.

    Returns the one that won, which may be another attempt's.
    """
    key = build_key(version.name, planned_key or version.key)
    failure: StoreError | None = None
    for tries_left in range(_TRIES, -1, -1):
        found = store.find(key)
        current = parse_record(Version, found.data) if found else None
        if current and current.version != replaces:
            return current
        if not tries_left:
            break
        try:
            store.commit(key, version.to_bytes(), found.tag if found else None)
        except (CommitConflictError, CommitUnknownError) as error:
            failure = error
        else:
            return version
    raise StoreError(f"Could not commit {version.name}. {failure}")
