"""One layer of a model: its attention, its MLP, and the modules that hold their weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from modelkiln.errors import InputError
from modelkiln.families.rope import Rope

Role = Literal[
    "embed",
    "patches",
    "positions",
    "token_types",
    "embed_norm",
    "attention_norm",
    "qkv",
    "query",
    "key",
    "value",
    "query_norm",
    "key_norm",
    "out",
    "attention_post_norm",
    "mlp_norm",
    "router",
    "up",
    "down",
    "mlp_post_norm",
    "final_norm",
    "head",
    "pooler",
    "classifier",
    "projector_norm",
    "projector",
]
SPLIT: tuple[Role, ...] = ("query", "key", "value")
"""The roles that some families store in place of `qkv`."""
Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Part:
    """A module's name in MLC, with `{}` for the layer, and the source modules that it stacks."""

    name: str
    sources: tuple[str, ...] = ()
    bias: bool = False
    transposed: bool = False
    """The source stores (inputs, outputs), as GPT-2's Conv1D does."""
    by_head: bool = False
    """The source keeps each head's query, key and value rows together."""
    plus_one: bool = False
    """The source stores a norm's weights less one."""
    wide: bool = False
    """mlc-llm gives this layer float32 output, which decides how it is stored."""
    fused: str | None = None
    """The name of the tensor in which transformers stacks experts. `sources` have `{expert}`."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    scale: float | None = None
    """The factor on the scores. None is 1 / sqrt(head_dim)."""
    scale_by_layer: bool = False
    window: int | None = None
    """How many tokens a query sees, its own among them."""
    cap: float | None = None
    """A soft limit on the scores."""
    mask: Literal["causal", "bidirectional", "bidirectional in images"] = "causal"

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(
                f"config.json has {self.heads} attention heads, which is no multiple of its "
                f"{self.kv_heads} key-value heads. Check the file."
            )

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    def score_scale(self, layer: int) -> float:
        scale = self.scale or 1 / math.sqrt(self.head_dim)
        return scale / (layer + 1) if self.scale_by_layer else scale


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int
    """How many experts each token goes to."""
    renormalized: bool
    """Whether the chosen experts' weights are scaled to add up to 1."""

    def __post_init__(self) -> None:
        if self.chosen > self.count:
            raise InputError(
                f"config.json sends each token to {self.chosen} of {self.count} experts. Check it."
            )


@dataclass(frozen=True, kw_only=True)
class Mlp:
    intermediate: int
    """The width of the MLP, or of each expert."""
    activation: Activation
    gated: bool = True
    experts: Experts | None = None
    headroom: int = 1
    """A power of two by which a library divides the input of `down`, so that it fits float16."""

    @property
    def copies(self) -> int:
        """How many MLPs a token goes through."""
        return self.experts.chosen if self.experts else 1


@dataclass(frozen=True)
class Layer:
    attention: Attention
    mlp: Mlp
    parts: Mapping[Role, Part]
    """Its norms and matrices, in the order in which they are stored."""
    parallel_residual: bool = False
    post_norm: bool = False
    """Whether the norms follow their blocks and act on the residual stream itself, as in BERT."""
    residual_scale: float = 1.0
    """The factor on the outputs of `out` and `down`, on their way to the residual stream."""
