"""Where a library from mlc-llm would not be the model that one of our families describes."""

from typing import TYPE_CHECKING

from modelkiln.families import Transformer
from modelkiln.manifest.names import MIX
from modelkiln.store.mlc_limits import ANOTHER_MODEL, not_in_mlc

if TYPE_CHECKING:  # `kiln check` has no numpy
    from modelkiln.weights.design import Design

_ROPES = {"llama": "llama3", "phi3": "longrope"}
_LACKS = {
    "gemma2": ("Gemma 2", "q4f16_ft"),
    "gemma3": ("Gemma 3", "q4f16_ft"),
    "gemma3_text": ("Gemma 3", "q4f16_ft"),
    "qwen3_5": ("Qwen3.5", "q4f16_ft"),
    "qwen3_5_text": ("Qwen3.5", "q4f16_ft"),
    "qwen3_moe": ("Qwen3-MoE", "q4f16_ft", "q4f16_0", "q3f16_0"),
}
"""A family's name, and then the formats that no stock mlc-llm has for it."""
_MENDED = "gemma2"
"""The family to which our bridge adds the format that it lacks."""


def _lacking_format(transformer: Transformer, quantization: str) -> str | None:
    if quantization == MIX:
        return "a model"
    name, *formats = _LACKS.get(transformer.model_type, ("",))
    return name if quantization in formats else None


def only_ours(design: "Design") -> str | None:
    """A warning, for weights from which a device's own mlc-llm cannot compile."""
    if design.transformer.only_ours:
        return not_in_mlc(design.transformer.only_ours)
    name = _lacking_format(design.transformer, design.quantization)
    return not_in_mlc(name, design.quantization) if name else None


def uncompilable(transformer: Transformer, quantization: str) -> str | None:
    """What of a model even our bridge cannot make mlc-llm compile."""
    mended = transformer.model_type == _MENDED and quantization != MIX
    name = None if mended else _lacking_format(transformer, quantization)
    return transformer.only_ours or (name and f"{name} in {quantization}")


def of_rope(transformer: Transformer) -> str | None:
    """How mlc-llm would get the model's rotary embeddings wrong, if it would."""
    model_type = transformer.model_type
    ropes = [own.rope for own in transformer.attentions.values() if own.rope]
    if any(rope != ropes[0] for rope in ropes):
        return f"mlc-llm gives all of {model_type}'s layers one rope, and this model has two"
    if lacking := {rope.kind for rope in ropes} - {"default", _ROPES.get(model_type)}:
        return f"mlc-llm has no {min(lacking)} rope scaling for {model_type}"
    return None


def unapplied_window(transformer: Transformer, overrides: dict[str, int]) -> int | None:
    """The sliding window that mlc-llm ignores. Its library is exact only inside that."""
    windows = filter(None, (own.window for own in transformer.attentions.values()))
    return None if overrides.get("sliding_window_size", -1) > 0 else min(windows, default=None)


def limits(design: "Design", overrides: dict[str, int]) -> dict[str, int]:
    """The context and chunk, below the version's own, at which mlc-llm's library is exact."""
    window = unapplied_window(design.transformer, overrides)
    if not window or window >= design.limits.context:
        return {}
    chunk = min(design.limits.prefill_chunk, window)
    return {"context_window_size": window, "prefill_chunk_size": chunk}


def of_library(design: "Design", overrides: dict[str, int]) -> str | None:
    """How mlc-llm's library departs from the model, whether a builder or a device compiles it."""
    transformer = design.transformer
    if uncompilable(transformer, design.quantization):
        return None
    if rope := of_rope(transformer):
        return f"{ANOTHER_MODEL}: {rope}."
    if transformer.recurrents:
        return (
            "MLC's engine answers with this model rightly only under the prefix_cache_mode "
            "`disable`, since its prefix cache does not restore a recurrent state."
        )
    if not (lower := limits(design, overrides)):
        return None
    capped = any(own.cap for own in transformer.attentions.values())
    words = (
        f"A library from mlc-llm is this model{', less its attention cap,' if capped else ''} for "
        f"{lower['context_window_size']} tokens, its sliding window, and the mlc compiler ends it "
        f"there. The tvm compiler's has all {design.limits.context}."
    )
    if "sliding_window_size" in transformer.mlc_config:
        words += " The override sliding_window_size gives mlc-llm's own window."
    return words
