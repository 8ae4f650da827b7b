"""A manifest's tasks as builds: one for each model and quantization, with the defaults applied."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from modelkiln._util import spelling
from modelkiln._util.text import digest
from modelkiln.errors import InputError
from modelkiln.manifest import names, schema
from modelkiln.manifest.devices import Sheet
from modelkiln.manifest.fields import plain_name
from modelkiln.manifest.sampling import Sampling
from modelkiln.manifest.schema import ManifestFile, Overrides, PromptCheck, QualityLimits, Task
from modelkiln.manifest.target_choice import TargetChoice
from modelkiln.settings import Settings

RESERVED_NAMES = ("toolchain", "plan", "publish_index", "announce_index", "publish_succeeded")


class Whereabouts(NamedTuple):
    """All that says which model is meant."""

    model: str
    revision: str | None = None
    adapter: str | Literal[False] | None = None
    adapter_revision: str | None = None


class AdapterSpec(BaseModel):
    """One of a task's `adapters`, with its places resolved."""

    model_config = ConfigDict(frozen=True)

    source: str
    revision: str | None = None
    system_message: str | None = None
    license: str | None = None
    cases: str | None = None


class BuildSpec(BaseModel):
    """One model in one quantization, as a task asks for it, with the defaults filled in."""

    model_config = ConfigDict(frozen=True)

    name: str
    model_id: str
    model: str
    """`HF://org/name`, `s3://bucket/prefix`, `_lorem`, or a folder's absolute path."""
    revision: str | None = None
    adapter: str | Literal[False] | None = None
    """A LoRA, in the forms of `model`. False passes over one that lies beside the weights."""
    adapter_revision: str | None = None
    adapters: dict[str, AdapterSpec] = {}
    """The LoRAs that stay apart from the model, by name."""
    draft: str | None = None
    """A draft model, in the forms of `model`."""
    draft_revision: str | None = None
    license: str | None = None
    conv_template: str | None = None
    force_conv_template: bool = False
    system_message: str | None = None
    thinking: bool | None = None
    vision: bool | None = None
    matryoshka: bool = False
    sampling: Sampling | None = None
    quantization: str
    overrides: Overrides = Overrides()
    targets: list[TargetChoice] | None = None
    devices: dict[str, Sheet] = {}
    compat_hash: str | None = None
    gen_config_only: bool = False
    gpu_memory: int | None = None
    max_size: int | None = None
    calibrate: bool | None = None
    """Whether the task insists on calibration or declines it. None leaves it to the planner."""
    calibration_text: Path | None = None
    evaluation_text: Path | None = None
    quality: QualityLimits = QualityLimits()
    prompts: list[PromptCheck] = []
    cases: str | None = None
    """The file of cases: `s3://bucket/key`, or an absolute path."""
    warnings: list[str] = []
    """One warning for each key of the task that has no effect."""

    @property
    def effective_overrides(self) -> dict[str, int]:
        """The overrides that ask for something, and so matter to a compiler."""
        given = self.overrides.given()
        return {k: value for k, value in given.items() if names.NEUTRAL_OVERRIDES.get(k) != value}

    def wants_calibration(self, settings: Settings) -> bool:
        """Whether the format can be calibrated, and neither task nor settings decline it."""
        wanted = settings.calibration != "off" if self.calibrate is None else self.calibrate
        return wanted and self.quantization in names.CALIBRATED_QUANTIZATIONS

    @property
    def reads_s3(self) -> bool:
        places = [self.model, self.adapter, self.draft, self.cases]
        places += [place for each in self.adapters.values() for place in (each.source, each.cases)]
        return any(str(place).startswith(names.S3_PREFIX) for place in places)

    @property
    def settings(self) -> dict[str, Any]:
        """The task's keys that go into a version, and that its other records do not show."""
        keys = {
            *"conv_template force_conv_template system_message thinking vision matryoshka".split()
        }
        sampling = self.sampling.given() if self.sampling else {}
        return {
            **self.model_dump(include=keys, exclude_defaults=True),
            **{f"sampling.{key}": value for key, value in sampling.items()},
            **{f"overrides.{key}": value for key, value in self.overrides.given().items()},
            **{
                f"adapters.{name}.system_message": each.system_message
                for name, each in self.adapters.items()
                if each.system_message is not None
            },
        }

    def with_devices(self, targets: Iterable[str]) -> list[str]:
        """These targets, and after them those of the task's devices."""
        return list(dict.fromkeys([*targets, *(sheet.target for sheet in self.devices.values())]))

    def named_targets(self, settings: Settings) -> list[TargetChoice]:
        """The targets that the task, or else the settings, name, and those of its devices."""
        choices = {choice.target: choice for choice in self.targets or []}
        targets = self.with_devices(choices or settings.targets or [])
        return [choices.get(target) or TargetChoice(target=target) for target in targets]

    @property
    def builders(self) -> list[str]:
        """The builders that the targets name, in the order in which they work."""
        return sorted({choice.builder for choice in self.targets or [] if choice.builder})

    @property
    def whereabouts(self) -> Whereabouts:
        return Whereabouts(self.model, self.revision, self.adapter, self.adapter_revision)

    @property
    def sources(self) -> list[Whereabouts]:
        """The model, the model with each of its adapters, and last any draft model."""
        adapted = [
            Whereabouts(self.model, self.revision, each.source, each.revision)
            for each in self.adapters.values()
        ]
        draft = [Whereabouts(self.draft, self.draft_revision)] if self.draft else []
        return [self.whereabouts, *adapted, *draft]


def dag_id(manifest: str) -> str:
    return f"modelkiln_{manifest}"


@dataclass(frozen=True)
class Manifest:
    path: Path
    schedule: str | None
    builds: list[BuildSpec]
    given_name: str | None = None

    @property
    def name(self) -> str:
        """What owns this manifest's entries in the index, and names its DAG."""
        return self.given_name or self.file_name

    @property
    def file_name(self) -> str:
        plain = re.sub(r"[^\w.-]|\.(?=\.)", "_", self.path.stem, flags=re.ASCII)
        return (
            plain
            if plain == self.path.stem
            else f"{plain}-{digest(os.fsencode(self.path.stem).hex())[:6]}"
        )

    @property
    def dag_id(self) -> str:
        return dag_id(self.name)

    def select(self, wanted: list[str]) -> list[BuildSpec]:
        """The builds with one of these model ids or names; all of them for an empty list."""
        known = {word for build in self.builds for word in (build.model_id, build.name)}
        for word in wanted:
            if word not in known:
                raise InputError(
                    f"{self.path} has no model {word!r}.{spelling.nearest(word, known)}"
                )
        chosen = set(wanted) or known
        return [build for build in self.builds if {build.model_id, build.name} & chosen]


def locate_model(text: str, folder: Path) -> tuple[str, str | None]:
    """A model and the revision in its URL. A relative path starts at `folder`."""
    model, revision = schema.split_model(text)
    if model != names.LOREM and not model.startswith((names.HUB_PREFIX, names.S3_PREFIX)):
        model = str(_path(model, folder))
    return model, revision


def _path(text: str, folder: Path) -> Path:
    return (folder / (Path.home() / text[2:] if text.startswith("~/") else text)).absolute()


def _path_or_s3(text: str, folder: Path) -> str:
    return text if text.startswith(names.S3_PREFIX) else str(_path(text, folder))


def expand(task: Task, file: ManifestFile, folder: Path) -> list[BuildSpec]:
    """A task's builds. Raises ValueError if the task does not fit the manifest's defaults."""
    own = {None: task.quantization, True: ["q4f16_1"], False: ["q0f16"]}[task.quantized]
    quantizations = list(dict.fromkeys([*own, *file.default_quantization]))
    if not quantizations:
        raise ValueError("has no quantization. Give it one, or set default_quantization")
    if unused := sorted(task.overrides.keys() - set(quantizations)):
        raise ValueError(f"has overrides for {unused[0]}, which it does not build")
    if task.calibrate and not set(quantizations) & set(names.CALIBRATED_QUANTIZATIONS):
        raise ValueError(
            f"calibrate applies only to {', '.join(names.CALIBRATED_QUANTIZATIONS)}. Remove it"
        )
    if task.max_size and names.MIX not in quantizations:
        raise ValueError(f"max_size applies only to {names.MIX}. Choose that, or remove it")
    if task.calibrate is False and names.MIX in quantizations:
        raise ValueError(f'{names.MIX} is made by calibrating. Remove "calibrate": false')
    _require_one_library_each(task.targets or file.default_targets or [])
    return [_build(task, file, folder, quantization) for quantization in quantizations]


def _require_one_library_each(choices: list[TargetChoice]) -> None:
    first: dict[str, TargetChoice] = {}
    for choice in choices:
        if (other := first.setdefault(choice.target, choice)) != choice:
            twice = "compilers" if other.compiler != choice.compiler else "builders"
            raise ValueError(
                f"{choice.target} is listed under two {twice}, and a version has one library for "
                "it. Keep one, or give the other a task of its own"
            )


def _warnings(task: Task, *, calibrate: bool | None) -> Iterator[str]:
    if task.calibration_text and calibrate is False:
        yield 'calibration_text is not used, since "calibrate" is false. Remove one of them.'


def _adapter(entry: schema.AdapterEntry, folder: Path) -> AdapterSpec:
    source, revision = locate_model(entry.source, folder)
    cases = entry.cases and _path_or_s3(entry.cases, folder)
    return AdapterSpec(**dict(entry) | {"source": source, "revision": revision, "cases": cases})


def _build(task: Task, file: ManifestFile, folder: Path, quantization: str) -> BuildSpec:
    destination = task.destination or file.default_destination
    name = plain_name(schema.fill_destination(destination, task.model_id, quantization))
    if name in RESERVED_NAMES:
        raise ValueError(f"the name {name!r} is taken by a task of the DAG. Choose another")
    if name in task.adapters:
        raise ValueError(f"requests choose the base model by {name!r}. Rename that adapter")
    model, revision = locate_model(task.model, folder)
    adapter, adapter_revision = (
        locate_model(task.adapter, folder) if task.adapter else (task.adapter, None)
    )
    draft, draft_revision = locate_model(task.draft, folder) if task.draft else (None, None)
    own = task.overrides.get(quantization)
    overrides = own or file.default_overrides.get(quantization) or Overrides()
    compat_hash = None
    if task.lengths:
        chunk, context = task.lengths
        profile = {"prefill_chunk_size": chunk, "context_window_size": context}
        for key, value in (own.given() if own else {}).items():
            if profile.get(key, value) != value:
                raise ValueError(f"overrides set {key} to {value}, its lengths to {profile[key]}")
        overrides = overrides.model_copy(update=profile)
        written = schema.split_model(task.model)[0].removeprefix(names.HUB_PREFIX)
        written += f"+{task.adapter}" if adapter else ""
        compat_hash = f"{written}-{context}-{chunk}-{'f' if quantization[:2] == 'q0' else 'q'}"
    calibrate = file.calibrate if task.calibrate is None else task.calibrate
    if calibrate and not task.calibrate and quantization not in names.INSISTED_QUANTIZATIONS:
        calibrate = None
    if quantization == names.MIX:
        calibrate = True
    devices = file.default_devices if task.devices is None else task.devices
    return BuildSpec(
        name=name,
        model_id=task.model_id,
        model=model,
        revision=task.revision or revision,
        adapter=adapter,
        adapter_revision=adapter_revision,
        adapters={key: _adapter(task.adapters[key], folder) for key in sorted(task.adapters)},
        draft=draft,
        draft_revision=draft_revision,
        license=task.license,
        conv_template=task.conv_template,
        force_conv_template=task.force_conv_template,
        system_message=task.system_message,
        thinking=task.thinking,
        vision=task.vision,
        matryoshka=task.matryoshka,
        sampling=task.sampling,
        quantization=quantization,
        overrides=overrides,
        targets=task.targets or file.default_targets,
        devices={device.name: device.sheet for device in devices},
        compat_hash=compat_hash,
        gen_config_only=task.gen_config_only,
        gpu_memory=task.gpu_memory,
        max_size=task.max_size if quantization == names.MIX else None,
        calibrate=calibrate if quantization in names.CALIBRATED_QUANTIZATIONS else None,
        calibration_text=_path(task.calibration_text, folder) if task.calibration_text else None,
        evaluation_text=_path(task.evaluation_text, folder) if task.evaluation_text else None,
        prompts=task.prompts,
        cases=task.cases and _path_or_s3(task.cases, folder),
        warnings=list(_warnings(task, calibrate=calibrate)),
        quality=file.default_quality.model_copy(update=task.quality.model_dump(exclude_none=True)),
    )
