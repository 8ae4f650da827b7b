"""Our compiler. It compiles and runs in other processes, which alone import TVM."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln._util.gpu import Gpu, misfit
from modelkiln._util.isolate import isolated
from modelkiln._util.tensors import Array
from modelkiln.backends.base import CompileInput, Compiler, Trial, targets_of
from modelkiln.backends.native import refusals
from modelkiln.libtvm import offers
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.engine.checks import require_mlc_functions_agree, require_shortcuts_agree
from modelkiln.runtime.engine.model import Model
from modelkiln.store.records import Runtime
from modelkiln.targets import Target
from modelkiln.weights.design import Design

_PINNED = "0.26.0"
_TRIED = [
    Runtime(package="apache-tvm", version=version)
    for version in ("0.25.dev23+gbedfcb2b85", "0.25.0.post1", _PINNED, "0.27.0.post1")
]
"""The runtimes that our libraries were loaded on. The first is that of MLC's 0.20.0 wheels."""


class NativeCompiler(Compiler):
    name = "tvm"
    memory = 2**30
    max_kl = 0.001
    lean = True
    in_our_engine = True

    def targets(self) -> list[Target]:
        tools, found = self.toolchain, []
        for version, gpus in ((tools.nvrtc, tools.gpus), (tools.nvrtc_13, tools.gpus_13)):
            cuda = int("".join(version.split(".")[:2])) if version else None
            found += targets_of(tools.linkers, cuda, gpus)
        return list(dict.fromkeys(found)) if tools.tvm else []

    def claims(self, target: Target) -> bool:
        return True

    def _require_tools(self, target: Target) -> None:
        refusals.require_tools(self.toolchain, target)

    def require_model(
        self, config: dict[str, Any], quantization: str, overrides: dict[str, int], target: Target
    ) -> None:
        refusals.require_library(config, quantization, overrides, target)

    def identity(self, target: Target) -> list[object]:
        tools = self.toolchain
        return [self.name, tools.compiler_revision, tools.tvm, tools.nvrtc_for(target)]

    def _compile(self, inputs: CompileInput, target: Target, output: Path) -> None:
        assert inputs.design, "require_model refuses a model that has no design"
        call = partial(compile_library, inputs.design, target, output, self.settings.thread_count)
        isolated(call, f"Compiling {target}")

    def runtime(self) -> Runtime:
        return Runtime(package="apache-tvm", version=str(self.toolchain.tvm))

    def loads_on(self) -> list[Runtime]:
        return _TRIED if self.toolchain.tvm == _PINNED else [self.runtime()]

    def needs(self, library: Path, target: Target) -> list[str]:
        return [offers.FFI, offers.VM, offers.CUDA] if target.sm else [offers.FFI, offers.VM]

    def obstacle(self, target: Target, gpu: Gpu | None, overrides: dict[str, int]) -> str | None:
        return misfit(target, gpu)

    def run(self, folder: Path, target: Target, trial: Trial) -> tuple[list[str], Array]:
        call = partial(_run, folder, target, trial, self.settings.thread_count)
        return isolated(call, f"Running {target}", self.settings.check_timeout)


def compile_library(design: Design, target: Target, output: Path, threads: int) -> None:
    from modelkiln.backends.native import library

    library.build(design, target, output, threads)


def _run(folder: Path, target: Target, trial: Trial, threads: int) -> tuple[list[str], Array]:
    adapter, adapters = trial.adapter, list(filter(None, [trial.adapter]))
    dialogue = Dialogue(folder, adapters)
    asked = [(dialogue.of_adapter(adapter).prompt(text), limit) for text, limit in trial.questions]
    capacity = max(sum(map(len, trial.steps)), 512, *(len(prompt) + n for prompt, n in asked))
    library, gpu = folder / target.library, bool(target.sm)
    model = Model(folder, library, threads=threads, gpu=gpu, capacity=capacity, adapters=adapters)
    stops = dialogue.stop_ids
    said = [list(model.generate(model.fitted(p, n), n, stops, adapter)) for p, n in asked]
    require_shortcuts_agree(model, trial.steps[0], adapter)
    require_mlc_functions_agree(model, trial.steps[0])
    logits = [
        model.prefill(step, 0, adapter) if step[1:] else model.decode(step[0], 0, adapter)
        for step in trial.steps
    ]
    return [dialogue.detokenizer().decode(tokens) for tokens in said], np.array(logits)
