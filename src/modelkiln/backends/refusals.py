"""What no backend can do. Like each backend's own refusals, `kiln check` reads it with no extra."""

from collections.abc import Mapping
from typing import Any

from modelkiln import families
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.names import MIX
from modelkiln.targets import Target

MERGE = 'To merge an adapter, give it a task of its own, as "adapter".'
GPUS = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
"""The compute capabilities that CUDA 13 compiles for."""
_BEFORE_TURING = (35, 37, 50, 52, 53, 60, 61, 62, 70, 72)
"""The GPUs that nvcc knew until CUDA 13, which mlc-llm's compiler may reach."""


def require_gpu_exists(target: Target) -> None:
    """Refuse a GPU that no compiler knows. One past Hopper may be newer than this release."""
    if target.cuda is None or target.sm is None or target.sm >= 100:
        return
    if target.sm not in (*(_BEFORE_TURING if target.cuda < 130 else ()), *GPUS):
        raise InputError(
            f"No compiler can make {target}, since CUDA {target.cuda / 10} has no sm{target.sm}. "
            "`nvidia-smi --query-gpu=compute_cap --format=csv` gives a GPU's number: 8.7 is sm87."
        )


def require_runs_on_cpu(target: Target, cpu: str) -> None:
    """Under KILN_REQUIRE_RUN, refuse a target for another CPU than its builder's."""
    if target.cpu != cpu:
        raise InputError(
            f"KILN_REQUIRE_RUN is set, and an {cpu} builder cannot run {target}. Give that target "
            "a builder with its CPU, or unset it."
        )


def cannot_merge(quantization: str) -> InputError:
    """The error for an adapter on a model whose converter merges none."""
    return InputError(
        f"Only modelkiln's own converter merges an adapter, and it does not cover this model "
        f"in {quantization}. Merge it with PEFT's merge_and_unload(), and give the result."
    )


def beyond_mlc(spec: BuildSpec, config: Mapping[str, Any] | None) -> str | None:
    """What a build needs that only our compiler's libraries do, in words that follow "cannot"."""
    if spec.adapters:
        return "apply adapters"
    if spec.quantization == MIX:
        return f"read {MIX}"
    if config and families.task_of(config) != "chat":
        return "be served or checked as an embedder or a reranker"
    return "take images" if config and families.describe_tower(config, spec.vision) else None


def compiler_for(
    spec: BuildSpec, config: Mapping[str, Any] | None, asked: str, target: Target
) -> str:
    """A target's compiler, or `auto`. A build that needs ours gets it, or is refused."""
    if not (need := beyond_mlc(spec, config)):
        return asked
    if asked == "mlc":
        other = f" Or else: {MERGE}" if spec.adapters else ""
        raise InputError(
            f"{target} has the mlc compiler, whose libraries cannot {need}. Give it the tvm "
            f"compiler.{other}"
        )
    return "tvm" if asked == "auto" else asked
