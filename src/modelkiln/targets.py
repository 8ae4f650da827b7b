"""What a library is compiled for: a CPU, and perhaps a CUDA version and a GPU."""

import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

CompilerName = Literal["tvm", "mlc"]
ModelTask = Literal["chat", "embedding", "rerank"]
"""What a model gives: tokens, a vector for each text, or a score for a query and a document."""
BUILDER_NAME = r"^[a-z0-9][a-z0-9_-]{0,29}$"
CPUS = ("x86_64", "aarch64")
DRAFT = "draft-"
"""What stands before the names of a draft model's libraries and weights, in a version."""
ADAPTER = "adapter-"
"""What stands before an adapter's name, in the names of its files."""
VISION = "vision-"
"""What stands before the names of an image tower's weights, in a version."""
MAX_RANK = 256
"""The highest rank of an adapter that a library applies."""
_PATTERN = re.compile(r"(x86_64|aarch64)-(?:cpu|cu([1-9]\d{2})-sm([1-9]\d{1,2}))", re.ASCII)


def host_cpu() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def default_targets(cpu: str) -> list[str]:
    return [f"{cpu}-cu126-sm80", f"{cpu}-cpu"]


@dataclass(frozen=True)
class Target:
    cpu: str
    cuda: int | None = None
    sm: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Target":
        match = _PATTERN.fullmatch(text.strip().lower())
        if not match:
            raise ValueError(
                f"unknown target {text[:100]!r}. Write x86_64-cpu, aarch64-cpu, or CPU, CUDA "
                "version and GPU, as in x86_64-cu126-sm80 or aarch64-cu126-sm87"
            )
        cpu, cuda, sm = match.groups()
        return cls(cpu, int(cuda), int(sm)) if cuda else cls(cpu)

    @classmethod
    def find(cls, text: str) -> "Target | None":
        """Parse a store's target, or give None for one that only a later release knows."""
        return cls.parse(text) if _PATTERN.fullmatch(text.strip().lower()) else None

    def __str__(self) -> str:
        return f"{self.cpu}-cu{self.cuda}-sm{self.sm}" if self.cuda else f"{self.cpu}-cpu"

    def rank(self) -> tuple[int, int]:
        """A sort key: of the targets that fit a machine, the highest suits it best."""
        return self.sm or 0, self.cuda or 0

    @property
    def library(self) -> str:
        return f"{self}.so"

    @property
    def triple(self) -> str:
        return f"{self.cpu}-linux-gnu"


def target_for(sm: int) -> Target:
    """This CPU with that GPU, in the oldest CUDA that our compiler has for it."""
    return Target(host_cpu(), 126 if sm <= 90 else 130, sm)


def adapter_weights_file(name: str) -> str:
    return f"{ADAPTER}{name}.npz"


def adapter_settings_file(name: str) -> str:
    """The file with an adapter's changes to the chat config, and its recorded logits."""
    return f"{ADAPTER}{name}.json"


def adapters_among(files: Iterable[str]) -> list[str]:
    """The names of the adapters whose weights are among these files."""
    return [found[1] for file in files if (found := re.fullmatch(rf"{ADAPTER}(.+)\.npz", file))]


def task_in_words(task: str) -> str:
    return {"chat": "a chat model", "embedding": "an embedder", "rerank": "a reranker"}.get(
        task, task
    )
