"""One sync of a device: a look at the index, each model in turn, and a report."""

import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, ValidationError

from modelkiln._util import disk
from modelkiln._util.gpu import find_gpu
from modelkiln._util.machine import usable_memory
from modelkiln._util.text import digest, size
from modelkiln.client.choose import Chosen, published_bytes, served_entry
from modelkiln.client.install import refuse_older
from modelkiln.client.ledger import Seen
from modelkiln.client.sync.follow import Follower, UnfitError, Wishes
from modelkiln.client.sync.slot import STATE, Slot
from modelkiln.client.verify import verify_folder
from modelkiln.errors import CheckError, InputError, KilnError
from modelkiln.store.base import Store
from modelkiln.store.index import INDEX, parse
from modelkiln.store.records import Index, now
from modelkiln.store.reports import HEARTBEAT, MAX_MODELS, DeviceReport, ModelReport, report_key
from modelkiln.store.transport import require_authentic
from modelkiln.targets import host_cpu

log = logging.getLogger(__name__)
_BOARD = Path("/proc/device-tree")


def _of_the_board(name: str) -> str:
    return (_BOARD / name).read_text().strip("\0\n ") if (_BOARD / name).exists() else ""


def own_id() -> str:
    """Jetsons that were flashed from one image share their host name, and not their serial."""
    return _of_the_board("serial-number") or socket.gethostname()


def hardware() -> str:
    gpu = find_gpu()
    parts = [_of_the_board("model"), host_cpu(), size(usable_memory())]
    parts.append(f"sm{gpu.sm}, CUDA {gpu.cuda / 10}" if gpu else "no GPU")
    return ", ".join(filter(None, parts))


class _Memory(BaseModel):
    """The last index, with what lets the next request be conditional."""

    address: str = ""
    tag: str = ""
    index: str = ""
    seen: Seen | None = None


class _Sent(BaseModel):
    digest: str
    at: datetime


@dataclass
class Synced:
    models: dict[str, ModelReport] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    troubles: list[KilnError] = field(default_factory=list)
    """What may have passed by the next sync."""


def _as_trouble(error: KilnError | OSError) -> KilnError:
    if isinstance(error, KilnError):
        return error
    return KilnError(f"{error}. Check the folder's permissions and its free space.")


@dataclass
class Device:
    id: str
    root: Path
    names: list[str]
    wishes: Wishes = field(default_factory=Wishes)
    public_key: Path | None = None
    allow_older: bool = False

    def __post_init__(self) -> None:
        for folder in (self.root / name for name in self.names):
            ours = (folder / STATE).exists() or (folder / "current").is_symlink()
            if not ours and any(path.name != f".{STATE}.new" for path in folder.glob("*")):
                raise InputError(
                    f"{folder} holds files that `kiln sync` did not make. Move them, or choose "
                    "another output."
                )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """For as long as one sync takes, so that `--back` and `--retry` get in between two."""
        (self.root / ".kiln").mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(disk.locked(self.root / ".kiln" / "lock", wait=False))
            except BlockingIOError:
                log.info("Waiting for another sync of %s.", self.root)
                stack.enter_context(disk.locked(self.root / ".kiln" / "lock"))
            yield

    def sync(self, store: Store, report_to: Store | None = None) -> Synced:
        synced = Synced()
        with self.claimed():
            looked = None
            followers = [Follower(Slot.open(self.root / name), self.wishes) for name in self.names]
            for follower in followers:  # before the network, which may be slow to fail
                follower.try_to_settle()
            try:
                looked = self._look(store)
            except (KilnError, OSError) as error:
                synced.troubles.append(_as_trouble(error))
            unseen = str(synced.troubles[0]) if synced.troubles else ""
            for name, follower in zip(self.names, followers, strict=True):
                said = self._sync_one(follower, store, looked, unseen, synced.troubles)
                synced.models[name] = said
                synced.changed += [name] * follower.changed
            try:
                if report_to:
                    self._report(report_to, synced)
            except (KilnError, OSError, ValidationError) as error:
                synced.troubles.append(KilnError(f"The report was not sent. {error}"))
        return synced

    def _look(self, store: Store) -> tuple[Index, bytes]:
        require_authentic(store)
        path = self.root / ".kiln" / "index.json"
        try:
            known = _Memory.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            known = _Memory()
        asks = known.tag and known.address == store.address
        found = store.read_if_changed(INDEX, known.tag) if asks else published_bytes(store)
        data = found.data if found else known.index.encode("latin-1")
        index = parse(store, INDEX, data, self.public_key)
        if not self.allow_older:
            refuse_older(store, Seen.of(index), known.seen, self.root)
        if found:
            memory = _Memory(
                address=store.address,
                tag=found.tag,
                index=data.decode("latin-1"),  # byte for byte
                seen=Seen.of(index),
            )
            if memory != known:
                disk.write_whole(path, memory.model_dump_json().encode())
        return index, data

    def _sync_one(
        self,
        follower: Follower,
        store: Store,
        looked: tuple[Index, bytes] | None,
        unseen: str,
        troubles: list[KilnError],
    ) -> ModelReport:
        slot, state = follower.slot, follower.slot.state
        said, coming = ModelReport(), None
        try:
            if looked:
                coming = self._follow(follower, store, *looked, said)
            elif state.said.result == "failed":
                said = state.said
            else:
                said = ModelReport(result="stuck", cause=unseen)
            follower.settle()
            if coming is not None:
                slot.prune(coming)
        except (KilnError, OSError) as error:
            troubles.append(trouble := _as_trouble(error))
            if said.result != "failed":
                said.result, said.cause = "stuck", str(trouble)
        if state.good:
            said.version, said.tokens_per_second = state.good.version, state.good.tokens_per_second
        state.said = ModelReport.model_validate(said.model_dump())
        if slot.root.exists():
            with suppress(OSError):  # all that matters was saved before it was acted on
                slot.save()
        return state.said

    def _follow(
        self, follower: Follower, store: Store, index: Index, data: bytes, said: ModelReport
    ) -> list[str]:
        """Try what is due, in order. Returns the folders that a later sync may still want."""
        slot, name = follower.slot, follower.slot.root.name
        running = slot.state.good.version if slot.state.good else None
        due = index.due_to(self.id, name, running)
        rollout = index.live_rollouts.get(name)
        if rollout and (cause := slot.state.refused.get(rollout.entry.version)):
            said.result, said.wanted, said.cause = "failed", rollout.entry.version, cause
        if not due and not any(entry.name == name for entry in index.entries()):
            served_entry(store, index, name)  # which says that there is none, and what is near

        def coming() -> list[str]:
            return [self.wishes.folder(e.version) for e in due if e.version not in refused]

        refused = slot.state.refused
        slot.save()
        slot.prune(coming())
        for entry in due:
            if said.result == "ok":
                said.wanted = entry.version
            try:
                follower.follow(store, Chosen(index, entry, data if index.signature else None))
                break
            except (CheckError, UnfitError) as error:
                if said.result == "ok":
                    said.result, said.cause = "failed", str(error)
        if said.result == "ok":
            said.wanted = None
        return coming()

    def _report(self, store: Store, synced: Synced) -> None:
        folders = sorted(path.parent for path in self.root.glob(f"*/{STATE}"))
        others = {f.name: Slot.open(f).state.said for f in folders if f.name not in self.names}
        models = sorted([*synced.models.items(), *others.items()][:MAX_MODELS])
        report = DeviceReport(hardware=hardware(), models=dict(models))
        path, data = self.root / ".kiln" / "sent.json", report.model_dump_json().encode()
        sent = _Sent(digest=digest([store.address, self.id, data.decode()]), at=now())
        with suppress(OSError, ValidationError):
            last = _Sent.model_validate_json(path.read_bytes())
            if last.digest == sent.digest and abs(sent.at - last.at) < HEARTBEAT:
                return
        store.write(report_key(self.id), data)
        with suppress(OSError):
            disk.write_whole(path, sent.model_dump_json().encode())

    def forgive(self) -> None:
        """Have the next sync try the versions that were refused."""
        with self.claimed():
            for slot in (Slot.open(self.root / name) for name in self.names):
                if slot.state.refused:
                    slot.state.refused = {}
                    slot.save()

    def go_back(self) -> dict[str, str]:
        """Return to the previous version and refuse the present one, without the store."""
        versions = {}
        with self.claimed():
            for name in self.names:
                follower = Follower(slot := Slot.open(self.root / name), self.wishes)
                leaving, previous = slot.state.good, slot.state.previous
                if not (leaving and previous) or previous.version in slot.state.refused:
                    raise InputError(
                        f"{slot.root} has no earlier good version. Use `kiln rollback`."
                    )
                if damage := verify_folder(slot.folder(previous.folder))[1]:
                    raise InputError(
                        f"The previous version is damaged: {damage[0]}. Use `kiln rollback`."
                    )
                follower.adopt(previous.version, previous.folder)
                if leaving.version != previous.version:
                    follower.refuse(leaving.version, "Someone ran `kiln sync --back` on it.")
                follower.settle()
                versions[name] = previous.version
        return versions
