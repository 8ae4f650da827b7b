"""Our compiler. It compiles and runs in other processes, which alone import TVM."""

from functools import partial
from pathlib import Path
from typing import Any

from modelkiln._util.gpu import Gpu
from modelkiln._util.isolate import isolated
from modelkiln._util.linker import no_linker
from modelkiln._util.tensors import Array
from modelkiln.backends.base import NEUTRAL, Compiler, Order, Trial, targets_of
from modelkiln.backends.native.installation import BUILD_EXTRA, require_tvm
from modelkiln.errors import InputError
from modelkiln.runtime import loading
from modelkiln.runtime.dialogue import Dialogue
from modelkiln.store.records import Runtime
from modelkiln.targets import Target
from modelkiln.weights.design import Design, own_design


class NativeCompiler(Compiler):
    name = "tvm"
    memory = 2**30

    def targets(self) -> list[Target]:
        tools = self.toolchain
        cuda = int("".join(tools.nvrtc.split(".")[:2])) if tools.nvrtc else None
        return targets_of(tools.linkers, cuda, tools.gpus) if tools.tvm else []

    def claims(self, target: Target) -> bool:
        return True

    def _require_tools(self, target: Target) -> None:
        require_tvm(self.toolchain)
        if target.cpu not in self.toolchain.linkers:
            raise InputError(f"Cannot make {target}: {no_linker(target.cpu, self.toolchain.cpu)}.")
        if target.cuda and not self.toolchain.nvrtc:
            raise InputError(
                f"Cannot make {target} without NVIDIA's compiler wheels. {BUILD_EXTRA}."
            )

    def require_model(
        self, config: dict[str, Any], quantization: str, overrides: dict[str, int], target: Target
    ) -> None:
        own_design(config, quantization, {}, None)
        if others := sorted(overrides.keys() & NEUTRAL.keys()):
            raise InputError(
                f"The tvm compiler, chosen for {target}, cannot honour {', '.join(others)}. "
                "Remove that override, or use the mlc compiler."
            )

    def identity(self, target: Target) -> list[object]:
        tools = self.toolchain
        return [self.name, tools.compiler_revision, tools.tvm, tools.nvrtc if target.cuda else None]

    def _compile(self, order: Order, target: Target, output: Path) -> None:
        assert order.design, "require_model refuses a model that has no design"
        call = partial(compile_library, order.design, target, output, self.settings.thread_count)
        isolated(call, f"Compiling {target}")

    def runtime(self) -> Runtime:
        return Runtime(package="apache-tvm", version=str(self.toolchain.tvm))

    def obstacle(self, target: Target, gpu: Gpu | None, overrides: dict[str, int]) -> str | None:
        return loading.obstacle(target, gpu)

    def run(self, folder: Path, target: Target, trial: Trial) -> tuple[str, Array | None]:
        call = partial(_run, folder, target, trial, self.settings.thread_count)
        return isolated(call, f"Running {target}", self.settings.check_timeout)


def compile_library(design: Design, target: Target, output: Path, threads: int) -> None:
    from modelkiln.backends.native import library

    library.build(design, target, output, threads)


def _run(folder: Path, target: Target, trial: Trial, threads: int) -> tuple[str, Array | None]:
    if target.sm:
        loading.load_cuda_runtime()
    from modelkiln.runtime.model import Model

    dialogue = Dialogue(folder)
    model = Model(folder, folder / target.library, threads=threads, gpu=bool(target.sm))
    prompt = dialogue.prompt(trial.question)[-max(model.capacity - trial.answer_tokens, 1) :]
    tokens = model.generate(prompt, trial.answer_tokens, dialogue.stop_ids)
    answer = "".join(dialogue.answer(tokens))
    if not trial.probe:
        return answer, None
    model.prefill(trial.probe[:-1], sequence=1)
    return answer, model.decode(trial.probe[-1], sequence=1)
