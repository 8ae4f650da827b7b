"""A decoder in one quantization, with its limits."""

from dataclasses import dataclass
from typing import Any

from modelkiln import families
from modelkiln.errors import InputError
from modelkiln.families import Limits, Transformer
from modelkiln.families.layer import Layer
from modelkiln.weights.formats import stored_tensors


@dataclass(frozen=True)
class Design:
    """Everything about a model that its libraries depend on."""

    transformer: Transformer
    quantization: str
    limits: Limits
    active_vocab_size: int
    lora: bool = False
    """Whether its libraries can apply adapters."""

    def __post_init__(self) -> None:
        stored_tensors(self.transformer, self.quantization)
        sizes = [("hidden", self.transformer.hidden)]
        sizes += [("intermediate", layer.mlp.intermediate) for layer in self.transformer.layers]
        sizes += [("head_dim", layer.attention.head_dim) for layer in self.transformer.layers]
        for name, value in sizes:
            if value % 8:
                raise InputError(
                    f"The tvm compiler needs sizes that are multiples of 8, and this model's "
                    f"{name} is {value}. Use the mlc compiler."
                )

    def window(self, layer: Layer) -> int | None:
        """A layer's sliding window, unless the context ends inside it."""
        window = layer.attention.window
        return window if window and window < self.limits.context else None


def own_design(
    config: dict[str, Any], quantization: str, overrides: dict[str, int], active: int | None
) -> Design:
    transformer = families.describe(config)
    limits = transformer.limits(
        overrides.get("context_window_size"), overrides.get("prefill_chunk_size")
    )
    return Design(transformer, quantization, limits, active or transformer.vocab_size)
