"""A stage's libraries: each is copied from an earlier version if it can be, or compiled."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from modelkiln.backends.base import CompileInput, Compiler
from modelkiln.backends.choose import all_compilers, design_compiler
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.libtvm import offers
from modelkiln.pipeline import keys
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build_plan import BuildPlan, LibraryPlan, Stage
from modelkiln.pipeline.changes import must_still_run
from modelkiln.pipeline.model import SourceModel
from modelkiln.runtime.chat.chat_config import CHAT_CONFIG
from modelkiln.store import builds
from modelkiln.store.index import read_index
from modelkiln.store.records import Library
from modelkiln.targets import Target
from modelkiln.weights.cache_layout import in_mlc
from modelkiln.weights.formats import Bits


class Libraries:
    def __init__(
        self,
        plan: BuildPlan,
        stage: Stage,
        model: SourceModel,
        attempt: Attempt,
        toolchain: Toolchain,
        threads: int,
    ) -> None:
        self._stage, self._attempt, self._threads = stage, attempt, threads
        self._index, settings = read_index(attempt.store), model.converter.settings
        overrides, self._reuses_weights = plan.spec.effective_overrides, plan.reuse_weights
        self._inputs = CompileInput(model.design, attempt.folder / CHAT_CONFIG, overrides)
        known = all_compilers(toolchain, settings)
        self.compilers = {Target.parse(x.target): known[x.compiler] for x in stage.libraries}
        self.records = [
            Library(
                target=planned.target,
                path=target.library,
                key=planned.key,
                compiler=compiler.name,
                runtime=compiler.runtime(),
                runtime_sources=compiler.runtime_sources(),
                loads_on=compiler.loads_on(),
                not_run=compiler.obstacle(target, toolchain.gpu, overrides),
                builder=stage.builder,
            )
            for planned, (target, compiler) in zip(
                stage.libraries, self.compilers.items(), strict=True
            )
        ]
        left = must_still_run(self.records, one_gpu=plan.default_targets)
        if plan.require_run and left:
            raise InputError(
                f"KILN_REQUIRE_RUN forbids publishing a library that was not run, and "
                f"{left[0].target} cannot run here: {left[0].not_run}. Give that target a builder "
                "with such a device, choose a target for this one, or unset it."
            )
        running = [Target.parse(record.target) for record in self.records if not record.not_run]
        self.runnable = {target: self.compilers[target] for target in running}
        """The libraries that check the weights. If none can, one is made just for that."""
        here = Target(toolchain.cpu)
        if model.design and not (running or stage.extends) and here not in self.compilers:
            self.runnable[here] = design_compiler(toolchain, settings)

    @contextmanager
    def making(self) -> Iterator[Callable[[Bits | None], None]]:
        """Make the libraries in other threads during the block, and wait for them at its end.

        Those of q4f16_mix begin only when the block calls back with the widths of its weights.
        """
        pool, design = ThreadPoolExecutor(self._threads), self._inputs.design
        started: list[Future[None]] = []

        def start() -> None:
            pairs = zip(self._stage.libraries, self.records, strict=True)
            started.extend(pool.submit(self._make, *pair) for pair in pairs)
            for target in self.runnable.keys() - self.compilers.keys():
                started.append(pool.submit(self._compile, target, self.runnable[target]))

        def set_bits(bits: Bits | None) -> None:
            if design and design.budget:
                self._inputs = replace(self._inputs, design=replace(design, bits=bits))
                start()

        try:
            if not (design and design.budget):
                start()
            yield set_bits
            for library in started:
                library.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _make(self, planned: LibraryPlan, record: Library) -> None:
        attempt, target = self._attempt, Target.parse(planned.target)
        compiler, design, reuse = self.compilers[target], self._inputs.design, planned.reuse
        if design and planned.key_without_bits:
            record.key = keys.with_bits(planned.key_without_bits, design.bits)
            reuse = reuse or self._reuses_weights
        part = builds.find_part(attempt.store, self._index, record.key) if reuse else None
        if not attempt.reuse(part, planned.target):
            self._compile(target, compiler)
            attempt.send(attempt.folder / target.library)
        record.needs = compiler.needs(attempt.folder / target.library, target)
        if not (design and compiler.in_our_engine):
            return
        if design.lora or design.pooling or design.tower:
            record.needs.append(offers.RELEASE_0_3)
        if not (design.pooling or in_mlc(design)):
            record.needs.append(offers.OUR_ENGINE)
        elif design.transformer.recurrents:
            record.needs.append(offers.STATE_CHECKPOINTS)

    def _compile(self, target: Target, compiler: Compiler) -> None:
        output = self._attempt.folder / target.library
        with self._attempt.step(f"compile {target}") as step:
            compiler.compile(self._inputs, target, output)
            step.bytes = output.stat().st_size
