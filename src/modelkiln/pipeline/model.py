"""A model as its source's small files describe it, which planning and building both read."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from modelkiln import families
from modelkiln._util import text
from modelkiln.backends import memory
from modelkiln.backends.base import Compiler, Converter
from modelkiln.backends.chat_config import ChatConfig
from modelkiln.backends.mlc import limitations
from modelkiln.manifest import BuildSpec
from modelkiln.pipeline.build_plan import PromptFormat
from modelkiln.runtime.chat.chat_template import TEMPLATE_FILE
from modelkiln.runtime.chat.dialogue import CHAT_CONFIG, ENDLESS
from modelkiln.runtime.chat.prompter import Prompter
from modelkiln.source import Source
from modelkiln.source.generation import Generation, read_generation
from modelkiln.source.prompts import Prompt, choose_prompt
from modelkiln.source.vocabulary import Vocabulary, read_vocabulary
from modelkiln.weights.design import Design


def design_of(spec: BuildSpec, converter: Converter, active: int | None) -> Design | None:
    """What a build's libraries are compiled from, for that many active tokens or for all."""
    design = converter.design(spec.overrides.given(), active)
    return replace(design, lora=True) if design and spec.adapters else design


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

    @classmethod
    def read(
        cls, spec: BuildSpec, converter: Converter, planned: PromptFormat | None = None
    ) -> "SourceModel":
        """Read the converter's source. A prompt format is chosen, unless one is `planned`."""
        source = converter.source
        rows = families.embedding_rows(source.config)
        vocabulary = read_vocabulary(source, rows)
        prompt = planned.load(vocabulary) if planned else choose_prompt(spec, vocabulary)
        design = design_of(spec, converter, vocabulary.active_size)
        generation = read_generation(source, spec.sampling, rows)
        return cls(spec, source, converter, vocabulary, prompt, design, generation)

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
        return self.prompt.prompter(self.vocabulary)

    @property
    def only_our_libraries(self) -> str | None:
        return limitations.only_ours(self.design) if self.design else None

    def warnings(self, compilers: Collection[Compiler] = ()) -> list[str]:
        """The warnings of a version whose libraries those compilers make."""
        found = (
            *self.prompt.warnings,
            self.generation.warning,
            families.warning(self.source.config),
            self.only_our_libraries,
            self._mlc_limitation if _has_mlc(compilers) else None,
        )
        return list(filter(None, found))

    def notes(self, compilers: Collection[Compiler] = ()) -> list[str]:
        """The notes of such a version. A device may use mlc-llm, though no builder does."""
        design, found = self.design, [*self.prompt.notes, self.generation.note]
        if design and (left_out := " and ".join(design.transformer.left_out)):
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
        return maker.for_serving(prompt, self.generation, self.vocabulary, tokenizer_files)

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
