"""The libraries of one job: each is copied from an earlier version if it can be, or compiled."""

from concurrent.futures import Executor, Future

from modelkiln._util.gpu import find_gpu
from modelkiln.backends.base import Compiler
from modelkiln.errors import InputError
from modelkiln.pipeline.build.attempt import Attempt
from modelkiln.pipeline.build_plan import Job, LibraryJob
from modelkiln.pipeline.model import Blueprint
from modelkiln.store import builds
from modelkiln.store.index import read_index
from modelkiln.store.records import Library
from modelkiln.targets import Target, host_cpu


def unproven(libraries: list[Library], *, one_gpu: bool) -> list[Library]:
    """Those that KILN_REQUIRE_RUN objects to."""
    enough = one_gpu and any(Target.parse(x.target).sm and not x.not_run for x in libraries)
    return [] if enough else [library for library in libraries if library.not_run]


class Libraries:
    def __init__(self, job: Job, blueprint: Blueprint, attempt: Attempt) -> None:
        self._job, self._blueprint, self._attempt = job, blueprint, attempt
        self._index = read_index(attempt.store)
        self.records = [self._describe(library) for library in job.libraries]
        if job.require_run and (left := unproven(self.records, one_gpu=job.default_targets)):
            raise InputError(
                f"KILN_REQUIRE_RUN forbids publishing a library that was not run, and "
                f"{left[0].target} cannot run here: {left[0].not_run}. Give that target a builder "
                "with such a device, choose a target for this one, or unset it."
            )
        running = [Target.parse(lib.target) for lib in self.records if not lib.not_run]
        self.runnable = {target: blueprint.compilers[target] for target in running}
        """The libraries that check the weights. If none can, one is made just for that."""
        here, stand_in = Target(host_cpu()), blueprint.stand_in
        if stand_in and not (running or job.extends) and here not in blueprint.compilers:
            self.runnable[here] = stand_in

    def _describe(self, planned: LibraryJob) -> Library:
        target = Target.parse(planned.target)
        compiler = self._blueprint.compilers[target]
        not_run = compiler.obstacle(target, find_gpu(), self._blueprint.overrides)
        return Library(
            target=planned.target,
            path=target.library,
            key=planned.key,
            compiler=compiler.name,
            runtime=compiler.runtime(),
            runtime_sources=compiler.runtime_sources(),
            loads_on=compiler.loads_on(),
            not_run=not_run,
            builder=self._job.builder,
        )

    def start(self, pool: Executor) -> list[Future[None]]:
        started = [pool.submit(self._library, planned) for planned in self._job.libraries]
        unpublished = self.runnable.keys() - self._blueprint.compilers.keys()
        return started + [pool.submit(self._compile, t, self.runnable[t]) for t in unpublished]

    def _library(self, planned: LibraryJob) -> None:
        attempt, target = self._attempt, Target.parse(planned.target)
        compiler = self._blueprint.compilers[target]
        part = builds.find_part(attempt.store, self._index, planned.key) if planned.reuse else None
        if not attempt.reuse(part, planned.target):
            self._compile(target, compiler)
            attempt.send(attempt.folder / target.library)
        described = next(library for library in self.records if library.key == planned.key)
        described.needs = compiler.needs(attempt.folder / target.library, target)

    def _compile(self, target: Target, compiler: Compiler) -> None:
        folder = self._attempt.folder
        with self._attempt.step(f"compile {target}") as step:
            compiler.compile(self._blueprint.order(folder), target, folder / target.library)
            step.bytes = (folder / target.library).stat().st_size
