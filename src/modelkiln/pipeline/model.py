"""A model as its source's small files describe it, which planning and building both read."""

import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from modelkiln import families
from modelkiln._util import text
from modelkiln.backends import memory
from modelkiln.backends.base import Compiler, Converter
from modelkiln.backends.chat_config import ChatConfig
from modelkiln.backends.mlc import limitations
from modelkiln.errors import InputError
from modelkiln.families import Limits
from modelkiln.families.siglip import Tower
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.sampling import Sampling
from modelkiln.pipeline.build_plan import PromptFormat
from modelkiln.runtime.chat.chat_config import CHAT_CONFIG
from modelkiln.runtime.chat.chat_template import TEMPLATE_FILE
from modelkiln.runtime.chat.dialogue import ENDLESS
from modelkiln.runtime.chat.image_processor import ImageProcessor
from modelkiln.runtime.chat.prompter import Prompter
from modelkiln.runtime.engine.model import CPU_CHUNK
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.pooling.settings import Pooling
from modelkiln.source import Source
from modelkiln.source.generation import Generation, read_generation
from modelkiln.source.image_processor import read_image_processor
from modelkiln.source.pooling import longest_input, read_pooling, require_plain_prompts
from modelkiln.source.prompts import Prompt, choose_prompt
from modelkiln.source.vocabulary import Vocabulary, read_vocabulary
from modelkiln.store.mlc_limits import ANOTHER_MODEL
from modelkiln.targets import ModelTask
from modelkiln.weights.design import Design
from modelkiln.weights.formats import Bits

_AROUND_AN_IMAGE = 64
_NO_PROMPT = Prompt("none", {})
_UNPOOLED = (
    "It has no modules.json, so its vectors are the mean of its tokens, as sentence-transformers "
    "would make them. If it was trained otherwise, save it with that library."
)


def design_of(spec: BuildSpec, converter: Converter, active: int | None) -> Design | None:
    """What a build's libraries are compiled from, for that many active tokens or for all."""
    source, overrides = converter.source, spec.overrides.given()
    if not (design := converter.design(overrides, active)):
        return None
    transformer = design.transformer
    if transformer.task == "chat":
        tower = families.describe_tower(source.config, spec.vision)
        if tower:
            _require_room_for_a_tile(tower, design.limits)
        return replace(design, lora=bool(spec.adapters), tower=tower)
    pooling = read_pooling(source, transformer.task, matryoshka=spec.matryoshka)
    context = overrides.get("context_window_size") or longest_input(source, transformer.context)
    return replace(design, pooling=pooling, limits=transformer.limits(context))


def _require_room_for_a_tile(tower: Tower, limits: Limits) -> None:
    step = min(limits.prefill_chunk, CPU_CHUNK)
    if tower.tokens > step:
        raise InputError(
            f"A tile of an image takes {tower.tokens} tokens in one step, and a step has {step}. "
            "Raise prefill_chunk_size."
        )
    if limits.context < tower.tokens + _AROUND_AN_IMAGE:
        raise InputError(
            f"A context of {limits.context} leaves no room for a question about an image, which "
            f'takes {tower.tokens} tokens or more. Raise it, or set "vision": false.'
        )


@dataclass(frozen=True)
class SourceModel:
    spec: BuildSpec
    source: Source
    converter: Converter
    vocabulary: Vocabulary
    prompt: Prompt
    design: Design | None
    """None where the converter cannot describe the model."""
    generation: Generation
    image_processor: ImageProcessor | None = None

    @classmethod
    def read(
        cls, spec: BuildSpec, converter: Converter, planned: PromptFormat | None = None
    ) -> "SourceModel":
        """Read the converter's source. A prompt format is chosen, unless one is `planned`."""
        source = converter.source
        rows = families.embedding_rows(source.config)
        vocabulary = read_vocabulary(source, rows)
        design = design_of(spec, converter, vocabulary.active_size)
        if design and design.pooling:
            require_plain_prompts(source, design.pooling, vocabulary)
            generation = Generation(Sampling(), [], [])
            return cls(spec, source, converter, vocabulary, _NO_PROMPT, design, generation)
        prompt = planned.load(vocabulary) if planned else choose_prompt(spec, vocabulary)
        generation = read_generation(source, spec.sampling, rows)
        processor = None
        if design and (tower := design.tower):
            processor = read_image_processor(source, vocabulary, tower.tile, tower.tokens)
            if not (prompt.chat_template and prompt.chat_template.mentions(processor.placeholder)):
                raise InputError(
                    f"The prompt format {prompt.name} has no place for images. Use the model's own "
                    'chat template, with no conv_template, or set "vision": false.'
                )
        return cls(spec, source, converter, vocabulary, prompt, design, generation, processor)

    def with_bits(self, bits: Bits | None) -> "SourceModel":
        """The model with the widths that its weights were given, if they are of q4f16_mix."""
        return (
            replace(self, design=replace(self.design, bits=bits)) if self.design and bits else self
        )

    @property
    def pooling(self) -> Pooling | None:
        return self.design.pooling if self.design else None

    @property
    def task(self) -> ModelTask:
        return self.design.transformer.task if self.design else "chat"

    @property
    def limits(self) -> dict[str, int]:
        """The context, the chunk and the overrides, as far as they are known before a build."""
        known = self.design and {
            "context_window_size": self.design.limits.context,
            "prefill_chunk_size": self.design.limits.prefill_chunk,
        }
        return self.spec.overrides.given() | (known or {})

    @property
    def context(self) -> int:
        """The context as far as it is known before a build. A window may slide for ever."""
        longest = self.source.config.get("max_position_embeddings")
        context = self.limits.get("context_window_size", longest)
        return context if isinstance(context, int) and context > 0 else ENDLESS

    @cached_property
    def prompter(self) -> Prompter:
        prompter = self.prompt.prompter(self.vocabulary)
        prompter.image_processor = self.image_processor
        return prompter

    @property
    def input_format(self) -> InputFormat:
        assert self.pooling
        return InputFormat(self.vocabulary.loaded, self.pooling, self.task, self.context)

    @property
    def only_our_libraries(self) -> str | None:
        return limitations.only_ours(self.design) if self.design and not self.pooling else None

    def warnings(self, compilers: Collection[Compiler] = ()) -> list[str]:
        """The warnings of a version whose libraries those compilers make."""
        found = (
            *self.prompt.warnings,
            self.generation.warning,
            _UNPOOLED if self.task == "embedding" and not self.source.modules else None,
            families.warning(self.source.config),
            self.only_our_libraries,
            self._mlc_limitation if _has_mlc(compilers) else None,
        )
        return list(filter(None, found))

    def notes(self, compilers: Collection[Compiler] = ()) -> list[str]:
        """The notes of such a version. A device may use mlc-llm, though no builder does."""
        design, found = self.design, [*self.prompt.notes, self.generation.note]
        if self.pooling:
            unused = ["Its conv_template is not used."] if self.spec.conv_template else []
            return [f"{ANOTHER_MODEL}: mlc-llm does not read its pooling.", *unused]
        if design and design.tower:
            found.append("MLC's engine, and a library that mlc-llm compiles, take no images.")
        elif design and (left_out := " and ".join(design.transformer.left_out)):
            found.append(f"It is the text model alone, without the source's {left_out}.")
        if not _has_mlc(compilers):
            found.append(self._mlc_limitation)
        if design and not self.spec.overrides.prefill_chunk_size:
            found.append(memory.chunk_advice(design, lean=is_lean(compilers)))
        return list(filter(None, found))

    def serving_memory(
        self, compilers: Collection[Compiler], extras: memory.Extras
    ) -> dict[str, int] | None:
        """The bytes that such a version is served in, by what takes them."""
        if not self.design:
            return None
        needed = memory.estimate(self.design, lean=is_lean(compilers), extras=extras)
        return needed.model_dump(exclude_defaults=True)

    @property
    def _mlc_limitation(self) -> str | None:
        overrides = self.spec.effective_overrides
        return limitations.of_library(self.design, overrides) if self.design else None

    def chat_config(self, prompt: Prompt, tokenizer_files: list[str]) -> dict[str, Any]:
        """The content of mlc-chat-config.json, with some prompt format."""
        spec, settings = self.spec, self.converter.settings
        maker = ChatConfig(
            self.source, spec.quantization, self.design, spec.effective_overrides, settings
        )
        if self.pooling:
            return maker.for_pooling(tokenizer_files)
        config = maker.for_serving(prompt, self.generation, self.vocabulary, tokenizer_files)
        return config | ({"image_processor": asdict(own)} if (own := self.image_processor) else {})

    def write_config(self, folder: Path) -> list[str]:
        """Write a version's files that need no weight or compiler, and return their names."""
        source, names = self.source, self.vocabulary.write(self.source, folder)
        text.write_json(folder / CHAT_CONFIG, self.chat_config(self.prompt, names))
        if own := self.prompt.chat_template:
            (folder / TEMPLATE_FILE).write_bytes(own.source.encode())
            names = [*names, TEMPLATE_FILE]
        for name in source.licence_files:
            shutil.copyfile(source.fetch([name]) / name, folder / name)
        return [CHAT_CONFIG, *names, *source.licence_files]


def is_lean(compilers: Collection[Compiler]) -> bool:
    """Whether every library has the smaller workspace. A version needs that of its hungriest."""
    return all(compiler.lean for compiler in compilers)


def _has_mlc(compilers: Collection[Compiler]) -> bool:
    return any(compiler.name == "mlc" for compiler in compilers)
