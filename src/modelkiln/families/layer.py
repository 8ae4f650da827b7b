"""One layer of a model: its mixer, its MLP, and the modules that hold their weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from modelkiln.errors import InputError
from modelkiln.families.rope import Rope

Role = Literal[
    "embed",
    "patches",
    "positions",
    "token_types",
    "embed_norm",
    "per_layer_embed",
    "per_layer_projection",
    "per_layer_norm",
    "attention_norm",
    "qkv",
    "query",
    "key",
    "value",
    "query_norm",
    "key_norm",
    "head_gate",
    "conv_in",
    "conv",
    "gate",
    "decay",
    "beta",
    "decay_rate",
    "decay_bias",
    "gate_norm",
    "out",
    "attention_post_norm",
    "mlp_norm",
    "router",
    "up",
    "down",
    "mlp_post_norm",
    "per_layer_gate",
    "per_layer_out",
    "per_layer_post_norm",
    "layer_scale",
    "final_norm",
    "head",
    "pooler",
    "classifier",
    "projector_norm",
    "projector",
]
SPLIT: tuple[Role, ...] = ("query", "key", "value")
"""The roles that some families store in place of `qkv`."""
BY_HEAD: tuple[Role, ...] = ("head_gate", "decay", "beta")
"""The matrices that have only a row for each head."""
TABLES: tuple[Role, ...] = ("embed", "positions", "token_types", "per_layer_embed")
"""The matrices in which each token looks up a row."""
Activation = Literal["silu", "gelu", "gelu_tanh"]
Shapes = dict[Role, tuple[Any, ...]]
"""For each role, the rows of each source module that it may stack, and then its other sizes."""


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
    adds_exactly: bool = False
    """The one is added in float32. Otherwise the sum is rounded to the source's dtype."""
    is_tensor: bool = False
    """`name` and `sources` are those of tensors, which no module's `.weight` follows."""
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
    gate: Literal["columns", "heads"] | None = None
    """A sigmoid on the output. That of each column has its rows after each head's queries."""
    value_norm: bool = False
    """Whether values have an RMS norm, which has no gains."""
    keys_from: int | None = None
    """The earlier layer whose keys and values this one attends to, in place of its own."""
    query_growth: tuple[float, int] | None = None
    """Llama 4's (beta, period): queries are multiplied by 1 + beta ln(1 + position // period)."""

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

    @property
    def width(self) -> int:
        """The columns of the output, which `out` reads."""
        return self.query_width

    @property
    def passes_rotation(self) -> bool:
        """Whether rotating each head's values rotates its output alike."""
        return not self.value_norm and self.gate != "columns"

    def shapes(self, hidden: int) -> Shapes:
        queries = self.query_width * (2 if self.gate == "columns" else 1)
        return {
            "qkv": ([queries, self.key_width, self.key_width], hidden),
            "query": ([queries], hidden),
            "key": ([self.key_width], hidden),
            "value": ([self.key_width], hidden),
            "query_norm": ([self.head_dim],),
            "key_norm": ([self.head_dim],),
            "head_gate": ([self.heads], hidden),
        }

    def score_scale(self, layer: int) -> float:
        scale = self.scale or 1 / math.sqrt(self.head_dim)
        return scale / (layer + 1) if self.scale_by_layer else scale


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    """LFM2's gated convolution. `conv_in` gives B, C and x, and the output is C * conv(B * x)."""

    width: int
    taps: int

    @property
    def inputs(self) -> int:
        """The values of one token that later ones read."""
        return 3 * self.width

    def shapes(self, hidden: int) -> Shapes:
        return {"conv_in": ([self.inputs], hidden), "conv": ([self.width], 1, self.taps)}


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    """Linear attention by the gated delta rule (Yang et al., 2024), after a short convolution.

    Each value head keeps a matrix S from keys to values. A token, with its query and key normed,
    makes it `decay * S + beta * outer(k, v - decay * k @ S)`, and its output is `q @ S`.
    """

    key_heads: int
    heads: int
    """The value heads. Neighbours share a key head."""
    key_dim: int
    value_dim: int
    taps: int

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise InputError(
                f"config.json has {self.heads} linear value heads, which is no multiple of its "
                f"{self.key_heads} linear key heads. Check the file."
            )

    @property
    def width(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        """The convolution's columns: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.width

    @property
    def inputs(self) -> int:
        """The values of one token that decide the state: the channels, `decay` and `beta`."""
        return self.channels + 2 * self.heads

    def shapes(self, hidden: int) -> Shapes:
        return {
            "qkv": ([self.channels], hidden),
            "gate": ([self.width], hidden),
            "decay": ([self.heads], hidden),
            "beta": ([self.heads], hidden),
            "conv": ([self.channels], 1, self.taps),
            "decay_rate": ([self.heads],),
            "decay_bias": ([self.heads],),
            "gate_norm": ([self.value_dim],),
        }


Recurrent = ShortConv | GatedDelta
"""The mixers that keep a state of one size, in place of keys and values."""
Mixer = Attention | Recurrent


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
    mixer: Mixer
    mlp: Mlp
    parts: Mapping[Role, Part]
    """Its norms and matrices, in the order in which they are stored."""
    parallel_residual: bool = False
    post_norm: bool = False
    """Whether the norms follow their blocks and act on the residual stream itself, as in BERT."""
    residual_scale: float = 1.0
    """The factor on the outputs of `out` and `down`, on their way to the residual stream."""

    @property
    def attention(self) -> Attention:
        """The mixer of a layer that is known to attend."""
        assert isinstance(self.mixer, Attention)
        return self.mixer
