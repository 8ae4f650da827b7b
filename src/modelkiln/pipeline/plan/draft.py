"""What a task's draft model is built as, and the refusals of one that cannot serve."""

from collections.abc import Mapping
from dataclasses import replace

from modelkiln import families
from modelkiln._util.text import size
from modelkiln.backends import memory
from modelkiln.backends.base import Compiler
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec, Overrides
from modelkiln.pipeline.model import SourceModel
from modelkiln.pipeline.plan.offline import DRAFT_QUANTIZATION, require_draft_family
from modelkiln.pipeline.plan.targets import Assignment
from modelkiln.runtime.engine.model import CPU_CHUNK
from modelkiln.source import Source
from modelkiln.targets import Target
from modelkiln.weights.design import Design

_NO_USE = (
    "only libraries of the tvm compiler use one, and the task has none. Add such a target, or "
    "remove draft."
)


def draft_spec(spec: BuildSpec, design: Design | None, source: Source) -> BuildSpec:
    """The draft model for a build of some design. Its prompt format serves only its checks."""
    require_draft_family(source.config)
    if not design:
        raise InputError(_NO_USE)
    context = min(design.limits.context, families.describe(source.config).context)
    where = spec.sources[-1]
    return BuildSpec(
        name=f"{spec.name}.draft",
        model_id="draft",
        model=where.model,
        revision=where.revision,
        conv_template=spec.conv_template,
        vision=False,
        force_conv_template=bool(spec.conv_template),
        quantization=DRAFT_QUANTIZATION,
        overrides=Overrides(
            context_window_size=context, prefill_chunk_size=min(context, CPU_CHUNK)
        ),
        calibrate=False if spec.calibrate is False else None,
        calibration_text=spec.calibration_text,
    )


def in_our_engine(compilers: Mapping[Target, Compiler]) -> dict[Target, Compiler]:
    """The libraries that `kiln serve` runs. Only those are given a draft model's."""
    return {target: compiler for target, compiler in compilers.items() if compiler.in_our_engine}


def draft_assignments(assignments: list[Assignment]) -> list[Assignment]:
    first, *others = (replace(a, compilers=in_our_engine(a.compilers)) for a in assignments)
    if not any(each.compilers for each in (first, *others)):
        raise InputError(_NO_USE)
    return [first, *(each for each in others if each.compilers)]


def require_match(model: SourceModel, draft: SourceModel) -> None:
    """Refuse a draft model that has other tokens, or that would take as long as the model."""
    ours, theirs = model.vocabulary.ids, draft.vocabulary.ids
    if differing := [token for token in ours | theirs if ours.get(token) != theirs.get(token)]:
        token = differing[0]
        raise InputError(
            f"its tokenizer is not the model's: {len(differing):,} of their tokens differ. "
            f"{token[:40]!r} is {ours.get(token, 'absent')} in the model's, and "
            f"{theirs.get(token, 'absent')} in the draft's. Choose a smaller model of the same "
            "series."
        )
    assert model.design
    assert draft.design
    large, small = map(memory.bytes_a_token, (model.design, draft.design))
    if small >= large:
        raise InputError(
            f"it reads {size(small)} of weights a token, and the model {size(large)}, so it would "
            "save no time. Choose a smaller one."
        )
