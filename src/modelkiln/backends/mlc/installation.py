"""mlc-llm's part of a toolchain, and what it says that it can do."""

from modelkiln.backends.mlc import commands
from modelkiln.backends.toolchain import Mlc
from modelkiln.errors import InputError
from modelkiln.settings import Settings
from modelkiln.targets import Target, host_cpu


def find(settings: Settings) -> Mlc | None:
    return commands.describe(settings) if settings.mlc_python else None


def describe(settings: Settings) -> dict[str, object]:
    found = find(settings)
    if not (found and found.cuda and settings.compiler != "tvm"):
        return {"mlc_llm": found}
    targets = [str(Target(host_cpu(), found.cuda, sm)) for sm in (80, 90) if sm in found.gpus]
    return {"mlc_llm": found, "default_targets": targets}


def require_mlc(found: Mlc | None, why: str = "This") -> Mlc:
    if found is None:
        raise InputError(f"{why} needs mlc-llm, which the builder lacks. {commands.HOW_TO_GET}.")
    return found


def require_model(
    found: Mlc, model_type: str, quantization: str, overrides: dict[str, int]
) -> None:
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
    shardable = quantization not in ("q4f16_ft", "q4f16_0", "q3f16_0")
    if overrides.get("tensor_parallel_shards", 1) > 1 and not shardable:
        raise InputError(f"{label} cannot shard {quantization} across GPUs. Use q4f16_1.")
