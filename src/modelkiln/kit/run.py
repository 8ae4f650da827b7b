"""What `python3 KIT` does. Each part has a process of its own, since CUDA's errors are lasting."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from modelkiln._util import text
from modelkiln._util.gpu import find_gpu, misfit
from modelkiln._util.isolate import isolated
from modelkiln._util.machine import usable_cores
from modelkiln.errors import KilnError
from modelkiln.kit import CONTENTS, checks, timing
from modelkiln.targets import Target, target_for

T = TypeVar("T")
_PART_SECONDS = 600


class Run:
    def __init__(self, kit: Path) -> None:
        self.kit, self.threads = kit, usable_cores()
        self.contents = json.loads((kit / CONTENTS).read_bytes())
        self.failures: list[str] = []
        self.results: dict[str, Any] = {"target": self.contents["target"]}

    def fail(self, message: str) -> None:
        self.failures.append(message)
        print(f"FAILED {message}", flush=True)

    def attempt(self, name: str, call: Callable[[], T]) -> T | None:
        try:
            return isolated(call, "It", _PART_SECONDS)
        except KilnError as error:
            self.fail(f"{name}: {error}")
            return None

    def check_files(self) -> None:
        """Checks the kit's checksums, since the CPU and the GPU would agree on a damaged weight."""
        for name, sha256 in self.contents["files"].items():
            path = self.kit / name
            if not path.is_file() or text.file_sha256(path) != sha256:
                self.fail(f"{name} is missing or damaged. Copy the kit again.")

    def check_models(self, only: list[str]) -> None:
        errors = self.results["logit_errors"] = {}
        for name in only or self.contents["models"]:
            call = partial(checks.check_model, self.kit / "models" / name, self.threads)
            if (error := self.attempt(name, call)) is not None:
                errors[name] = error
                print(f"{name:18} agrees with the CPU to {error:.3%}", flush=True)

    def time_kernels(self, prefill: int) -> None:
        folder, kernels = self.kit / "kernels", timing.Kernels.load(self.contents["kernels"])
        bandwidth = self.attempt("bandwidth", partial(timing.bandwidth, folder / "cuda.so"))
        if bandwidth is None:
            return
        rows: list[dict[str, object]] = []
        self.results |= {"bytes_per_second": bandwidth, "kernels": rows}
        print(f"\nCopying, the GPU's memory moves {text.size(bandwidth)} a second.")
        print(f"{'Kernel':32} {'Tokens':22} {'us':>9} {'Of bandwidth':>13} {'TFLOP/s':>8}")
        calls = {
            layer.function: partial(timing.time_layer, folder, layer, prefill, self.threads)
            for layer in kernels.linears
        }
        for heads in kernels.attentions:
            sizes = heads, kernels.contexts, prefill, self.threads
            calls[f"attention {heads.name}"] = partial(timing.time_attention, folder, *sizes)
        calls["sampler"] = partial(timing.time_sampler, folder, kernels.vocab_size)
        for name, call in calls.items():
            for timed in self.attempt(name, call) or []:
                share, flops = (
                    timed.bytes / timed.seconds / bandwidth,
                    timed.operations / timed.seconds,
                )
                rows.append(asdict(timed) | {"share": share, "flops": flops})
                print(
                    f"{timed.kernel:32} {timed.work:22} {timed.seconds * 1e6:9.1f} {share:13.0%} "
                    f"{flops / 1e12:8.2f}",
                    flush=True,
                )


def _arguments(models: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Tests modelkiln's CUDA libraries on this GPU.")
    parser.add_argument("--only", action="append", choices=models, help="one model, untimed")
    parser.add_argument("--no-timing", action="store_true", help="only check the models")
    parser.add_argument("--tokens", type=int, default=512, help="in a timed prefill")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    if not 1 <= arguments.tokens <= 8192:
        parser.error("--tokens takes 1 to 8192")
    return arguments


def main(kit: Path) -> int:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(kit), os.getenv("PYTHONPATH")]))
    run, gpu = Run(kit), find_gpu()
    arguments, target = _arguments(run.contents["models"]), Target.parse(run.contents["target"])
    if reason := misfit(target, gpu):
        advice = "Check the driver with nvidia-smi."
        if gpu:
            advice = f"Make one with `kiln kit DIR --target {target_for(gpu.sm)}`."
        print(f"This kit cannot run here: {reason}. {advice}", file=sys.stderr)
        return 2
    assert gpu
    print(f"{target}, on an sm{gpu.sm} GPU with a driver for CUDA {gpu.cuda / 10}\n")
    run.check_files()
    run.check_models(arguments.only or [])
    if not (arguments.only or arguments.no_timing):
        run.time_kernels(arguments.tokens)
    if arguments.json:
        text.write_json(
            arguments.json, run.results | {"gpu": asdict(gpu), "failures": run.failures}
        )
    print(f"\n{len(run.failures)} failed." if run.failures else "\nAll passed.")
    return int(bool(run.failures))
