"""What a builder finds, where it builds and with its own credentials."""

from collections.abc import Iterator

from modelkiln._util.gpu import find_gpu
from modelkiln.backends.choose import builder_targets, choose_compiler, local_toolchain
from modelkiln.doctor import rights, sources
from modelkiln.doctor.findings import Finding, tried
from modelkiln.errors import KilnError
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.builds import Whereabouts
from modelkiln.manifest.target_choice import TargetChoice
from modelkiln.pipeline.pod import Argument, require_gpu
from modelkiln.settings import Settings
from modelkiln.store import open_store, store_address
from modelkiln.targets import Target


class Examination(Argument):
    """What a builder is asked to try."""

    builder: str | None
    store: str
    models: list[Whereabouts]
    targets: list[TargetChoice]
    defaults: bool
    """Whether some task takes the builder's default targets."""
    require_run: bool
    needs_gpu: bool

    @classmethod
    def of(cls, builds: list[BuildSpec], builder: str | None, settings: Settings) -> "Examination":
        there = settings.of_builder(builder)
        own = [build for build in builds if builder in (None, *build.builders)]
        compiler = None if settings.compiler == "auto" else settings.compiler
        targets = [
            choice.model_copy(update={"compiler": choice.compiler or compiler})
            for build in own
            for choice in build.named_targets(settings)
            if choice.builder == builder
        ]
        return cls(
            builder=builder,
            store=store_address(settings.store),
            models=list(dict.fromkeys(where for build in own for where in build.sources)),
            targets=list(dict.fromkeys(targets)),
            defaults=not builder and not all(build.targets or settings.targets for build in own),
            require_run=settings.require_run,
            needs_gpu=bool(there.worker_image and there.gpus),
        )


def _gpu(order: Examination) -> str:
    if order.needs_gpu:
        require_gpu()
    gpu = find_gpu()
    return f"sm{gpu.sm}, with a driver for CUDA {gpu.cuda / 10}." if gpu else "It has none."


def _targets(order: Examination, settings: Settings) -> Iterator[Finding]:
    toolchain = local_toolchain(settings)
    defaults = builder_targets(toolchain, settings) if order.defaults else []
    for choice in dict.fromkeys([*order.targets, *defaults]):
        target, name = Target.parse(choice.target), choice.target
        try:
            compiler = choose_compiler(target, choice.compiler, toolchain, settings)
        except KilnError as error:
            yield Finding(subject=name, state="problem", detail=str(error))
            continue
        made = f"The {compiler.name} compiler makes it"
        if obstacle := compiler.obstacle(target, find_gpu(), {}):
            forbidden = order.require_run and choice in order.targets
            yield Finding(
                subject=name,
                state="problem" if forbidden else "warning",
                detail=f"{made}, and it cannot be run here: {obstacle}.",
            )
        else:
            yield Finding(subject=name, state="ok", detail=f"{made}, and it can be run here.")


def examine(order: Examination, settings: Settings, *, in_pod: bool) -> Iterator[Finding]:
    """Try the GPU, the targets and the store. Outside a pod, Airflow tries the sources itself."""
    yield tried("GPU", lambda: _gpu(order))
    try:
        yield from _targets(order, settings)
    except KilnError as error:
        yield Finding(subject="toolchain", state="problem", detail=str(error))
    store = open_store(order.store, settings)
    yield from rights.examine(store, "builder", order.builder or "default", strict=in_pod)
    if in_pod:
        yield from sources.examine(order.models, settings)
