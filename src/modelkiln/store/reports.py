"""What devices say of themselves, each in one object. It is strangers' text, so all is bounded."""

import logging
import re
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from modelkiln._util.threads import in_threads
from modelkiln.errors import InputError, MissingObjectError, StoreAccessError, StoreError
from modelkiln.store.base import Listed, Store
from modelkiln.store.wire import Name

log = logging.getLogger(__name__)
REPORTS = "reports/"
DIGEST = "fleet.json"
HEARTBEAT = timedelta(hours=6)
"""How long a device with nothing new to say waits before it reports again."""
MAX_BYTES = 2**16
MAX_MODELS = 32
RECENT_REQUESTS = 100
"""How many of a server's last requests its figures are of."""
_FAILING_COUNT, _FAILING_SHARE = 5, 0.1
_MAX_WORDS = 300
_DEVICE = r"[A-Za-z0-9_][A-Za-z0-9._:@+=-]{0,127}"
_KEY = re.compile(rf"{REPORTS}({_DEVICE})\.json")
_PARALLEL = 16
_WORTH_A_DIGEST = 50


def device_id(word: str) -> str:
    if not re.fullmatch(_DEVICE, word.strip()):
        raise InputError(
            f"{word[:150]!r} is not a device's id. Use up to 128 letters, digits and "
            ". _ : @ + = -, beginning with a letter or digit."
        )
    return word.strip()


def report_key(device: str) -> str:
    return f"{REPORTS}{device}.json"


def _one_line(value: object) -> object:
    if not isinstance(value, str):
        return value
    line = " ".join(value.split())
    if len(line) > _MAX_WORDS:  # a cause comes first, or last after a path or a traceback
        line = f"{line[: _MAX_WORDS // 2]} ... {line[5 - _MAX_WORDS // 2 :]}"
    return line if line.isprintable() else "".join(c if c.isprintable() else "\ufffd" for c in line)


Words = Annotated[str, BeforeValidator(_one_line)]
ShortName = Annotated[Name, Field(max_length=255)]


ServerState = Literal["serving", "starting", "stopped", "dead"]


class ServerFigures(BaseModel):
    """A server's recent requests of one version, less those that were refused or abandoned."""

    requests: int = Field(default=0, ge=0, lt=10**9)
    failed_requests: int = Field(default=0, ge=0, lt=10**9)
    tokens_per_second: float | None = Field(default=None, ge=0, lt=1e9)
    """The speed at which an answer came, under whatever load there was."""

    @property
    def is_failing(self) -> bool:
        return self.failed_requests >= max(_FAILING_COUNT, _FAILING_SHARE * self.requests)


class ServerReport(ServerFigures):
    state: ServerState
    """`stopped` is on purpose. `dead` has ended otherwise, fails to start, or does not answer."""
    version: ShortName | None = None
    """The version that it serves, or last served."""
    cause: Words = ""
    """Why it could not load the version at `current`, if it tried."""
    refused_current: bool = False
    """Whether that was the version's fault."""


class ModelReport(BaseModel):
    version: ShortName | None = None
    """The version at the device's `current`."""
    result: Literal["ok", "failed", "stuck"] = "ok"
    """`failed` is a fault of the `wanted` version. `stuck` is the device's or the link's."""
    wanted: ShortName | None = None
    cause: Words = ""
    tokens_per_second: float | None = Field(default=None, ge=0, lt=1e9)
    """The decoding speed in the self-test of `version`. null if there was none."""
    server: ServerReport | None = None
    """null if no `kiln serve` has run on the device's `current`."""


class DeviceReport(BaseModel):
    hardware: Words = ""
    models: dict[ShortName, ModelReport] = Field(max_length=MAX_MODELS)


class Heard(BaseModel):
    tag: str
    at: datetime
    """When the report was written, by the store's clock, since a device's may be anything."""
    report: DeviceReport | None
    """The report, or None if it cannot be read."""


class _Digest(BaseModel):
    devices: dict[str, Heard] = {}


@dataclass
class Reports:
    devices: dict[str, Heard] = field(default_factory=dict)
    unread: int = 0
    """How many reports had changed, and were not read in the time that was allowed."""


def _read_digest(store: Store) -> dict[str, Heard]:
    found = store.find(DIGEST)
    try:
        return _Digest.model_validate_json(found.data).devices if found else {}
    except ValidationError:
        return {}


def _read_report(store: Store, item: Listed) -> Heard:
    data, report = b"", None
    with suppress(MissingObjectError, ValidationError):
        if item.size <= MAX_BYTES:
            with closing(store.stream(item.key)) as chunks:
                while len(data) <= MAX_BYTES and (chunk := next(chunks, None)):
                    data += chunk
            report = DeviceReport.model_validate_json(data[:MAX_BYTES])
    return Heard(tag=item.tag, at=item.modified, report=report)


def read_reports(store: Store, seconds: float = float("inf")) -> Reports:
    """Read every device's report, fetching for `seconds` those that fleet.json has not cached."""
    if not store.lists:
        raise StoreAccessError(
            f"{store.address} cannot be listed, so its reports cannot be found. Give its s3:// "
            "address with credentials, or the folder."
        )
    listed = {m[1]: item for item in store.scan(REPORTS) if (m := _KEY.fullmatch(item.key))}
    known = {d: heard for d, heard in _read_digest(store).items() if d in listed} if listed else {}
    changed = [d for d, item in listed.items() if d not in known or known[d].tag != item.tag]
    deadline = time.monotonic() + seconds

    def fetch(device: str) -> Heard | None:
        return _read_report(store, listed[device]) if time.monotonic() < deadline else None

    fetched = zip(changed, in_threads(fetch, changed, _PARALLEL), strict=True)
    fresh = {device: heard for device, heard in fetched if heard}
    known |= fresh
    for device, heard in known.items():
        heard.at = listed[device].modified  # a heartbeat has the same content, and so the same tag
    if len(fresh) >= _WORTH_A_DIGEST:
        try:
            store.write(DIGEST, _Digest(devices=known).model_dump_json().encode())
        except StoreError as error:
            log.warning("The reports' digest was not kept, so next time is as slow. %s", error)
    return Reports(known, len(changed) - len(fresh))
