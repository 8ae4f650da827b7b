"""The manifest's format: mlc-llm's delivery list, and our additions to it."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)
from typing_extensions import Self

from modelkiln._util import spelling
from modelkiln.manifest import names
from modelkiln.manifest.devices import Devices
from modelkiln.manifest.fields import (
    PLAIN_NAME,
    Count,
    Size,
    Strict,
    as_list,
    not_blank,
    not_boolean,
    plain_name,
)
from modelkiln.manifest.sampling import Sampling
from modelkiln.manifest.target_choice import TargetChoice

DEFAULT_DESTINATION = "{model_id}-{quantization}-MLC"
PRESETS = ("@hourly", "@daily", "@weekly", "@monthly", "@quarterly", "@yearly", "@once")

MAX_ADAPTERS = 64
_PROMPT_BYTES = 20_000
"""A job is one argument of a command."""
_HUB = re.compile(r"hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_S3 = re.compile(r"[sS]3://([a-z0-9][a-z0-9.-]{1,62}(?:/.*)?)")
_REPO = re.compile(r"(?!.*(?:\.\.|--))(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_REVISION = re.compile(r"(?!.*\.\.)\w[\w./+-]{0,199}", re.ASCII)


def split_model(value: str) -> tuple[str, str | None]:
    """A model as `HF://org/name`, `s3://...` or a folder, and the revision that its URL names."""
    if (s3 := _S3.fullmatch(value)) and value.isprintable():
        return names.S3_PREFIX + s3[1].rstrip("/"), None
    hub = _HUB.match(value)
    if hub is None:
        if not value or re.match(r"\w+://", value) or not value.isprintable():
            raise ValueError(
                f"{value[:100]!r} is not a model. Write HF://org/name, a huggingface.co URL, "
                "s3://bucket/prefix or a folder"
            )
        return value, None
    path = re.split(r"[?#]", value[hub.end() :])[0].strip("/").removesuffix(".git")
    repo, *page = re.split(r"/(?:tree|blob|resolve|commit)/", path, maxsplit=1)
    if not _REPO.fullmatch(repo):
        raise ValueError(f"{value[:100]!r} does not name a model on the Hub. Write HF://org/name")
    revision = unquote(page[0].split("/")[0]) if page else "main"
    return names.HUB_PREFIX + repo, None if revision == "main" else _revision(revision)


def _model(value: str) -> str:
    split_model(value)
    return value


def _cases(value: str) -> str:
    if (s3 := _S3.fullmatch(value)) and "/" in s3[1].strip("/") and value.isprintable():
        return names.S3_PREFIX + s3[1]
    if not value or re.match(r"\w+://", value) or not value.isprintable():
        raise ValueError(f"{value[:100]!r} is not a file. Write a path, or s3://bucket/key")
    return value


def _adapter(value: object) -> object:
    if value is not False and not isinstance(value, str):
        raise ValueError("must say where the adapter is, or be false")
    return _model(value) if isinstance(value, str) else value


def _revision(value: str) -> str:
    if not _REVISION.fullmatch(value):
        raise ValueError(f"{value[:100]!r} is not a branch, a tag or a commit")
    return value


def fill_destination(pattern: str, model_id: str, quantization: str) -> str:
    name = pattern.removeprefix("{username}/")
    return name.replace("{model_id}", model_id).replace("{quantization}", quantization)


def _destination(value: str) -> str:
    if not PLAIN_NAME.fullmatch(fill_destination(value, "m", "q")):
        raise ValueError(
            f"{value[:100]!r} does not give a plain name. Use letters, digits, '_', '-', '.', "
            "{model_id} and {quantization}, after an optional {username}/"
        )
    return value


def _schedule(value: str) -> str | None:
    if value.lower() in ("none", "manual"):
        return None
    if value.startswith("@"):
        return spelling.choose(value, PRESETS, "schedule")
    if not re.fullmatch(r"(?:[\w*/,#?-]+\s+){4}[\w*/,#?-]+", value, re.ASCII):
        raise ValueError(
            f"{value[:100]!r} is not a schedule. Write five cron fields, a preset such as "
            '@daily, or "manual"'
        )
    from croniter import CroniterError, croniter

    try:
        croniter(value, 0).get_next()
    except CroniterError as error:
        raise ValueError(
            f"{value[:100]!r} names no time that comes ({str(error)[:150].rstrip('.')}). "
            "Give the minute (0-59), hour (0-23), day (1-31), month (1-12) and weekday (0-7)"
        ) from None
    return value


def _window(value: int) -> int:
    if value == 0:
        raise ValueError("must be positive, or -1 for none")
    return value


Quantization = Annotated[str, AfterValidator(names.quantization)]
Template = Annotated[
    str, AfterValidator(lambda word: spelling.choose(word, names.TEMPLATES, "template"))
]
Quantizations = Annotated[
    list[Quantization], BeforeValidator(as_list, json_schema_input_type=list[str] | str)
]
Targets = Annotated[
    list[TargetChoice],
    Field(min_length=1),
    BeforeValidator(as_list, json_schema_input_type=list[TargetChoice | str] | str),
]
Destination = Annotated[str, AfterValidator(_destination)]
Window = Annotated[
    int, Field(ge=-1, lt=2**31), BeforeValidator(not_boolean), AfterValidator(_window)
]
Limit = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(not_boolean)]


class Overrides(Strict):
    context_window_size: Window | None = None
    sliding_window_size: Window | None = None
    prefill_chunk_size: Count | None = None
    attention_sink_size: Annotated[int, Field(ge=-1), BeforeValidator(not_boolean)] | None = None
    tensor_parallel_shards: Count | None = None
    pipeline_parallel_stages: Count | None = None

    def given(self) -> dict[str, int]:
        return self.model_dump(exclude_none=True)


class QualityLimits(Strict):
    max_kl: Limit | None = None
    """The greatest KL divergence from the source model, in nats a token."""
    max_perplexity_ratio: Limit | None = None
    """The greatest perplexity, as a multiple of the source model's."""
    min_top1: Annotated[Limit, Field(le=1)] | None = None
    """The least share of positions at which the top token is the source model's."""
    max_regression: Limit | None = None
    """The greatest KL divergence, as a multiple of the published version's."""
    min_cosine: Annotated[Limit, Field(le=1)] | None = None
    """For an embedder, the least mean cosine with the source's vectors."""
    min_neighbours: Annotated[Limit, Field(le=1)] | None = None
    """For an embedder, the least share of nearest neighbours that are the source's."""
    min_order: Annotated[Limit, Field(le=1)] | None = None
    """For a reranker, the least share of pairs of documents that are in the source's order."""
    max_drift: Limit | None = None
    """How far an embedder's vectors may move from the served version's before it is held."""
    min_pass_rate: Annotated[Limit, Field(le=1)] | None = None
    """The least share of a task's cases that must pass."""
    significance: Annotated[Limit, Field(le=1)] | None = None
    """The p-value below which losing cases against the served version holds a new one."""

    def of_figures(self) -> dict[str, float]:
        """The limits that are given for the figures that are measured against the source."""
        others = {"min_pass_rate", "significance", "max_drift"}
        return self.model_dump(exclude_none=True, exclude=others)


Words = Annotated[
    list[Annotated[str, Field(max_length=100), AfterValidator(not_blank)]],
    BeforeValidator(as_list, json_schema_input_type=list[str] | str),
]


class PromptCheck(Strict):
    prompt: Annotated[str, Field(max_length=2000), AfterValidator(not_blank)]
    """A user's message. The answer is greedy."""
    must_contain: Words = []
    """Words or phrases, in any case, that the answer must all hold."""
    must_not_contain: Words = []
    """Those of which it must hold none."""
    max_tokens: Count = 64
    """Where the answer is cut off."""


def _prompts(checks: list[PromptCheck]) -> list[PromptCheck]:
    if sum(len(check.model_dump_json().encode()) for check in checks) > _PROMPT_BYTES:
        raise ValueError(f"together they may have {_PROMPT_BYTES:,} bytes. Keep fewer")
    return checks


class AdapterEntry(Strict):
    """A PEFT LoRA that a request can choose. Text alone is its `source`."""

    source: Annotated[str, AfterValidator(_model)]
    """Where it is, in the forms of `model`."""
    system_message: Annotated[str, Field(max_length=20_000)] | None = None
    """For its requests that have none. By default the task's."""
    license: Annotated[str, Field(min_length=1, max_length=500)] | None = None
    """What to record, in place of what its card says."""
    cases: Annotated[str, AfterValidator(_cases)] | None = None
    """A file of cases that it answers: a path, or `s3://bucket/key`."""


def _from_source(value: object) -> object:
    return {"source": value} if isinstance(value, str) else value


def _adapters(entries: dict[str, AdapterEntry]) -> dict[str, AdapterEntry]:
    folded: dict[str, str] = {}
    for name in map(plain_name, entries):
        if (other := folded.setdefault(name.casefold(), name)) != name:
            raise ValueError(f"{other} and {name} differ only in case. Rename one")
    if sum(len((e.system_message or "").encode()) for e in entries.values()) > _PROMPT_BYTES:
        raise ValueError(f"their system messages may have {_PROMPT_BYTES:,} bytes. Shorten them")
    return entries


Adapters = Annotated[
    dict[
        str,
        Annotated[
            AdapterEntry, BeforeValidator(_from_source, json_schema_input_type=AdapterEntry | str)
        ],
    ],
    Field(max_length=MAX_ADAPTERS),
    AfterValidator(_adapters),
]


def _model_or_adapter(schema: dict[str, Any]) -> None:
    schema["required"].remove("model")
    schema["anyOf"] = [{"required": ["model"]}, {"required": ["adapter"]}]


class Task(Strict):
    model_config = ConfigDict(json_schema_extra=_model_or_adapter)

    model_id: Annotated[str, AfterValidator(plain_name)]
    """A plain name, from which the published name is made."""
    model: Annotated[str, AfterValidator(_model)]
    """`HF://org/name`, a huggingface.co URL, `s3://bucket/prefix`, a folder, or `_lorem`."""
    adapter: Annotated[str | Literal[False], BeforeValidator(_adapter)] | None = None
    """A PEFT LoRA to merge, in the forms of `model`. Alone, it finds its base. false passes over
    one that lies beside the weights."""
    adapters: Adapters = {}
    """PEFT LoRAs that stay apart from the model, by the names with which requests choose them."""
    draft: Annotated[str, AfterValidator(_model)] | None = None
    """A small model with the same tokens, in the forms of `model`, to speculate with."""
    license: Annotated[str, Field(min_length=1, max_length=500)] | None = None
    """What to record, in place of what the model's card says."""
    conv_template: Template | None = None
    """A prompt format's name in mlc-llm. By default, and in its details, it is the model's own."""
    force_conv_template: bool = False
    """Use the named format as it is, whatever the model's own template says."""
    system_message: Annotated[str, Field(max_length=20_000)] | None = None
    """For requests that have none. By default the model's own, or none."""
    thinking: bool | None = None
    """false has a reasoning model answer at once, where its chat template has that switch."""
    vision: bool | None = None
    """Whether the model takes images. By default SmolVLM does, and Gemma 3 does not."""
    matryoshka: bool = False
    """Let requests ask an embedder for fewer `dimensions`, where its config does not say so."""
    sampling: Sampling | None = None
    """The defaults of requests, over those of the model's generation_config.json."""
    quantization: Quantizations = []
    """One quantization or several. `default_quantization` adds to them."""
    quantized: bool | None = None
    """In place of `quantization`: true is q4f16_1, false is q0f16."""
    overrides: dict[Quantization, Overrides | None] = {}
    """For each quantization, limits that replace its entry in `default_overrides`."""
    destination: Destination | None = None
    """The published name, from `{model_id}` and `{quantization}`."""
    gen_config_only: bool = False
    """Reuse the published weights, and fail if there are none."""
    revision: Annotated[str, AfterValidator(_revision)] | None = None
    """A branch, tag or commit on the Hub."""
    targets: Targets | None = None
    """The libraries to compile."""
    devices: Devices | None = None
    """What it is served on. Each adds its target, and limits that do not fit it are refused."""
    max_input_length: Count | None = None
    """The prefill chunk of a serving profile."""
    max_total_length: Count | None = None
    """The context window of a serving profile."""
    gpu_memory: Size | None = None
    """Refuse limits that do not fit this much memory, such as "8GB"."""
    max_size: Size | None = None
    """The most that q4f16_mix's weights may take, such as "90MB"."""
    calibrate: bool | None = None
    """true always calibrates, and false never. By default, where the builder can afford it."""
    calibration_text: str | None = None
    """A text file to calibrate on."""
    evaluation_text: str | None = None
    """A text file to measure quality on."""
    quality: QualityLimits = QualityLimits()
    """Limits that the measured quality must meet."""
    prompts: Annotated[list[PromptCheck], Field(max_length=20), AfterValidator(_prompts)] = []
    """Cases that must all pass: questions whose answers must hold, or lack, certain words."""
    cases: Annotated[str, AfterValidator(_cases)] | None = None
    """A file of cases in JSONL or CSV: a path, or `s3://bucket/key`."""

    @model_validator(mode="before")
    @classmethod
    def _adapter_alone_is_the_model(cls, value: object) -> object:
        if isinstance(value, dict) and value.get("model") is None and value.get("adapter"):
            return {
                "model" if key == "adapter" else key: v
                for key, v in value.items()
                if key != "model"
            }
        return value

    @property
    def lengths(self) -> tuple[int, int] | None:
        """The serving profile's input and total lengths."""
        if self.max_input_length is None and self.max_total_length is None:
            return None
        return self.max_input_length or 512, self.max_total_length or 1024

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        model, in_url = split_model(self.model)
        if self.quantized is not None and self.quantization:
            raise ValueError("give quantization or quantized, not both")
        if self.force_conv_template and not self.conv_template:
            raise ValueError("force_conv_template needs a conv_template. Name one, or remove it")
        if self.lengths and self.lengths[0] >= self.lengths[1]:
            raise ValueError(
                f"max_input_length ({self.lengths[0]}) must be less than max_total_length "
                f"({self.lengths[1]})"
            )
        if self.adapters and self.adapter:
            raise ValueError(
                "give adapter or adapters, not both. To put adapters on a merged model, merge it "
                "with PEFT's merge_and_unload(), and give the result as the model"
            )
        if self.adapters and self.gen_config_only:
            raise ValueError("adapters are checked against the source. Remove gen_config_only")
        has_cases = self.cases or self.prompts or any(a.cases for a in self.adapters.values())
        if self.quality.min_pass_rate is not None and not has_cases:
            raise ValueError("min_pass_rate needs cases. Name their file, or remove it")
        if self.revision and not model.startswith(names.HUB_PREFIX):
            raise ValueError("revision applies only to a model on the Hub. Remove it")
        if self.revision and in_url and self.revision != in_url:
            raise ValueError(f"the URL names {in_url!r} and revision {self.revision!r}. Keep one")
        return self


class ManifestFile(Strict):
    """A list of models for modelkiln to deliver."""

    json_schema: str | None = Field(default=None, alias="$schema")
    name: Annotated[str, AfterValidator(plain_name)] | None = None
    """What owns its models in the store, and names its DAG. By default the file's name."""
    tasks: list[Task]
    default_quantization: Quantizations = []
    default_overrides: dict[Quantization, Overrides | None] = {}
    default_destination: Destination = DEFAULT_DESTINATION
    default_targets: Targets | None = None
    default_devices: Devices = []
    default_quality: QualityLimits = QualityLimits()
    calibrate: bool | None = None
    """For the tasks that do not say."""
    schedule: Annotated[str, AfterValidator(_schedule)] | None = "@daily"
    """Five cron fields or a preset. null or "manual" is no schedule."""
