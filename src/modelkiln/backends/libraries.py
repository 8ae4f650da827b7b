"""What a library is compiled from, under either compiler, and what each compiler must refuse."""

from pathlib import Path
from typing import Any

from modelkiln import families
from modelkiln._util import text
from modelkiln.backends import cubin
from modelkiln.backends import native as tvm
from modelkiln.backends.mlc import commands as mlc
from modelkiln.backends.toolchain import Toolchain, local_toolchain
from modelkiln.errors import InputError
from modelkiln.families.decoder import MAX_BATCH
from modelkiln.manifest import names
from modelkiln.runtime.dialogue import CHAT_CONFIG
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.source.vocabulary import has_tokenizer, read_vocabulary
from modelkiln.targets import Compiler, Target
from modelkiln.weights.design import Design, own_design

NEUTRAL = {
    "sliding_window_size": -1,
    "attention_sink_size": -1,
    "tensor_parallel_shards": 1,
    "pipeline_parallel_stages": 1,
}
"""The overrides that only mlc-llm can honour, each with the value that asks for nothing."""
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
_MLC_ROPES = {"llama": "llama3", "phi3": "longrope"}


def own_chat_config(
    design: Design, overrides: dict[str, int], *configs: dict[str, Any]
) -> dict[str, Any]:
    """mlc-chat-config.json, less what comes from the tokenizer. Earlier `configs` win."""
    decoder = design.decoder
    limits = {
        "context_window_size": design.limits.context,
        "prefill_chunk_size": design.limits.prefill_chunk,
    }
    model = {
        **decoder.mlc_config,
        **limits,
        "tensor_parallel_shards": 1,
        "max_batch_size": MAX_BATCH,
    }
    return {
        "version": "0.1.0",
        "model_type": decoder.model_type,
        "quantization": design.quantization,
        "model_config": model | {key: value for key, value in overrides.items() if key in model},
        "vocab_size": decoder.vocab_size,
        "active_vocab_size": design.active_vocab_size,
        **(limits | NEUTRAL | overrides),
        **{
            key: next((c[key] for c in configs if c.get(key) is not None), default)
            for key, default in _GENERATION.items()
        },
        "tokenizer_files": [],
        "model_task": "chat",
        "embedding_metadata": None,
    }


def embedding_rows(config: dict[str, Any]) -> int:
    if families.covers(config):
        return families.describe(config).vocab_size
    return int(
        config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size") or 2**31
    )


def require_library(
    config: dict[str, Any],
    quantization: str,
    overrides: dict[str, int],
    target: Target,
    compiler: Compiler,
    toolchain: Toolchain,
) -> None:
    """Refuse what this compiler would fail at, or leave out."""
    if compiler == "tvm":
        own_design(config, quantization, {}, None)
        if others := sorted(overrides.keys() & NEUTRAL.keys()):
            raise InputError(
                f"The tvm compiler, chosen for {target}, cannot honour {', '.join(others)}. "
                "Remove that override, or use the mlc compiler."
            )
        return
    model_type = str(config.get("model_type"))
    toolchain.need_mlc("This").require_model(model_type, quantization, overrides)
    if quantization == "q4f16_ft":
        mlc.require_ft_target(target)
    if not families.covers(config):
        return
    decoder = families.describe(config)
    if (
        "positions" in decoder.parts
        and overrides.get("context_window_size", decoder.context) != decoder.context
    ):
        raise InputError(
            f"mlc-llm sizes this model's position table by its context, which must stay "
            f"{decoder.context}. Remove the limit, or use the tvm compiler."
        )
    ropes = {layer.attention.rope.kind for layer in decoder.layers if layer.attention.rope}
    if lacking := ropes - {"default", _MLC_ROPES.get(model_type)}:
        raise InputError(
            f"mlc-llm has no {min(lacking)} rope scaling for {model_type}. Use the tvm compiler."
        )


def compile_alone(
    source: Source,
    quantization: str,
    overrides: dict[str, int],
    target: Target,
    folder: Path,
    settings: Settings,
) -> Path:
    """A library outside any build. Returns its path in `folder`."""
    toolchain, config, output = local_toolchain(settings), source.config, folder / target.library
    compiler = toolchain.compiler_for(target, None)
    require_library(config, quantization, overrides, target, compiler, toolchain)
    active = (
        read_vocabulary(source, embedding_rows(config)).active_size
        if has_tokenizer(source)
        else None
    )
    if compiler == "tvm":
        tvm.compile_library(
            own_design(config, quantization, overrides, active),
            target,
            output,
            settings.thread_count,
        )
    else:
        if families.covers(config) and quantization in names.OWN_QUANTIZATIONS:
            chat = own_chat_config(own_design(config, quantization, overrides, active), overrides)
        else:
            chat = mlc.gen_config(
                settings, source.fetch(source.small_files), quantization, "LM", overrides
            )
        text.write_json(
            folder / CHAT_CONFIG, chat | ({"active_vocab_size": active} if active else {})
        )
        mlc.compile_library(settings, folder / CHAT_CONFIG, overrides, target, output)
    cubin.require_target(output, target)
    return output
