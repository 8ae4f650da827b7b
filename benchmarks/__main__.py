import sys
import tempfile
from pathlib import Path

from benchmarks import (
    building,
    cases,
    chatting,
    converting,
    decoding,
    fleet,
    launches,
    lora,
    searching,
    serving,
    speculating,
    tool_use,
    updating,
)
from benchmarks.measure import row

PARTS = {
    "convert": converting.run,
    "scaling": converting.scaling,
    "compile": building.compiling,
    "build": building.whole_build,
    "pull": building.pulling,
    "plan": building.planning,
    "cases": cases.run,
    "gpu": decoding.on_a_gpu,
    "decode": decoding.on_the_cpu,
    "hybrids": decoding.hybrids,
    "mix": decoding.mixed,
    "lora": lora.run,
    "embed": searching.embedding,
    "see": searching.seeing,
    "serve": serving.run,
    "chat": chatting.run,
    "speculate": speculating.run,
    "tools": tool_use.run,
    "update": updating.run,
    "fleet": fleet.run,
}


def main(names: list[str]) -> None:
    parts = PARTS
    if names == ["quality"]:
        from benchmarks import quality

        parts = {"quality": quality.run}
    elif names == ["launches"]:
        parts = {"launches": launches.run}
    elif names == ["parity"]:
        parts = {"parity": searching.parity}
    elif names == ["retrain"]:
        from benchmarks import retraining

        parts = {"retrain": retraining.run}
    elif not set(names) <= PARTS.keys():
        sys.exit(f"Name some of {', '.join(PARTS)}; or quality, launches, parity or retrain alone.")
    else:
        row("Work", "modelkiln", "Baseline", "Time ratio")
        row(*["---"] * 4)
    for name in names or parts:
        with tempfile.TemporaryDirectory(prefix="kiln-bench-") as scratch:
            parts[name](Path(scratch))


main(sys.argv[1:])
