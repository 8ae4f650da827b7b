"""Whether a build fits each of its task's devices, and how fast it could be there at most."""

from modelkiln._util.text import size
from modelkiln.backends import memory
from modelkiln.pipeline.model import is_lean
from modelkiln.pipeline.plan.resolved import ResolvedBuild
from modelkiln.store.status import Fit
from modelkiln.targets import Target


def fits(build: ResolvedBuild) -> tuple[list[Fit], str | None]:
    """The fit of each device, and the refusal for the smallest one that the limits exceed."""
    if not (build.spec.devices and (design := build.design)):
        return [], None
    found, causes, extras = [], {}, build.extras
    for name, sheet in build.spec.devices.items():
        compiler = build.compilers.get(Target.parse(sheet.target))
        lean = compiler.lean if compiler else is_lean(build.compilers.values())
        usable = sheet.usable_memory
        room = f"{name} has {size(usable)} for it"
        if cause := memory.misfit(design, usable, room, lean=lean, extras=extras):
            causes[usable] = cause
        ceiling = sheet.bandwidth / memory.bytes_a_token(design)
        fit = Fit(
            device=name,
            target=sheet.target,
            fits=not cause,
            needed_bytes=memory.estimate(design, lean=lean, extras=extras).total,
            usable_bytes=usable,
            longest_context=memory.longest_context(design, usable, lean=lean, extras=extras),
            ceiling_tokens_per_second=0 if design.pooling else round(ceiling, 1),
        )
        found.append(fit)
    return found, causes[min(causes)] if causes else None
