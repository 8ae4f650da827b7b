"""Where a library from mlc-llm would not be the model that one of our families describes."""

from modelkiln.errors import InputError
from modelkiln.families import Decoder
from modelkiln.weights.design import Design

_ROPES = {"llama": "llama3", "phi3": "longrope"}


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


def of_context(design: Design, overrides: dict[str, int]) -> str | None:
    if not (lower := limits(design, overrides)):
        return None
    slides = "sliding_window_size" in design.decoder.mlc_config
    return (
        f"A library from mlc-llm is this model for {lower['context_window_size']} tokens, its "
        f"sliding window, and the mlc compiler ends it there. The tvm compiler's has all "
        f"{design.limits.context}."
    ) + " The override sliding_window_size gives mlc-llm's own window." * slides


def require_decoder(decoder: Decoder, overrides: dict[str, int]) -> None:
    """Refuse what mlc-llm cannot follow."""
    model_type, asked = decoder.model_type, overrides.get("context_window_size")
    if "positions" in decoder.parts and asked not in (None, decoder.context):
        raise InputError(
            f"mlc-llm sizes this model's position table by its context, which must stay "
            f"{decoder.context}. Remove the limit, or use the tvm compiler."
        )
    ropes = {layer.attention.rope.kind for layer in decoder.layers if layer.attention.rope}
    if lacking := ropes - {"default", _ROPES.get(model_type)}:
        raise InputError(
            f"mlc-llm has no {min(lacking)} rope scaling for {model_type}. Use the tvm compiler."
        )
    window = _window(decoder, overrides)
    if window and asked and asked > window:
        raise InputError(
            f"A context of {asked} goes past this model's sliding window of {window}, which "
            "mlc-llm would not apply. Lower it, or use the tvm compiler."
        )
