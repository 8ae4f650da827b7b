"""What every quantization method answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from modelkiln.families import Transformer
from modelkiln.settings import Settings
from modelkiln.source import Source

Finished = Callable[[Path], object]
"""A callback for each file of weights, as soon as the file is whole."""


class Method(ABC):
    """A way to choose codes and scales. Each is a frozen dataclass of its settings."""

    name: ClassVar[str]
    revision: ClassVar[int]
    """Raise it when the method would give other bytes. Only its own weights are then rebuilt."""
    step: ClassVar[str]
    """What a build's progress and record call the work."""
    quantizations: ClassVar[tuple[str, ...]]
    effort: str | None = None
    """`light` or `full` for a method that calibrates, and None for any other."""

    @classmethod
    def variants(cls, calibration_text: Path | None) -> "list[Method]":
        """The method with each of the settings that a planner may choose, the best first."""
        return [cls()]

    def fallback(self) -> "Method | None":
        """A cheaper variant, for a build in which this one fails."""
        return None

    def for_build(self, name: str, seconds: float | None) -> "Method":
        """The method as it runs in a build: with progress under `name`, and with a time limit."""
        return self

    def within(self, budget: int | None) -> "Method":
        """The method for weights of at most `budget` bytes, if it has any choice of their size."""
        return self

    def key(self) -> str | None:
        """What tells the method's weights from those of every other method and variant."""
        return self.name

    def text_sha256(self) -> str | None:
        """The SHA-256 of the text that the method calibrates on, if it has one."""
        return None

    def work(self, transformer: Transformer) -> float:
        """An estimate of the operations that calibrating takes."""
        return 0

    def memory(self, transformer: Transformer) -> int:
        """An estimate of the bytes that the method needs, beyond those of an idle build."""
        return 0

    @abstractmethod
    def write(
        self,
        source: Source,
        quantization: str,
        folder: Path,
        settings: Settings,
        finished: Finished,
    ) -> None:
        """Write the shards and their index."""
