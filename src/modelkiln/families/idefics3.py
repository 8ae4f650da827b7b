"""SmolVLM and Idefics3: a Llama, with a SigLIP tower whose neighbouring patches are stacked."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from modelkiln.errors import InputError
from modelkiln.families import llama, siglip
from modelkiln.families.layer import Part
from modelkiln.families.transformer import Transformer

REVISION = 1
_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
"""Those of transformers' Llama, which it leaves out of a `text_config` that it saves."""


class Idefics3Config(llama.LlamaConfig):
    ALSO_READ = (
        *llama.LlamaConfig.ALSO_READ,
        *"length_penalty num_beam_groups num_return_sequences typical_p".split(),
        *"perceiver_config pixel_shuffle_factor".split(),
    )

    @classmethod
    def text_part(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        inner = raw.get("text_config")
        if not isinstance(inner, dict) or inner.get("model_type", "llama") != "llama":
            raise InputError("The text_config in config.json must be a llama's. Check it.")
        return _DEFAULTS | inner | {"tie_word_embeddings": raw.get("tie_word_embeddings", False)}


CONFIG = Idefics3Config


def describe(raw: Mapping[str, Any]) -> Transformer:
    text_model, own = llama.describe(CONFIG.text_part(raw)), ("vision_model", "connector")
    return replace(text_model, model_type=raw["model_type"], only_ours="SmolVLM", left_out=own)


def describe_tower(raw: Mapping[str, Any]) -> siglip.Tower:
    config = siglip.read(raw, hidden_size=1152, num_attention_heads=16, patch_size=32)
    merge = raw.get("scale_factor", 2)
    return config.tower(
        "vision_model",
        {"projector": Part("connector.modality_projection.proj")},
        merge if type(merge) is int else 0,
        merging="pixel shuffle",
        width=describe(raw).hidden,
    )
