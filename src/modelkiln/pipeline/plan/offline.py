"""The refusals that a manifest, the settings and this machine's files show, for `kiln check`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from modelkiln import families
from modelkiln._util import text
from modelkiln.backends.mlc import refusals as mlc
from modelkiln.backends.native import refusals as native
from modelkiln.backends.refusals import (
    MERGE,
    cannot_merge,
    compiler_for,
    require_gpu_exists,
    require_runs_on_cpu,
)
from modelkiln.cases.case_set import CaseSet
from modelkiln.checks import gate
from modelkiln.errors import InputError, about
from modelkiln.manifest import BuildSpec, names
from modelkiln.manifest.builds import AdapterSpec
from modelkiln.manifest.target_choice import TargetChoice
from modelkiln.reference import texts
from modelkiln.settings import Settings
from modelkiln.targets import Target, host_cpu, task_in_words

_Config = dict[str, Any] | None
"""A model's config.json, or None where only the network could give it."""
DRAFT_QUANTIZATION = "q4f16_1"
"""Whatever the task's is. A draft model must be quick, and small ones suffer in q4f16_ft."""


def refusals(spec: BuildSpec, settings: Settings) -> list[str]:
    """Each cause for which the planner is bound to refuse a build."""
    found: list[str] = []

    def attempt(rule: Callable[[], Any]) -> Any:
        try:
            return rule()
        except InputError as error:
            found.append(str(error))
            return None

    config = attempt(partial(_local_config, spec.model))
    if config:
        attempt(partial(require_keys_of_its_kind, spec, config))
    if spec.adapter:
        attempt(partial(_require_folder, spec.adapter))
    if spec.adapters:
        attempt(partial(require_lora_base, spec, config))
    for name, adapter in spec.adapters.items():
        attempt(partial(_require_adapter, name, adapter, settings))
    if spec.draft:
        attempt(partial(_require_draft, spec, spec.draft))
    if attempt(partial(_require_converter, spec, config, settings)):
        for choice in spec.named_targets(settings):
            attempt(partial(_require_compiler, spec, config, choice, settings))
    attempt(partial(require_measuring, spec, settings))
    if spec.evaluation_text:
        attempt(partial(texts.evaluation, spec.evaluation_text))
    attempt(partial(_require_cases, spec.cases, settings))
    if _calibrates(spec, config, settings):
        attempt(partial(texts.calibration, spec.calibration_text))
    return list(dict.fromkeys(found))


def _require_folder(place: str) -> Path | None:
    if place == names.LOREM or place.startswith((names.HUB_PREFIX, names.S3_PREFIX)):
        return None
    if not Path(place).is_dir():
        raise InputError(
            f"There is no folder {place}. Check the path, or write HF://org/name for a model on "
            "the Hub."
        )
    return Path(place)


def _local_config(model: str) -> _Config:
    """The config of a model in a folder of this machine. An adapter's folder has none."""
    folder = _require_folder(model)
    path = folder and folder / "config.json"
    return text.read_json(path) if path and path.is_file() else None


def about_draft(spec: BuildSpec) -> AbstractContextManager[None]:
    return about(f"Its draft, {spec.draft}")


def require_lora_base(spec: BuildSpec, config: _Config) -> None:
    """Refuse a model whose libraries cannot apply adapters."""
    if not native.covers(config, spec.quantization):
        raise InputError(
            f"{families.beyond_ours(config, spec.quantization)} needs mlc-llm, whose libraries "
            "apply no adapters. Merge each with PEFT's merge_and_unload(), and give it a task."
        )
    if config and families.describe(config).has_experts:
        raise InputError(
            f"Adapters are applied only to dense models, and this has experts. {MERGE}"
        )


def require_can_mix(quantization: str, config: dict[str, Any]) -> None:
    """Refuse q4f16_mix for a model that cannot be calibrated."""
    if quantization != names.MIX:
        return
    if not families.covers(config):
        raise InputError(
            f"{quantization} is only for the families that modelkiln itself builds, and "
            f"{config.get('model_type')} is not one. Use q4f16_1."
        )
    if (task := families.task_of(config)) != "chat":
        raise InputError(
            f"{quantization} is only for chat models, and this is {task_in_words(task)}. Use "
            "q4f16_1 or q0f16."
        )


def require_keys_of_its_kind(spec: BuildSpec, config: dict[str, Any]) -> None:
    """Refuse a task's keys that an embedder, a reranker or a vision model cannot honour."""
    task, tower = families.task_of(config), families.describe_tower(config, spec.vision)
    require_can_mix(spec.quantization, config)
    keys = ["matryoshka"] if task != "embedding" else []
    if task != "chat" or tower:
        keys += ["adapters", "gen_config_only"]
        if not native.covers(config, spec.quantization):
            beyond = families.beyond_ours(config, spec.quantization)
            raise InputError(f"{beyond} is only for chat models of text. Choose another.")
    if task != "chat":
        keys += "adapter draft system_message thinking sampling prompts calibrate".split()
    if given := [key for key in keys if getattr(spec, key)]:
        kind = "a vision model" if tower else task_in_words(task)
        raise InputError(f"This is {kind}, which cannot have {text.some(given)}. Remove that.")


def _require_adapter(name: str, adapter: AdapterSpec, settings: Settings) -> None:
    with about(f"Its adapter {name}"):
        _require_folder(adapter.source)
        _require_cases(adapter.cases, settings)


def _require_cases(file: str | None, settings: Settings) -> None:
    if file and not file.startswith(names.S3_PREFIX):
        _ = CaseSet(file, settings).digest


def require_draft_family(config: _Config) -> None:
    if config and (task := families.task_of(config)) != "chat":
        raise InputError(f"it is {task_in_words(task)}. Choose a chat model.")
    if not native.covers(config, DRAFT_QUANTIZATION):
        raise InputError(
            f"{families.beyond_ours(config, DRAFT_QUANTIZATION)} needs mlc-llm, and a draft model "
            "needs the tvm compiler. Choose another."
        )


def _require_draft(spec: BuildSpec, place: str) -> None:
    with about_draft(spec):
        require_draft_family(_local_config(place))


def _calibrates(spec: BuildSpec, config: _Config, settings: Settings) -> bool:
    """Whether planning reads the calibration text."""
    converts = not spec.gen_config_only and native.covers(config, spec.quantization)
    return converts and spec.wants_calibration(settings)


def require_measuring(spec: BuildSpec, settings: Settings) -> None:
    """Refuse a task that asks for quality figures where the settings turn measuring off."""
    if gate.must_measure(spec) and not settings.quality:
        raise InputError(
            "The manifest asks for quality figures, and it cannot be measured while KILN_QUALITY "
            "is false. Unset that."
        )


def _may_have_mlc(settings: Settings) -> bool:
    return bool(settings.mlc_python or settings.worker_image)


def _require_mlc(what: str, settings: Settings) -> None:
    """Refuse what needs mlc-llm where no builder can have it. An image may."""
    if not _may_have_mlc(settings):
        raise InputError(f"{what} needs mlc-llm. Set KILN_MLC_PYTHON, or KILN_WORKER_IMAGE.")


def _require_converter(spec: BuildSpec, config: _Config, settings: Settings) -> bool:
    context, chunk = spec.overrides.context_window_size, spec.overrides.prefill_chunk_size
    if not native.covers(config, spec.quantization):
        if spec.adapter:
            raise cannot_merge(spec.quantization)
        if not _may_have_mlc(settings):  # one that is there may be newer, and is asked
            families.require_known(config)
        _require_mlc(families.beyond_ours(config, spec.quantization), settings)
        mlc.require_convertible(spec, (config or {}).get("model_type", spec.model_id))
    elif config:
        families.describe(config).limits(context, chunk)
    elif chunk and context and context > 0:
        families.Limits(context, chunk)
    return True


def _require_compiler(
    spec: BuildSpec, config: _Config, choice: TargetChoice, settings: Settings
) -> None:
    there, target = settings.of_builder(choice.builder), Target.parse(choice.target)
    require_gpu_exists(target)
    if settings.require_run and not there.worker_image:
        require_runs_on_cpu(target, host_cpu())
    asked = choice.compiler or settings.compiler
    name = compiler_for(spec, config, asked, target)
    if asked == "auto" and there.worker_image:
        return  # its image decides
    claimed = mlc.claims(target, installed=bool(there.mlc_python))
    if name == "mlc" or (name == "auto" and claimed):
        _require_mlc(f"The mlc compiler, for {target},", there)
        mlc.require_library(config, spec.quantization, spec.effective_overrides, target)
    else:
        native.require_pinned_target(target)
        native.require_library(config, spec.quantization, spec.effective_overrides, target)
