"""What a build will be, worked out from the source's small files before any weight is fetched."""

from dataclasses import dataclass
from typing import Any

from modelkiln.backends import memory
from modelkiln.backends.libraries import NEUTRAL, embedding_rows, own_chat_config
from modelkiln.backends.mlc import commands as mlc
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.families import Decoder
from modelkiln.manifest import BuildSpec
from modelkiln.pipeline import keys
from modelkiln.quantization.plain import converts_here
from modelkiln.settings import Settings
from modelkiln.source import Source, templates
from modelkiln.source.vocabulary import Vocabulary, read_vocabulary
from modelkiln.targets import Compiler, Target
from modelkiln.weights.design import Design, own_design
from modelkiln.weights.formats import stored_tensors
from modelkiln.weights.mapping import map_checkpoint


@dataclass(frozen=True)
class Blueprint:
    spec: BuildSpec
    source: Source
    vocabulary: Vocabulary
    design: Design | None
    """None where the model or the quantization is one that only mlc-llm covers."""

    @property
    def model_type(self) -> str:
        return str(self.source.config.get("model_type"))

    @property
    def decoder(self) -> Decoder | None:
        return self.design.decoder if self.design else None

    @property
    def overrides(self) -> dict[str, int]:
        given = self.spec.overrides.given()
        return {key: value for key, value in given.items() if NEUTRAL.get(key) != value}

    @property
    def warnings(self) -> list[str]:
        warning = templates.disagreement(self.spec.conv_template, self.vocabulary, self.model_type)
        return [warning] if warning else []

    @property
    def memory(self) -> memory.Memory | None:
        design = self.design
        return (
            memory.estimate(design.decoder, design.quantization, design.limits) if design else None
        )

    @property
    def weight_bytes(self) -> int:
        if self.decoder is None:
            return self.source.weight_bytes
        return sum(
            tensor.file_bytes for tensor in stored_tensors(self.decoder, self.spec.quantization)
        )

    def library_key(self, target: Target, compiler: Compiler, toolchain: Toolchain) -> str:
        shape = (
            keys.shape_of_design(self.design)
            if self.design
            else keys.shape_of_config(
                self.source.config, self.spec.quantization, self.vocabulary.active_size
            )
        )
        return keys.library(toolchain.identity(compiler, target), target, shape, self.overrides)

    def chat_config(self, tokenizer_files: list[str], settings: Settings) -> dict[str, Any]:
        spec, design, own_template = (
            self.spec,
            self.design,
            self.spec.conv_template in templates.TEMPLATES,
        )
        config: dict[str, Any] = {}
        if not (design and own_template):
            folder = self.source.fetch(self.source.small_files)
            config = mlc.gen_config(
                settings, folder, spec.quantization, spec.conv_template, self.overrides
            )
        if design:
            config |= own_chat_config(
                design,
                self.overrides,
                self.source.read_json("generation_config.json"),
                self.source.config,
            )
        return config | {
            "active_vocab_size": self.vocabulary.active_size,
            "tokenizer_files": tokenizer_files,
            "tokenizer_info": self.vocabulary.info,
            "conv_template": templates.conversation(spec.conv_template, self.vocabulary)
            if own_template
            else templates.with_own_ids(config["conv_template"], self.vocabulary),
        }


def draw_up(spec: BuildSpec, source: Source, toolchain: Toolchain) -> Blueprint:
    config, overrides = source.config, spec.overrides.given()
    ours = converts_here(source, spec.quantization)
    if ours:
        toolchain.need_tvm()
    else:
        model_type = str(config.get("model_type"))
        toolchain.need_mlc(f"{spec.quantization} for a {model_type} model").require_model(
            model_type, spec.quantization, {}
        )
        if spec.calibrate or spec.gpu_memory:
            raise InputError(
                f"calibrate and gpu_memory need modelkiln's own converter, which does not cover "
                f"{spec.quantization} for {model_type}. Remove them."
            )
    if spec.conv_template not in templates.TEMPLATES:
        known = toolchain.need_mlc(f"The template {spec.conv_template}")
        if spec.conv_template not in known.templates.split():
            raise InputError(
                f"mlc-llm {known.version} has no template {spec.conv_template}. Choose another."
            )
    vocabulary = read_vocabulary(source, embedding_rows(config))
    design = (
        own_design(config, spec.quantization, overrides, vocabulary.active_size) if ours else None
    )
    if design and spec.gpu_memory:
        memory.require_fit(design.decoder, spec.quantization, design.limits, spec.gpu_memory)
    return Blueprint(spec, source, vocabulary, design)


def require_weights(blueprint: Blueprint) -> None:
    """Compare the checkpoint's headers with the config, the embedding's rows included."""
    if blueprint.decoder and (tensors := blueprint.source.preview()) is not None:
        map_checkpoint(blueprint.decoder, tensors)
