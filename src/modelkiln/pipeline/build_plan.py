"""Every decision about one build, as plain data. The planner writes it, and pods only follow it."""

from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, computed_field

from modelkiln.cases.gate import CaseGate
from modelkiln.manifest import BuildSpec
from modelkiln.pipeline.pod import Argument
from modelkiln.quantization import METHODS, Method
from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.source.prompts import Prompt
from modelkiln.source.vocabulary import Vocabulary
from modelkiln.store.records import Origin, Quality, Weights


class Conversion(BaseModel):
    """A quantization method with its settings, and the weights that it gives."""

    method: str
    settings: dict[str, Any]
    weights: Weights
    seconds: float | None = None
    """How long after the first conversion began this one may end. None is no limit of its own."""

    @classmethod
    def of(cls, method: Method, weights: Weights, seconds: float | None) -> "Conversion":
        settings = TypeAdapter(type(method)).dump_python(method, mode="json")
        return cls(method=method.name, settings=settings, weights=weights, seconds=seconds)

    def load_method(self) -> Method:
        kind = next(kind for kind in METHODS if kind.name == self.method)
        return TypeAdapter(kind).validate_python(self.settings)


class PromptFormat(BaseModel):
    """A chosen Prompt, less the text of the model's own template, which its source has."""

    name: str
    template: dict[str, Any] | None
    system_message: str | None
    chat_template: dict[str, Any] | None
    warnings: list[str]
    notes: list[str]

    @classmethod
    def of(cls, prompt: Prompt) -> "PromptFormat":
        own = prompt.chat_template and prompt.chat_template.settings
        return cls(**vars(prompt) | {"chat_template": own})

    def load(self, vocabulary: Vocabulary) -> Prompt:
        text = vocabulary.settings.chat_template
        own = ChatTemplate(text, **self.chat_template) if self.chat_template else None
        return Prompt(chat_template=own, **self.model_dump(exclude={"chat_template"}))


class LibraryPlan(BaseModel):
    target: str
    compiler: str
    key: str
    reuse: bool
    """Whether the library is copied from an earlier version, if the store still has it."""
    key_without_bits: str | None = None
    """In q4f16_mix, what the pod makes the real key from, once it has the weights."""


class CasesPlan(BaseModel):
    """The task's cases, which the default builder runs on its version."""

    gate: CaseGate
    copies: dict[str, str]
    """For each of the task's files, the run's copy in the store. A dry run has none."""
    served: str | None
    """The version to compare with. It answers the cases too, unless the store has that."""
    answers_of: list[str]
    """The names whose earlier answers may be reused."""


class Stage(BaseModel):
    """One builder's share of a build. It ends with a version, which the next stage adds to."""

    builder: str | None
    """None is the default builder."""
    fingerprint: str
    """That of the toolchain which the stage was planned for."""
    extends: str | None
    """The key of the version that the stage starts from. With None, it makes the weights."""
    builds: bool = True
    """False where the store has the stage's version, which only lacks the results of its cases."""
    keeps_base_of: str | None = None
    """The key of a version that differs only in its adapters. The stage copies all else from it."""
    libraries: list[LibraryPlan]
    key: str
    """The key of the stage's version."""
    replaces: str | None
    """The version that `key` led to at planning, which a forced or mending build replaces."""
    for_own_gpu: dict[str, LibraryPlan] = {}
    """The libraries of which a pod adds the first that runs on its GPU, if no other does. Each is
    under the key that the version then has. The planner cannot know a pod's GPU."""
    memory_bytes: int
    disk_bytes: int


class DraftPlan(BaseModel):
    """The task's draft model. It is built as a version of its own, which is never published."""

    name: str
    key: str
    """The key of its finished version."""
    plan: "BuildPlan | None"
    """None where the store has that version. Each builder runs its stage before the model's."""


class AdapterPlan(BaseModel):
    key: str
    commit: str
    pins: dict[str, Any]
    license: str | None
    prompt: PromptFormat | None
    """None unless it has a system message of its own."""
    reuse: bool
    """Whether it is copied, with its figures, from the version whose base is kept."""
    warnings: list[str]


class BuildPlan(Argument):
    spec: BuildSpec
    store: str
    manifest_commit: str | None
    origin: Origin
    pins: dict[str, Any]
    """What opens the source again exactly as it was planned."""
    converter: str
    conversions: list[Conversion]
    """The first gives the planned weights. Each other is tried if the one before it fails."""
    reuse_weights: bool
    prompt: PromptFormat
    measure: bool
    """Whether the weights' quality is measured."""
    baseline: Quality | None
    """What the gate's `max_regression` compares with."""
    cases: CasesPlan | None
    draft: DraftPlan | None = None
    adapters: dict[str, AdapterPlan] = Field(default_factory=dict)
    require_run: bool
    default_targets: bool
    """Whether nobody named the targets. `require_run` then asks only that one GPU's library ran."""
    stages: list[Stage]
    """The stages that are still to do, in their order."""

    @property
    def weights(self) -> Weights:
        return self.conversions[0].weights

    @property
    def key(self) -> str:
        """The key of the finished version."""
        return self.stages[-1].key

    @property
    def adapter_warnings(self) -> list[str]:
        return [warning for adapter in self.adapters.values() for warning in adapter.warnings]

    @property
    def libraries(self) -> list[LibraryPlan]:
        return [library for stage in self.stages for library in stage.libraries]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def memory_bytes(self) -> int:
        """The most memory that a pod of the build asks for."""
        return max(stage.memory_bytes for stage in self.stages)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def disk_bytes(self) -> int:
        """The most scratch disk that a pod of the build asks for."""
        return max(stage.disk_bytes for stage in self.stages)
