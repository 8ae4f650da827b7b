"""Where a library from mlc-llm would not be the model that one of our families describes."""

from modelkiln.client.runtimes import not_in_mlc
from modelkiln.errors import InputError
from modelkiln.families import Decoder
from modelkiln.weights.design import Design

_ROPES = {"llama": "llama3", "phi3": "longrope"}
_LACKS = {
    "gemma2": ("Gemma 2", "q4f16_ft"),
    "gemma3": ("Gemma 3", "q4f16_ft"),
    "gemma3_text": ("Gemma 3", "q4f16_ft"),
    "qwen3_moe": ("Qwen3-MoE", "q4f16_ft", "q4f16_0", "q3f16_0"),
}
"""A family's name, and then the formats that no stock mlc-llm has for it."""
_MENDED = "gemma2"
"""Our bridge gives it the format."""


def _lacking_format(decoder: Decoder, quantization: str) -> str | None:
    name, *formats = _LACKS.get(decoder.model_type, ("",))
    return name if quantization in formats else None


def only_ours(design: Design) -> str | None:
    """A warning, for weights from which a device's own mlc-llm cannot compile."""
    if design.decoder.only_ours:
        return not_in_mlc(design.decoder.only_ours)
    name = _lacking_format(design.decoder, design.quantization)
    return not_in_mlc(name, design.quantization) if name else None


def _of_rope(decoder: Decoder) -> str | None:
    model_type = decoder.model_type
    ropes = [layer.attention.rope for layer in decoder.layers if layer.attention.rope]
    if any(rope != ropes[0] for rope in ropes):
        return f"mlc-llm gives all of {model_type}'s layers one rope, and this model has two"
    if lacking := {rope.kind for rope in ropes} - {"default", _ROPES.get(model_type)}:
        return f"mlc-llm has no {min(lacking)} rope scaling for {model_type}"
    return None


def _window(decoder: Decoder, overrides: dict[str, int]) -> int | None:
    """Inside it, a library that applies no window is exact."""
    windows = filter(None, (layer.attention.window for layer in decoder.layers))
    return None if overrides.get("sliding_window_size", -1) > 0 else min(windows, default=None)


def limits(design: Design, overrides: dict[str, int]) -> dict[str, int]:
    """Those that its library needs, below the version's own."""
    window = _window(design.decoder, overrides)
    if not window or window >= design.limits.context:
        return {}
    chunk = min(design.limits.prefill_chunk, window)
    return {"context_window_size": window, "prefill_chunk_size": chunk}


def of_library(design: Design, overrides: dict[str, int]) -> str | None:
    """Whether a builder compiles it or a device does."""
    decoder = design.decoder
    if only_ours(design) and decoder.model_type != _MENDED:
        return None
    if rope := _of_rope(decoder):
        return f"A library that a device compiles is not this model: {rope}."
    if not (lower := limits(design, overrides)):
        return None
    capped = any(layer.attention.cap for layer in decoder.layers)
    slides = "sliding_window_size" in decoder.mlc_config
    return (
        f"A library from mlc-llm is this model{', less its attention cap,' * capped} for "
        f"{lower['context_window_size']} tokens, its sliding window, and the mlc compiler ends it "
        f"there. The tvm compiler's has all {design.limits.context}."
    ) + " The override sliding_window_size gives mlc-llm's own window." * slides


def require_decoder(decoder: Decoder, quantization: str, overrides: dict[str, int]) -> None:
    """Refuse what mlc-llm cannot follow."""
    asked, name = overrides.get("context_window_size"), _lacking_format(decoder, quantization)
    if decoder.only_ours or (name and decoder.model_type != _MENDED):
        what = decoder.only_ours or f"{name} in {quantization}"
        raise InputError(f"mlc-llm cannot compile {what}. Use the tvm compiler.")
    if "positions" in decoder.parts and asked not in (None, decoder.context):
        raise InputError(
            f"mlc-llm sizes this model's position table by its context, which must stay "
            f"{decoder.context}. Remove the limit, or use the tvm compiler."
        )
    if rope := _of_rope(decoder):
        raise InputError(f"{rope}. Use the tvm compiler.")
    if asked == -1 and overrides.get("sliding_window_size", -1) == -1:
        raise InputError(
            "context_window_size -1 needs the override sliding_window_size beside it. Add that, "
            "or give a positive size."
        )
    window = _window(decoder, overrides)
    if window and asked and asked > window:
        raise InputError(
            f"A context of {asked} goes past this model's sliding window of {window}, which "
            "mlc-llm would not apply. Lower it, or use the tvm compiler."
        )
