"""What a build will be, and who will make it, worked out before any weight is fetched."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from modelkiln import families
from modelkiln._util import text
from modelkiln.backends import capabilities, memory
from modelkiln.backends.base import Compiler, Converter, Order
from modelkiln.backends.chat_config import ChatConfig, require_template, template_lender
from modelkiln.backends.choose import (
    all_compilers,
    choose_converter,
    design_compiler,
)
from modelkiln.backends.mlc import limitations
from modelkiln.backends.toolchain import Toolchain
from modelkiln.checks import answers
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.names import HUB_PREFIX
from modelkiln.pipeline import keys
from modelkiln.pipeline.build_plan import Job
from modelkiln.pipeline.plan import calibration_policy
from modelkiln.quantization import Calibrated, Method, Plain
from modelkiln.runtime.chat.chat_template import TEMPLATE_FILE
from modelkiln.runtime.chat.dialogue import CHAT_CONFIG
from modelkiln.settings import Settings
from modelkiln.source import Source, gptq, open_model
from modelkiln.source.adapted import AdaptedSource
from modelkiln.source.base import PROCESSOR_TEMPLATE
from modelkiln.source.generation import Generation, read_generation
from modelkiln.source.prompts import Prompt, choose_prompt
from modelkiln.source.vocabulary import Vocabulary, read_vocabulary
from modelkiln.store.records import Origin, Weights
from modelkiln.targets import Target
from modelkiln.weights.design import Design

_GIB = 2**30


@dataclass(frozen=True)
class Recipe:
    """The choices of one build. They give its key, and need no tokenizer or weight."""

    spec: BuildSpec
    source: Source
    toolchain: Toolchain
    settings: Settings
    converter: Converter
    choice: calibration_policy.Choice
    compilers: dict[Target, Compiler]

    def weights(self) -> Weights:
        method, commit = self.choice.method, self.source.commit
        converter = self.converter.identity(self.toolchain, method)
        return Weights(
            key=keys.weights(commit, self.spec.quantization, converter, method.dataset_key()),
            converter=converter,
            commit=commit,
            calibrated=isinstance(method, Calibrated),
            effort=method.effort if isinstance(method, Calibrated) else None,
            plain_because=self.choice.plain_because,
            quantized_twice=gptq.method(self.source.config) == "gptq",
        )

    @property
    def lean(self) -> bool:
        """A version's memory is that of its hungriest library."""
        return all(compiler.lean for compiler in self.compilers.values())

    def key(self, weights: Weights, source_revision: int | None = None) -> str:
        reading = source_revision or self.toolchain.source_revision
        return keys.build(
            self.spec,
            commit=self.source.commit,
            weights=weights.key,
            config_revision=self.toolchain.converter_revision,
            template_from=template_lender(self.spec.conv_template, self.toolchain),
            processor_template=self.source.read_json(PROCESSOR_TEMPLATE) if reading > 2 else {},
            compilers={target: c.identity(target) for target, c in self.compilers.items()},
            revisions=self.converter.design_revisions(self.toolchain)
            | ({"source": reading} if reading > 1 else {}),
        )


@dataclass(frozen=True)
class Blueprint(Recipe):
    """A recipe, with all that the source's small files add."""

    vocabulary: Vocabulary
    prompt: Prompt
    generation: Generation
    design: Design | None
    """None where the converter cannot describe the model."""

    @property
    def model_type(self) -> str:
        return str(self.source.config.get("model_type"))

    @property
    def origin(self) -> Origin:
        source, merged = self.source, {}
        if isinstance(source, AdaptedSource):
            merged = {
                "base_commit": source.base.commit,
                "adapter": source.adapter.label,
                "adapter_commit": source.adapter.commit,
            }
        return Origin(
            model=self.spec.model,
            commit=source.commit,
            license=self.spec.license or source.license,
            model_type=self.model_type,
            base_model=source.base_model,
            **merged,
        )

    @property
    def overrides(self) -> dict[str, int]:
        return capabilities.overrides_of(self.spec)

    @property
    def limits(self) -> dict[str, int]:
        """Those that are known before the chat config is written."""
        known = self.design and {
            "context_window_size": self.design.limits.context,
            "prefill_chunk_size": self.design.limits.prefill_chunk,
        }
        return self.spec.overrides.given() | (known or {})

    @property
    def warnings(self) -> list[str]:
        found = (
            *self.prompt.warnings,
            self.generation.warning,
            families.warning(self.source.config),
            self.only_our_libraries,
            self._departure if self._compiles_with_mlc else None,
        )
        return list(filter(None, found))

    @property
    def notes(self) -> list[str]:
        """A device may compile with mlc-llm, even if no builder does."""
        departure = None if self._compiles_with_mlc else self._departure
        left_out = " and ".join(self.design.decoder.left_out if self.design else ())
        text_only = left_out and f"It is the text model alone, without the source's {left_out}."
        chunk = None
        if self.design and not self.spec.overrides.prefill_chunk_size:
            chunk = memory.chunk_advice(self.design, lean=self.lean)
        return [
            *self.prompt.notes,
            *filter(None, [self.generation.note, text_only, departure, chunk]),
        ]

    @property
    def only_our_libraries(self) -> str | None:
        return limitations.only_ours(self.design) if self.design else None

    @property
    def _compiles_with_mlc(self) -> bool:
        return any(compiler.name == "mlc" for compiler in self.compilers.values())

    @property
    def _departure(self) -> str | None:
        return limitations.of_library(self.design, self.overrides) if self.design else None

    @property
    def measurable(self) -> bool:
        """Without a design, transformers must read the source by itself."""
        return self.toolchain.quality and bool(self.design or not gptq.method(self.source.config))

    @property
    def serving_memory(self) -> dict[str, int] | None:
        return memory.estimate(self.design, lean=self.lean).model_dump() if self.design else None

    @property
    def chat_config(self) -> ChatConfig:
        return ChatConfig(
            self.source, self.spec.quantization, self.design, self.overrides, self.settings
        )

    @property
    def stand_in(self) -> Compiler | None:
        """What can make a library for the builder's CPU, whichever compilers were asked for."""
        return design_compiler(self.toolchain, self.settings) if self.design else None

    def write_config(self, folder: Path) -> list[str]:
        """All of a version's files that need no weight or compiler. Returns their names."""
        source, vocabulary = self.source, self.vocabulary
        names = vocabulary.write(source, folder)
        config = self.chat_config.for_serving(self.prompt, self.generation, vocabulary, names)
        text.write_json(folder / CHAT_CONFIG, config)
        if own := self.prompt.chat_template:
            (folder / TEMPLATE_FILE).write_bytes(own.source.encode())
            names = [*names, TEMPLATE_FILE]
        for name in source.licence_files:
            shutil.copyfile(source.fetch([name]) / name, folder / name)
        return [CHAT_CONFIG, *names, *source.licence_files]

    def order(self, folder: Path) -> Order:
        return Order(self.design, folder / CHAT_CONFIG, self.overrides)

    def library_key(self, target: Target) -> str:
        if self.design:
            shape = keys.shape_of_design(
                self.design, self.converter.design_revisions(self.toolchain)
            )
        else:
            config, active = self.source.config, self.vocabulary.active_size
            shape = keys.shape_of_config(config, self.spec.quantization, active)
        return keys.library(self.compilers[target].identity(target), target, shape, self.overrides)

    def extending_memory(self, compiled: list[Target]) -> int:
        """For a named builder, which converts nothing."""
        compiling = sum(self.compilers[target].memory for target in compiled)
        return _GIB + max(compiling, self.converter.weight_bytes * 5 // 4 + _GIB)

    def building_memory(self, compiled: list[Target], *, measure: bool) -> int:
        """Compilers run beside the conversion. The checks come after both, one at a time."""
        compiling = sum(self.compilers[target].memory for target in compiled)
        if self.design is None:
            return 2 * _GIB + compiling + self.source.weight_bytes * 3 // 2
        decoder = self.design.decoder
        running = memory.estimate(self.design).weights * 5 // 4 + _GIB
        # transformers copies experts as it loads them, and leaves other weights in their files.
        experts = sum(2 * math.prod(param.shape) for param in decoder.params() if param.experts)
        measuring = 16 * decoder.largest_layer + experts + 2 * _GIB if measure else 0
        # A pod that has fitted a node so far must still fit it, so it asks for no more than that.
        on_gpu = self.choice.on_gpu and not self.spec.calibrate
        converting = measuring if on_gpu else self.choice.method.memory(decoder)
        return _GIB + max(compiling + converting, running, measuring)

    def building_disk(self, *, fetching: bool) -> int:
        return self.converter.weight_bytes + self.source.weight_bytes * fetching + _GIB


def resolve(
    spec: BuildSpec,
    source: Source,
    compilers: dict[Target, Compiler],
    toolchain: Toolchain,
    settings: Settings,
) -> Recipe:
    """With plain weights, until `with_effort` decides."""
    converter = choose_converter(source, spec.quantization, settings)
    return Recipe(
        spec, source, toolchain, settings, converter, calibration_policy.Choice(Plain()), compilers
    )


def with_effort(recipe: Recipe, is_stored: Callable[[str], bool]) -> Recipe:
    """`is_stored` says whether the store has the weights with a key."""

    def has(method: Method) -> bool:
        return is_stored(replace(recipe, choice=calibration_policy.Choice(method)).weights().key)

    spec, settings = recipe.spec, recipe.settings
    return replace(
        recipe,
        choice=calibration_policy.choose(spec, recipe.converter, recipe.toolchain, settings, has),
    )


def draw_up(recipe: Recipe, *, writes_config: bool = True) -> Blueprint:
    spec, source = recipe.spec, recipe.source
    recipe.converter.require_builder(recipe.toolchain, spec)
    rows = families.embedding_rows(source.config)
    vocabulary = read_vocabulary(source, rows)
    prompt = choose_prompt(spec, vocabulary)
    if writes_config:
        require_template(prompt, recipe.toolchain)
    design = recipe.converter.design(spec.overrides.given(), vocabulary.active_size)
    if design and spec.gpu_memory:
        memory.require_fit(design, spec.gpu_memory, lean=recipe.lean)
    context = spec.overrides.context_window_size or source.config.get("max_position_embeddings")
    context = design.limits.context if design else context
    if isinstance(context, int) and context > 0:  # refuses a system message or prompts too long
        answers.questions(prompt.prompter(vocabulary), context, spec.prompts, None)
    generation = read_generation(source, spec.sampling, rows)
    return Blueprint(
        **vars(recipe), vocabulary=vocabulary, prompt=prompt, generation=generation, design=design
    )


def resolve_job(job: Job, toolchain: Toolchain, settings: Settings) -> Blueprint:
    """The blueprint that a job was planned from, in the process that builds it."""
    spec = job.spec
    pins = job.pins or ({spec.model: job.commit} if spec.model.startswith(HUB_PREFIX) else {})
    source = open_model(spec.whereabouts, settings, pins)
    if source.commit != job.commit:
        raise InputError(f"{source.label} has changed since the plan. Start a new run.")
    known = all_compilers(toolchain, settings)
    planned = {Target.parse(library.target): known[library.compiler] for library in job.libraries}
    recipe = resolve(spec, source, planned, toolchain, settings)
    if job.weights.calibrated:
        method = Calibrated(
            spec.calibration_text, "full" if job.weights.effort == "full" else "light"
        )
        recipe = replace(recipe, choice=calibration_policy.Choice(method))
    return draw_up(recipe, writes_config=job.extends is None)
