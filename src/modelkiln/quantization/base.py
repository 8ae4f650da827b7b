"""What every quantization method answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from modelkiln.families import Decoder
from modelkiln.settings import Settings
from modelkiln.source import Source

Finished = Callable[[Path], object]
"""Is called with each file as soon as it is whole."""


class Method(ABC):
    """A way to choose codes and scales. They all write the same formats."""

    name: ClassVar[str]
    revision: ClassVar[int]
    """Raise it when the method would give other bytes. Only its own weights are then rebuilt."""
    step: ClassVar[str]
    """What a build's progress and record call the work."""
    quantizations: ClassVar[tuple[str, ...]]

    def dataset_key(self) -> str | None:
        """Stands for the text that it learns from, if any."""
        return None

    @abstractmethod
    def memory(self, decoder: Decoder) -> int:
        """An estimate of the bytes that it needs, beyond those of a build that does nothing."""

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
