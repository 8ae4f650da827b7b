"""What is beyond a backend on any builder. It needs no extra, so that `kiln check` can tell."""

from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.targets import Target

NEUTRAL = {
    "sliding_window_size": -1,
    "attention_sink_size": -1,
    "tensor_parallel_shards": 1,
    "pipeline_parallel_stages": 1,
}
"""The overrides that not every compiler can honour, each with the value that asks for nothing."""
_FT_GPUS = range(80, 101)


def overrides_of(spec: BuildSpec) -> dict[str, int]:
    """Those that ask for something."""
    given = spec.overrides.given()
    return {key: value for key, value in given.items() if NEUTRAL.get(key) != value}


def require_of_tvm(overrides: dict[str, int], target: Target) -> None:
    endless = ["context_window_size -1"] * (overrides.get("context_window_size") == -1)
    if others := sorted(overrides.keys() & NEUTRAL.keys()) + endless:
        raise InputError(
            f"The tvm compiler, chosen for {target}, cannot honour {', '.join(others)}. "
            "Remove that override, or use the mlc compiler."
        )


def require_of_mlc(quantization: str, target: Target) -> None:
    if quantization == "q4f16_ft" and target.sm not in _FT_GPUS:
        raise InputError(
            f"mlc-llm's q4f16_ft runs only on GPUs from sm80 to sm100, not on {target}. Use "
            "q4f16_1, or the tvm compiler for this target."
        )


def require_of_mlc_converter(spec: BuildSpec, model_type: str) -> None:
    if spec.calibrate or spec.gpu_memory:
        raise InputError(
            "calibrate and gpu_memory need modelkiln's own converter, which does not cover "
            f"{spec.quantization} for {model_type}. Remove them."
        )


def cannot_merge(quantization: str) -> InputError:
    return InputError(
        f"Only modelkiln's own converter merges an adapter, and it does not cover this model "
        f"in {quantization}. Merge it with PEFT's merge_and_unload(), and give the result."
    )
