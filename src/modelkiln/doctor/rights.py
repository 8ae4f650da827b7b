"""Tries what one party does with the store. It changes nothing that anything else reads."""

import uuid
from collections.abc import Iterator
from typing import Literal

from modelkiln.doctor.findings import Finding, tried
from modelkiln.errors import CommitConflictError, StoreAccessError
from modelkiln.store import Store
from modelkiln.store.index import INDEX, read_index
from modelkiln.store.reports import DIGEST, report_key

Party = Literal["airflow", "builder", "operator", "consumer", "device"]
_WRITES = {
    "airflow": [INDEX, "history/", "leases/", "status/", DIGEST],
    "builder": ["models/", "builds/", "parts/", "stopped/"],
    "operator": [INDEX, "history/", DIGEST],
}
_SCRATCH = {"airflow": "leases/doctor.json", "builder": "parts/doctor-{name}.json"}


def _read(store: Store) -> str:
    index = read_index(store)
    if entry := next(iter(index.entries()), None):
        store.read(entry.prefix + min(entry.files, key=lambda file: file.size).path)
    return f"{store.address} is at generation {index.generation}."


def _write_conditionally(store: Store, key: str) -> str:
    def fresh() -> bytes:
        return b'"%s"' % uuid.uuid4().hex.encode()

    store.write(key, fresh())
    first = store.read(key)
    store.commit(key, fresh(), first.tag)
    for header, stale in (("If-None-Match", None), ("If-Match", first.tag)):
        try:
            store.commit(key, fresh(), stale)
        except CommitConflictError:
            continue
        raise StoreAccessError(
            f"The server ignores {header} on a write, so one run could undo another's. Use AWS, "
            "or a MinIO or SeaweedFS of 2025 or later, with no proxy that drops the header."
        )
    return "A write over a newer object is refused."


def _may_write(store: Store, party: Party, places: list[str]) -> str:
    keys = {place: place + "doctor" * place.endswith("/") for place in places}
    if denied := [place for place, key in keys.items() if not store.may_write(key)]:
        raise StoreAccessError(
            f"This user may not write {', '.join(denied)}. In S3, deploy/s3-{party}.json allows it."
        )
    return f"It may write {', '.join(places)}."


def _delete(store: Store) -> str:
    store.delete(["models/doctor"])
    return "It may delete versions."


def examine(store: Store, party: Party, name: str, *, strict: bool = True) -> Iterator[Finding]:
    """Try the store's rights as the party called `name`. With `strict`, too many are a warning."""
    yield (reading := tried("reading the store", lambda: _read(store)))
    if reading.state != "ok":
        return
    if places := [report_key(name)] if party == "device" else _WRITES.get(party):
        yield tried("writing", lambda: _may_write(store, party, places))
    if scratch := _SCRATCH.get(party, "").format(name=name):
        yield tried("conditional writes", lambda: _write_conditionally(store, scratch))
    if party == "operator":
        yield tried("deleting", lambda: _delete(store))
    strict = strict and store.address.startswith("s3://")
    if strict and INDEX not in (places or []) and store.may_write(INDEX):
        detail = f"These credentials may also write {INDEX}. deploy/s3-{party}.json is enough."
        yield Finding(subject="other rights", state="warning", detail=detail)
