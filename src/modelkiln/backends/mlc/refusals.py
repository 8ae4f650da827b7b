"""All that mlc-llm's converter and compiler are refused for."""

from typing import Any

from modelkiln import families
from modelkiln.backends.mlc import limitations
from modelkiln.backends.toolchain import Mlc
from modelkiln.errors import InputError
from modelkiln.families import Transformer
from modelkiln.manifest import BuildSpec
from modelkiln.targets import Target

HOW_TO_GET = (
    "Install mlc-llm from https://mlc.ai/wheels into an environment of its own and set "
    "KILN_MLC_PYTHON to that environment's python, or use the image from Dockerfile.worker"
)
_FT_GPUS = range(80, 101)
_UNSHARDABLE = ("q4f16_ft", "q4f16_0", "q3f16_0")


def claims(target: Target, *, installed: bool) -> bool:
    """Whether `auto` gives a target to mlc-llm's compiler, where that is `installed` or not."""
    return installed and bool(target.cuda)


def require_installed(found: Mlc | None, what: str = "This") -> Mlc:
    """The builder's mlc-llm. If it has none, the error says that `what` needs it."""
    if found is None:
        raise InputError(f"{what} needs mlc-llm, which the builder lacks. {HOW_TO_GET}.")
    return found


def require_supported(
    found: Mlc, model_type: str, quantization: str, overrides: dict[str, int]
) -> None:
    """Refuse a family, a quantization or an override that this installation does not list."""

    def can(ability: str) -> bool:
        return ability not in found.abilities or bool(
            found.models[model_type] >> found.abilities.index(ability) & 1
        )

    label = f"mlc-llm {found.version}"
    if model_type not in found.models:
        raise InputError(
            f"{label} does not know the model_type {model_type!r}. Try a newer release."
        )
    kind = found.quantizations.get(quantization)
    if kind is None or not can(found.abilities[kind]):
        raise InputError(f"{label} has no {quantization} for {model_type}. Use q4f16_1.")
    # mlc-llm only warns about an override that a model lacks, and goes on without it.
    if dropped := [key for key in overrides if not can(key)]:
        raise InputError(f"{label} cannot honour {', '.join(dropped)} for {model_type}. Remove it.")
    if overrides.get("tensor_parallel_shards", 1) > 1 and quantization in _UNSHARDABLE:
        raise InputError(f"{label} cannot shard {quantization} across GPUs. Use q4f16_1.")


def require_convertible(spec: BuildSpec, model_type: str) -> None:
    """Refuse the keys of a task that mlc-llm's converter cannot serve."""
    if spec.calibrate or spec.gpu_memory:
        raise InputError(
            "calibrate and gpu_memory need modelkiln's own converter, which does not cover "
            f"{spec.quantization} for {model_type}. Remove them."
        )


def require_library(
    config: dict[str, Any] | None,
    quantization: str,
    overrides: dict[str, int],
    target: Target,
    found: Mlc | None = None,
) -> None:
    """Refuse a library that would fail, or be another model. What is None is not known yet."""
    if config and families.covers(config):
        _require_same_model(families.describe(config), quantization, overrides)
    if config and found:
        require_supported(found, str(config.get("model_type")), quantization, overrides)
    if quantization == "q4f16_ft" and target.sm not in _FT_GPUS:
        raise InputError(
            f"mlc-llm's q4f16_ft runs only on GPUs from sm80 to sm100, not on {target}. Use "
            "q4f16_1, or the tvm compiler for this target."
        )
    if quantization == "q4f16_ft" and found and found.lacks:
        raise InputError(cannot_load(found, target, found.lacks))


def cannot_load(found: Mlc, target: Target, functions: list[str]) -> str:
    """The cause, where a library calls functions that mlc-llm's own runtime lacks."""
    return (
        f"mlc-llm {found.version} could not load its own library for {target}: its TVM was built "
        f"without {', '.join(functions)}. Use MLC's CUDA wheels, q4f16_1, or the tvm compiler for "
        "this target."
    )


def _require_same_model(
    transformer: Transformer, quantization: str, overrides: dict[str, int]
) -> None:
    context = overrides.get("context_window_size")
    if what := limitations.uncompilable(transformer, quantization):
        raise InputError(f"mlc-llm cannot compile {what}. Use the tvm compiler.")
    if "positions" in transformer.parts and context not in (None, transformer.context):
        raise InputError(
            f"mlc-llm sizes this model's position table by its context, which must stay "
            f"{transformer.context}. Remove the limit, or use the tvm compiler."
        )
    if rope := limitations.of_rope(transformer):
        raise InputError(f"{rope}. Use the tvm compiler.")
    if context == -1 and overrides.get("sliding_window_size", -1) == -1:
        raise InputError(
            "context_window_size -1 needs the override sliding_window_size beside it. Add that, "
            "or give a positive size."
        )
    window = limitations.unapplied_window(transformer, overrides)
    if window and context and context > window:
        raise InputError(
            f"A context of {context} goes past this model's sliding window of {window}, which "
            "mlc-llm would not apply. Lower it, or use the tvm compiler."
        )
