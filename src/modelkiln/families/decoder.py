"""One decoder, described by data. The converter, the compiler and the checks all read it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from modelkiln.errors import InputError
from modelkiln.families.rope import Rope

Role = Literal[
    "embed",
    "positions",
    "attention_norm",
    "qkv",
    "out",
    "attention_post_norm",
    "mlp_norm",
    "up",
    "down",
    "mlp_post_norm",
    "final_norm",
    "head",
]
Activation = Literal["silu", "gelu", "gelu_tanh"]
MAX_BATCH = 128
MAX_DEFAULT_CHUNK = 8192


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


@dataclass(frozen=True)
class Param:
    """A weight or a bias of the converted model, before quantization."""

    module: str
    kind: Literal["weight", "bias"]
    role: Role
    layer: int | None
    shape: tuple[int, ...]
    sources: Mapping[str, int]
    """The source tensors, and how many rows each gives."""
    part: Part

    @property
    def name(self) -> str:
        return f"{self.module}.{self.kind}"


@dataclass(frozen=True)
class Limits:
    context: int
    prefill_chunk: int


@dataclass(frozen=True, kw_only=True)
class Decoder:
    model_type: str
    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    context_cap: str | None = None
    """Why the context may not be raised, if it may not."""
    rope: Rope | None
    norm: Literal["rms", "layer"] = "rms"
    norm_epsilon: float
    activation: Activation
    gated: bool = True
    parallel_residual: bool = False
    attention_scale: float | None = None
    scale_by_layer: bool = False
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    parts: Mapping[Role, Part]
    """Without a head, the embedding is the output layer too."""
    optional_prefix: str = ""
    """What some checkpoints put before every source name."""
    mlc_config: Mapping[str, Any] = field(default_factory=dict)
    """`model_config` in mlc-chat-config.json, less the limits."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(
                f"config.json has {self.heads} attention heads, which is no multiple of its "
                f"{self.kv_heads} key-value heads. Check the file."
            )

    def score_scale(self, layer: int) -> float:
        scale = self.attention_scale or 1 / math.sqrt(self.head_dim)
        return scale / (layer + 1) if self.scale_by_layer else scale

    def limits(self, context: int | None = None, prefill_chunk: int | None = None) -> Limits:
        if context == -1:
            raise InputError(
                "context_window_size -1 needs a sliding window, which this architecture lacks. "
                "Give a positive size."
            )
        if context and context > self.context and self.context_cap:
            raise InputError(
                f"A context of {context} is more than this model's {self.context}: "
                f"{self.context_cap}. Lower context_window_size or max_total_length."
            )
        context = context or self.context
        if prefill_chunk and prefill_chunk > context:
            raise InputError(
                f"prefill_chunk_size {prefill_chunk} is more than the context of {context}. "
                "Lower it."
            )
        return Limits(context, prefill_chunk or min(context, MAX_DEFAULT_CHUNK))

    def params(self) -> list[Param]:
        """Every parameter, in the order that a forward pass meets them."""
        once = [role for role, part in self.parts.items() if "{}" not in part.name]
        each = [role for role in self.parts if role not in once]
        first = [role for role in once if role in ("embed", "positions")]
        places: list[tuple[Role, int | None]] = [(role, None) for role in first]
        places += [(role, layer) for layer in range(self.layers) for role in each]
        places += [(role, None) for role in once if role not in first]
        return [param for role, layer in places for param in self._params(role, layer)]

    def _params(self, role: Role, layer: int | None) -> Iterator[Param]:
        part = self.parts[role]
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        rows, *columns = {
            "embed": ([self.vocab_size], self.hidden),
            "positions": ([self.context], self.hidden),
            "qkv": ([queries, keys, keys], self.hidden),
            "out": ([self.hidden], queries),
            "up": ([self.intermediate] * (1 + self.gated), self.hidden),
            "down": ([self.hidden], self.intermediate),
            "head": ([self.vocab_size], self.hidden),
        }.get(role, ([self.hidden],))
        modules = [name.format(layer) for name in part.sources or (part.name,)]
        counts = rows if len(modules) > 1 else [sum(rows)]

        def sources(kind: str) -> dict[str, int]:
            return {f"{name}.{kind}": n for name, n in zip(modules, counts, strict=True)}

        shape = (sum(rows), *columns)
        weight = Param(
            part.name.format(layer), "weight", role, layer, shape, sources("weight"), part
        )
        yield weight
        if part.bias:
            yield replace(weight, kind="bias", shape=shape[:1], sources=sources("bias"))


Family = Callable[[Mapping[str, Any]], Decoder]
