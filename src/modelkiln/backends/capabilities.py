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
TVM_GPUS = {
    126: (75, 80, 86, 87, 89, 90),
    130: (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121),
}
"""What the tvm compiler makes in each CUDA version, with the NVRTC wheels that modelkiln pins."""
_BEFORE_TURING = (35, 37, 50, 52, 53, 60, 61, 62, 70, 72)
"""The GPUs that nvcc knew until CUDA 13, which mlc-llm's compiler may reach."""
_FT_GPUS = range(80, 101)


def overrides_of(spec: BuildSpec) -> dict[str, int]:
    """Those that ask for something."""
    given = spec.overrides.given()
    return {key: value for key, value in given.items() if NEUTRAL.get(key) != value}


def require_gpu_exists(target: Target) -> None:
    """Refuses a GPU that no compiler knows. One past Hopper may be newer than this release."""
    if target.cuda is None or target.sm is None or target.sm >= 100:
        return
    known = [*(_BEFORE_TURING if target.cuda < 130 else ()), *TVM_GPUS[130]]
    if target.sm not in known:
        raise InputError(
            f"No compiler can make {target}, since CUDA {target.cuda / 10} has no sm{target.sm}. "
            "`nvidia-smi --query-gpu=compute_cap --format=csv` gives a GPU's number: 8.7 is sm87."
        )


def require_tvm_target(target: Target) -> None:
    if target.cuda and target.sm not in TVM_GPUS.get(target.cuda, ()):
        possible = "; ".join(
            f"cu{cuda} with {', '.join(f'sm{sm}' for sm in gpus)}"
            for cuda, gpus in TVM_GPUS.items()
        )
        raise InputError(
            f"The tvm compiler cannot make {target}. It can make {possible}. Choose one of those, "
            "or the mlc compiler."
        )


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


def cannot_run(target: Target, cpu: str) -> InputError:
    return InputError(
        f"KILN_REQUIRE_RUN is set, and an {cpu} builder cannot run {target}. Give that target a "
        "builder with its CPU, or unset it."
    )


def cannot_merge(quantization: str) -> InputError:
    return InputError(
        f"Only modelkiln's own converter merges an adapter, and it does not cover this model "
        f"in {quantization}. Merge it with PEFT's merge_and_unload(), and give the result."
    )
