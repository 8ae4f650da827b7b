"""What a manifest's runs leave for each other and for the Models page. Consumers never read it."""

from datetime import datetime

from modelkiln.store.base import Store
from modelkiln.store.builds import read_record
from modelkiln.store.records import Record


class Report(Record):
    """What the last run that covered a build found."""

    request: str
    """A digest of what the manifest asked for."""
    cause: str | None
    run_id: str
    at: datetime


class Status(Record):
    builds: dict[str, Report] = {}


def status_key(manifest: str) -> str:
    return f"status/{manifest}.json"


def read_status(store: Store, manifest: str) -> Status:
    return read_record(store, status_key(manifest), Status) or Status()
