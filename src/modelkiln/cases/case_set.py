"""All the cases of a task: its `prompts`, those of its file, and those of its adapters."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from modelkiln._util.machine import folder_for
from modelkiln.cases.reader import read_cases
from modelkiln.cases.schema import Case
from modelkiln.errors import InputError, MissingObjectError
from modelkiln.manifest import BuildSpec, PromptCheck
from modelkiln.manifest.names import S3_PREFIX
from modelkiln.settings import Settings
from modelkiln.store import open_store
from modelkiln.store.base import CHUNK

MAX_BYTES = 100_000_000


def _chunks(address: str, settings: Settings) -> Iterator[bytes]:
    try:
        if address.startswith(S3_PREFIX):
            prefix, _, name = address.rpartition("/")
            with closing(open_store(prefix, settings).stream(name)) as chunks:
                yield from chunks
        else:
            with Path(address).open("rb") as file:
                yield from iter(partial(file.read, CHUNK), b"")
    except (MissingObjectError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else "No such object"
        raise InputError(f"Cannot read the cases {address}: {cause}. Check the path.") from None


class Cases(ABC):
    """Cases that can be gone through many times, with one in memory."""

    @abstractmethod
    def __iter__(self) -> Iterator[Case]: ...

    @cached_property
    def _survey(self) -> tuple[int, str]:
        sha256, count = hashlib.sha256(), 0
        for case in self:
            sha256.update(case.model_dump_json(exclude={"where"}, exclude_none=True).encode())
            count += 1
        return count, sha256.hexdigest()[:32]

    def __len__(self) -> int:
        return self._survey[0]

    @property
    def digest(self) -> str:
        """What names these cases, however their file is saved. Finding it refuses a faulty one."""
        return self._survey[1]


class CaseSet(Cases):
    """The cases of the base model or of one adapter. It keeps a copy of their file."""

    def __init__(
        self,
        address: str | None,
        settings: Settings,
        prompts: Sequence[PromptCheck] = (),
        origin: str | None = None,
        adapter: str | None = None,
    ) -> None:
        """Fetch the file at `address`, a path or in S3. If that is a copy, `origin` names it."""
        self._prompts, self.origin, self.adapter = prompts, origin or address or "", adapter
        self.path = folder_for(self, settings.scratch) / "cases" if address else None
        if address and self.path:
            with self.path.open("wb") as copy:
                for chunk in _chunks(address, settings):
                    if copy.write(chunk) and copy.tell() > MAX_BYTES:
                        raise InputError(f"{address} is over 100 MB. Keep fewer or shorter cases.")

    def __iter__(self) -> Iterator[Case]:
        for number, check in enumerate(self._prompts):
            yield Case.inline(check, number)
        for case in read_cases(self.path, self.origin) if self.path else ():
            yield case.model_copy(update={"adapter": self.adapter}) if self.adapter else case


class TaskCases(Cases):
    """The base model's cases, and then each adapter's."""

    def __init__(
        self, spec: BuildSpec, settings: Settings, copies: Mapping[str, str] | None = None
    ) -> None:
        """`copies` has where to read a file in the place of the one that the task names."""

        def opened(file: str | None, adapter: str | None) -> CaseSet:
            address = file and (copies or {}).get(file, file)
            return CaseSet(address, settings, () if adapter else spec.prompts, file, adapter)

        of_adapters = (opened(a.cases, name) for name, a in spec.adapters.items() if a.cases)
        self.parts = [opened(spec.cases, None), *of_adapters]

    def __iter__(self) -> Iterator[Case]:
        return chain(*self.parts)
