"""What a device knows of one model: the content of its state.json."""

from typing import Annotated

from pydantic import BaseModel, Field

from modelkiln.store.reports import ModelReport

FolderName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]
"""A name under `versions/`: a version, and after a + the digest of any choice of libraries."""


class GoodVersion(BaseModel):
    """A version that has been current, and passed every check that its sync had."""

    version: str
    folder: FolderName
    tokens_per_second: float | None = None
    """The speed in its self-test, or None if it had none."""

    @classmethod
    def at(cls, folder: str) -> "GoodVersion":
        return cls(version=folder.partition("+")[0], folder=folder)


class State(BaseModel):
    good: GoodVersion | None = None
    """Where `current` leads, except during a trial."""
    previous: GoodVersion | None = None
    moving: bool = False
    """Whether `current` has begun to move since a command last succeeded, in whichever sync."""
    announced: FolderName | None = None
    """The folder for which a command last succeeded. A sync by hand may have had no command."""
    tries: dict[str, int] = {}
    """How often a version's trial began and never ended."""
    refused: dict[str, str] = {}
    """The versions that are not tried again, each with the cause."""
    recalled: list[str] = []
    """The versions on this device that the operator has taken back."""
    said: ModelReport = ModelReport()

    @property
    def kept(self) -> list[GoodVersion]:
        """The versions that stay on the disk, in the order in which the device prefers them."""
        passed = [found for found in (self.good, self.previous) if found]
        if self.announced and all(found.folder != self.announced for found in passed):
            passed.append(GoodVersion.at(self.announced))
        return passed

    @property
    def owes_command(self) -> bool:
        """Whether the server may be running anything other than `good`."""
        return self.moving or self.announced != (self.good.folder if self.good else None)

    def bars(self, passed: GoodVersion) -> bool:
        """Whether the device may not return to a version."""
        return passed.version in self.refused or passed.version in self.recalled

    def refuse(self, version: str, cause: str) -> None:
        self.said = ModelReport(result="failed", wanted=version, cause=cause)
        self.refused[version] = self.said.cause

    def report(self, said: ModelReport) -> ModelReport:
        """A copy of `said` with the good version and its speed."""
        version = self.good.version if self.good else None
        speed = self.good.tokens_per_second if self.good else None
        return said.model_copy(update={"version": version, "tokens_per_second": speed})

    def make_good(self, passed: GoodVersion | None) -> None:
        """Set the good version, and as `previous` the best other one that is not barred."""
        others = [p for p in (self.good, self.previous) if p and p != passed]
        self.good, self.previous = passed, min(others, key=self.bars, default=None)
