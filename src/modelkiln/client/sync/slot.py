"""One model's folder on a device: its versions, its links, and what became of each version."""

import logging
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from modelkiln._util import disk
from modelkiln.store.reports import ModelReport

log = logging.getLogger(__name__)
STATE = "state.json"


class Passed(BaseModel):
    """A version that has been current, and that its command accepted."""

    version: str
    folder: str
    tokens_per_second: float | None = None


class State(BaseModel):
    good: Passed | None = None
    previous: Passed | None = None
    moving: bool = False
    """Set before `current` moves, and until its command has succeeded."""
    announced: str | None = None
    """The folder for which a command last succeeded. A sync by hand may have had no command."""
    tries: dict[str, int] = {}
    """How often a version's trial began and never ended."""
    refused: dict[str, str] = {}
    """The versions that are not tried again, each with the cause."""
    said: ModelReport = ModelReport()

    @property
    def passed(self) -> list[str]:
        """The folders of the last two good versions."""
        return [found.folder for found in (self.good, self.previous) if found]


@dataclass
class Slot:
    root: Path
    state: State

    @classmethod
    def open(cls, root: Path) -> "Slot":
        slot = cls(root, State())
        try:
            slot.state = State.model_validate_json((root / STATE).read_bytes())
        except (FileNotFoundError, ValidationError):
            if name := slot.linked("current"):
                log.warning("%s is lost, so what is current is taken to be good.", root / STATE)
                slot.state.good = Passed(version=name.partition("+")[0], folder=name)
        return slot

    def folder(self, name: str) -> Path:
        return self.root / "versions" / name

    def linked(self, link: str) -> str | None:
        path = self.root / link
        return path.readlink().name if path.is_symlink() else None

    def point(self, link: str, name: str | None) -> None:
        if name == self.linked(link):
            return
        if name:
            disk.point(self.root / link, Path("versions", name))  # relative, for containers
        else:
            (self.root / link).unlink()

    def save(self) -> None:
        self.root.mkdir(exist_ok=True)
        disk.write_if_changed(self.root / STATE, self.state.model_dump_json(indent=2).encode())

    def prune(self, coming: list[str]) -> None:
        """Keep the last two good versions, and those that are `coming`, with their downloads."""
        names = [*self.state.passed, *coming, self.linked("current")]
        kept = {form.format(name) for name in names for form in ("{}", ".{}.partial", ".{}.lock")}
        for path in list((self.root / "versions").glob("*")):
            if path.name in kept:
                continue
            if path.is_dir() and not path.is_symlink():
                # Half of a version must never be taken for one.
                shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}")))
            else:
                path.unlink()
