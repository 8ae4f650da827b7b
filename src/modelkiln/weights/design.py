"""A model in one quantization, with its limits."""

from dataclasses import dataclass
from typing import Any

from modelkiln import families
from modelkiln.errors import InputError
from modelkiln.families import Limits, Param, Transformer
from modelkiln.families.layer import Attention, GatedDelta
from modelkiln.families.siglip import Tower
from modelkiln.families.transformer import MAX_BATCH
from modelkiln.runtime.pooling.settings import Pooling
from modelkiln.weights.formats import Bits, Format, Stored, format_of, stored_tensors

_POOLED_STEP = 2048
_WIDEST_DELTA_KEY = 128
"""With wider keys, the delta rule would outgrow a GPU's shared memory."""


@dataclass(frozen=True)
class Design:
    """Everything about a model that its libraries depend on."""

    transformer: Transformer
    quantization: str
    limits: Limits
    active_vocab_size: int
    lora: bool = False
    """Whether its libraries can apply adapters."""
    pooling: Pooling | None = None
    """How an embedder or a reranker makes its results."""
    tower: Tower | None = None
    budget: int | None = None
    """The most bytes that q4f16_mix's weights may have, which stands in until it has its `bits`."""
    bits: Bits | None = None

    def __post_init__(self) -> None:
        stored_tensors(self.transformer, self.quantization)
        sizes = [("hidden", self.transformer.hidden)]
        sizes += [("intermediate", layer.mlp.intermediate) for layer in self.transformer.layers]
        sizes += [("head_dim", own.head_dim) for own in self.transformer.attentions.values()]
        sizes += [("hidden_size_per_layer_input", self.transformer.per_layer_width)]
        for name, value in sizes:
            if value % 8:
                raise InputError(
                    f"The tvm compiler needs sizes that are multiples of 8, and this model's "
                    f"{name} is {value}. Use the mlc compiler."
                )
        for mixer in self.transformer.recurrents.values():
            if isinstance(mixer, GatedDelta) and (
                mixer.key_dim % 16 or mixer.value_dim % 16 or mixer.key_dim > _WIDEST_DELTA_KEY
            ):
                raise InputError(
                    "The tvm compiler needs linear heads in multiples of 16, with keys of at most "
                    f"{_WIDEST_DELTA_KEY}, and this model's have keys of {mixer.key_dim} and "
                    f"values of {mixer.value_dim}. Use another model."
                )

    def format_of(self, param: Param) -> Format:
        return format_of(param, self.quantization, self.bits)

    @property
    def stored(self) -> list[Stored]:
        return stored_tensors(self.transformer, self.quantization, self.bits)

    @property
    def weight_bytes(self) -> int:
        """What the weights take once they are loaded, or a bound while their widths are open."""
        if self.budget and not self.bits:
            return self.budget
        return sum(tensor.loaded_bytes for tensor in self.stored)

    @property
    def of_tower(self) -> "Design":
        """The image tower's own design. It is never quantized, which it would take badly."""
        assert self.tower
        floats = "q0f32" if "f32" in self.quantization else "q0f16"
        return Design(self.tower, floats, Limits(self.tower.context, self.tower.context), 0)

    @property
    def step_tokens(self) -> int:
        """The most tokens that a library takes in a step."""
        return max(self.limits.prefill_chunk, _POOLED_STEP if self.pooling else MAX_BATCH)

    @property
    def pools_windows(self) -> bool:
        """Whether the engine keeps only a window of some layer's keys."""
        return not self.pooling and any(map(self.window, self.transformer.attentions.values()))

    def window(self, attention: Attention) -> int | None:
        """A layer's sliding window, unless the context ends inside it."""
        window = attention.window
        return window if window and window < self.limits.context else None


def own_design(
    config: dict[str, Any], quantization: str, overrides: dict[str, int], active: int | None
) -> Design:
    """The design that config.json alone gives, which has no tower and no pooling."""
    transformer = families.describe(config)
    limits = transformer.limits(
        overrides.get("context_window_size"), overrides.get("prefill_chunk_size")
    )
    return Design(transformer, quantization, limits, active or transformer.vocab_size)
