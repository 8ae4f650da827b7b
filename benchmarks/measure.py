"""Times whole processes, and prints rows of a Markdown table."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from modelkiln.source import open_source

KILN = [sys.executable, "-m", "modelkiln"]
# A child of a large process starts with its parent's peak, so a small one does the measuring.
_WATCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("\\n", time.perf_counter() - start, usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)
sys.exit(bool(status))
"""


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    memory: int = 0
    cpu_seconds: float = 0

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s" + f", {self.memory / 1e6:.0f} MB" * bool(self.memory)


def smollm(size: str) -> str:
    return f"HF://HuggingFaceTB/SmolLM2-{size}-Instruct"


def downloaded(model: str) -> Path:
    """A model on the Hub, or the SmolLM2 of that size."""
    source = open_source(model if "/" in model else smollm(model))
    return source.fetch([*source.small_files, *source.weight_files])


def process(
    *command: object, repeats: int = 1, before: Callable[[], object] = os.sync, **variables: object
) -> Cost:
    """The best of some runs."""
    costs = []
    for _ in range(repeats):
        before()
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(
            [sys.executable, "-Sc", _WATCHER, *map(str, command)],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
        seconds, memory, cpu = done.stdout.split()[-3:]
        costs.append(Cost(float(seconds), int(memory), float(cpu)))
    return min(costs)


def best_time(call: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare(work: str, ours: Cost, baseline: str, theirs: Cost) -> None:
    row(work, ours, f"{baseline}: {theirs.seconds:.2f} s", f"{ours.seconds / theirs.seconds:.3g}")
