"""Our compiler. It compiles and runs in other processes, which alone import TVM."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln._util.gpu import Gpu, misfit
from modelkiln._util.isolate import isolated
from modelkiln._util.linker import no_linker
from modelkiln._util.tensors import Array
from modelkiln.backends import capabilities
from modelkiln.backends.base import Compiler, Order, Trial, targets_of
from modelkiln.backends.native.installation import BUILD_EXTRA, require_tvm
from modelkiln.errors import InputError
from modelkiln.libtvm import offers
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.engine.model import Model
from modelkiln.store.records import Runtime
from modelkiln.targets import Target
from modelkiln.weights.design import Design, own_design

_PINNED = "0.26.0"
_TRIED = [
    Runtime(package="apache-tvm", version=version)
    for version in ("0.25.dev23+gbedfcb2b85", "0.25.0.post1", _PINNED, "0.27.0.post1")
]
"""The first is TVM's source of mid-May 2026, the generation of MLC's 0.20.0 wheels."""


class NativeCompiler(Compiler):
    name = "tvm"
    memory = 2**30
    max_kl = 0.001
    lean = True

    def _nvrtc(self, target: Target) -> str | None:
        """The version of NVIDIA's compiler for that target."""
        if target.cuda is None:
            return None
        return self.toolchain.nvrtc_13 if target.cuda >= 130 else self.toolchain.nvrtc

    def targets(self) -> list[Target]:
        tools, found = self.toolchain, []
        for version, gpus in ((tools.nvrtc, tools.gpus), (tools.nvrtc_13, tools.gpus_13)):
            cuda = int("".join(version.split(".")[:2])) if version else None
            found += targets_of(tools.linkers, cuda, gpus)
        return list(dict.fromkeys(found)) if tools.tvm else []

    def claims(self, target: Target) -> bool:
        return True

    def _require_tools(self, target: Target) -> None:
        require_tvm(self.toolchain)
        if target.cpu not in self.toolchain.linkers:
            raise InputError(f"Cannot make {target}: {no_linker(target.cpu, self.toolchain.cpu)}.")
        if target.cuda and not self._nvrtc(target):
            raise InputError(
                f"Cannot make {target} without NVIDIA's compiler wheels. {BUILD_EXTRA}."
            )

    def require_model(
        self, config: dict[str, Any], quantization: str, overrides: dict[str, int], target: Target
    ) -> None:
        own_design(config, quantization, {}, None)
        capabilities.require_of_tvm(overrides, target)

    def identity(self, target: Target) -> list[object]:
        tools = self.toolchain
        return [self.name, tools.compiler_revision, tools.tvm, self._nvrtc(target)]

    def _compile(self, order: Order, target: Target, output: Path) -> None:
        assert order.design, "require_model refuses a model that has no design"
        call = partial(compile_library, order.design, target, output, self.settings.thread_count)
        isolated(call, f"Compiling {target}")

    def runtime(self) -> Runtime:
        return Runtime(package="apache-tvm", version=str(self.toolchain.tvm))

    def loads_on(self) -> list[Runtime]:
        return _TRIED if self.toolchain.tvm == _PINNED else [self.runtime()]

    def needs(self, library: Path, target: Target) -> list[str]:
        return [offers.FFI, offers.VM, *[offers.CUDA] * bool(target.sm)]

    def obstacle(self, target: Target, gpu: Gpu | None, overrides: dict[str, int]) -> str | None:
        return misfit(target, gpu)

    def run(self, folder: Path, target: Target, trial: Trial) -> tuple[list[str], Array]:
        call = partial(_run, folder, target, trial, self.settings.thread_count)
        return isolated(call, f"Running {target}", self.settings.check_timeout)


def compile_library(design: Design, target: Target, output: Path, threads: int) -> None:
    from modelkiln.backends.native import library

    library.build(design, target, output, threads)


def _run(folder: Path, target: Target, trial: Trial, threads: int) -> tuple[list[str], Array]:
    dialogue = Dialogue(folder)
    asked = [(dialogue.prompt(question), limit) for question, limit in trial.questions]
    capacity = max(sum(map(len, trial.steps)), 512, *(len(prompt) + n for prompt, n in asked))
    model = Model(
        folder, folder / target.library, threads=threads, gpu=bool(target.sm), capacity=capacity
    )
    said = [list(model.generate(model.fitted(p, n), n, dialogue.stop_ids)) for p, n in asked]
    logits = [model.prefill(step) if step[1:] else model.decode(*step) for step in trial.steps]
    return [dialogue.answer().whole(tokens) for tokens in said], np.array(logits)
