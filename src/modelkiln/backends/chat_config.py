"""mlc-chat-config.json. What our families and templates lack is borrowed from mlc-llm."""

from dataclasses import asdict, dataclass
from typing import Any

from modelkiln.backends.mlc.commands import gen_config
from modelkiln.backends.mlc.refusals import require_installed
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.families.transformer import MAX_BATCH
from modelkiln.manifest.names import NEUTRAL_OVERRIDES
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.source.generation import Generation
from modelkiln.source.prompts import Prompt
from modelkiln.source.prompts.named import FORMS
from modelkiln.source.vocabulary import Vocabulary
from modelkiln.weights.design import Design

_GENERATION = {
    "temperature": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "top_p": 1.0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def own_chat_config(
    design: Design, overrides: dict[str, int], *configs: dict[str, Any]
) -> dict[str, Any]:
    """mlc-chat-config.json, less what comes from the tokenizer. Earlier `configs` win."""
    transformer = design.transformer
    limits = {
        "context_window_size": design.limits.context,
        "prefill_chunk_size": design.limits.prefill_chunk,
    }
    model = {
        **transformer.mlc_config,
        **limits,
        "tensor_parallel_shards": 1,
        "max_batch_size": MAX_BATCH,
    }
    return {
        "version": "0.1.0",
        "model_type": transformer.model_type,
        "quantization": design.quantization,
        "model_config": model | {key: value for key, value in overrides.items() if key in model},
        "vocab_size": transformer.vocab_size,
        "active_vocab_size": design.active_vocab_size,
        # mlc-llm compiles with these in place of the model's own, and its Mistral needs a sink.
        **(
            limits
            | {key: model.get(key, value) for key, value in NEUTRAL_OVERRIDES.items()}
            | overrides
        ),
        **{
            key: next((c[key] for c in configs if c.get(key) is not None), default)
            for key, default in _GENERATION.items()
        },
        "tokenizer_files": [],
        "model_task": "chat",
        "embedding_metadata": None,
    }


def template_lender(template: str | None, toolchain: Toolchain) -> str | None:
    """The identity of the mlc-llm that a template may come from. None for one of ours."""
    found = toolchain.mlc_llm
    return found.identity if found and template and template not in FORMS else None


def require_template(prompt: Prompt, toolchain: Toolchain) -> None:
    """Refuse a named format that neither we nor the builder's mlc-llm have."""
    if prompt.template is None:
        found = require_installed(toolchain.mlc_llm, f"The template {prompt.name}")
        if prompt.name not in found.templates.split():
            raise InputError(
                f"mlc-llm {found.version} has no template {prompt.name}. Choose another."
            )


@dataclass(frozen=True)
class ChatConfig:
    """Makes a model's mlc-chat-config.json."""

    source: Source
    quantization: str
    design: Design | None
    overrides: dict[str, int]
    settings: Settings

    def _borrowed(self, template: str) -> dict[str, Any]:
        folder = self.source.fetch(self.source.small_files)
        return gen_config(self.settings, folder, self.quantization, template, self.overrides)

    def for_compiling(self, active_vocab_size: int | None) -> dict[str, Any]:
        """The part of the config that a compiler reads, which needs no tokenizer."""
        if self.design:
            return own_chat_config(self.design, self.overrides)
        active = {"active_vocab_size": active_vocab_size} if active_vocab_size else {}
        return self._borrowed("LM") | active

    def for_pooling(self, tokenizer_files: list[str]) -> dict[str, Any]:
        """The config of an embedder or a reranker."""
        design = self.design
        assert design
        assert design.pooling
        is_encoder = design.transformer.layers[0].attention.mask == "bidirectional"
        return own_chat_config(design, {}, self.source.config) | {
            "tokenizer_files": tokenizer_files,
            "model_task": design.transformer.task,
            **design.pooling.in_mlc(is_encoder=is_encoder),
            "pooling": asdict(design.pooling),
        }

    def for_serving(
        self,
        prompt: Prompt,
        generation: Generation,
        vocabulary: Vocabulary,
        tokenizer_files: list[str],
    ) -> dict[str, Any]:
        lent = "LM" if prompt.template else prompt.name
        config = {} if self.design and prompt.template else self._borrowed(lent)
        if self.design:
            ids = self.source.read_json("generation_config.json")
            config |= own_chat_config(self.design, self.overrides, ids, self.source.config)
        template = prompt.template or prompt.from_mlc(config["conv_template"], vocabulary)
        stops = list(dict.fromkeys([*template["stop_str"], *generation.stop_strings]))
        own = prompt.chat_template.config if prompt.chat_template else {}
        return config | {
            **generation.config,
            "active_vocab_size": vocabulary.active_size,
            "tokenizer_files": tokenizer_files,
            "tokenizer_info": vocabulary.info,
            "conv_template": template | {"stop_str": stops},
            **own,
        }
