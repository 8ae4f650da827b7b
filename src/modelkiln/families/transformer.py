"""One model, described by data. The converter, the compiler and the checks all read it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from modelkiln.errors import InputError
from modelkiln.families.config import Config
from modelkiln.families.layer import TABLES, Attention, Layer, Part, Recurrent, Role, Shapes
from modelkiln.targets import ModelTask

MAX_BATCH = 128
_BEFORE_LAYERS = (*TABLES, "patches", "embed_norm", "per_layer_projection", "per_layer_norm")
PER_LAYER_HEADROOM = 16
"""A library divides what a layer's own embedding meets by this, so that it fits float16."""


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
    experts: int = 0
    """The number of experts whose matrices it stacks, or 0."""

    @property
    def name(self) -> str:
        return self.module if self.part.is_tensor else f"{self.module}.{self.kind}"

    @property
    def place(self) -> str:
        """Its layer and role, as in `3.qkv`, or only its role if it lies outside the layers."""
        return self.role if self.layer is None else f"{self.layer}.{self.role}"

    @property
    def fused(self) -> str | None:
        """The name of the tensor in which transformers stacks the experts, if it is theirs."""
        return self.part.fused and self.part.fused.format(self.layer)

    @property
    def loaded(self) -> Mapping[str, int]:
        """Its `sources`, as transformers has them once they are loaded."""
        return {self.fused: self.shape[0]} if self.fused else self.sources


@dataclass(frozen=True)
class Limits:
    context: int
    prefill_chunk: int

    def __post_init__(self) -> None:
        if self.prefill_chunk > self.context:
            raise InputError(
                f"prefill_chunk_size {self.prefill_chunk} is more than the context of "
                f"{self.context}. Lower it."
            )


@dataclass(frozen=True, kw_only=True)
class Transformer:
    model_type: str
    task: ModelTask = "chat"
    vocab_size: int
    hidden: int
    layers: tuple[Layer, ...]
    context: int
    context_cap: str | None = None
    """Why the context may not be raised, if it may not."""
    position_offset: int = 0
    """The row of the learned positions that a sequence's first token gets."""
    token_types: int = 0
    """How many kinds of segment have a learned embedding."""
    norm: Literal["rms", "layer"] = "rms"
    norm_epsilon: float
    embedding_scale: float = 1.0
    per_layer_width: int = 0
    """The width of the further embedding that each layer gets of a token, as in Gemma 4."""
    logit_scale: float = 1.0
    """The factor on the logits, before any cap."""
    logit_cap: float | None = None
    parts: Mapping[Role, Part]
    """The modules outside the layers. Without a head, the embedding is the output layer too."""
    mlc_config: Mapping[str, Any] = field(default_factory=dict)
    """`model_config` in mlc-chat-config.json, less the limits."""
    default_chunk: int = 8192
    """The most tokens that mlc-llm prefills at once in this family, unless it is told."""
    only_ours: str | None = None
    """What the model has that mlc-llm's model of its type lacks, if anything."""
    left_out: tuple[str, ...] = ()
    """The towers and heads of the checkpoint that this model goes without."""
    unused: tuple[str, ...] = ()
    """Further modules that a checkpoint may have, and that give its text nothing."""

    def __post_init__(self) -> None:
        if not self.attentions:
            raise InputError("config.json gives no layer attention. Check its layer_types.")

    @property
    def attentions(self) -> dict[int, Attention]:
        """The mixers that attend, by their layers' numbers."""
        return {n: m for n, own in enumerate(self.layers) if isinstance(m := own.mixer, Attention)}

    @property
    def recurrents(self) -> dict[int, Recurrent]:
        """The mixers that keep a state, by their layers' numbers."""
        return {n: m for n, own in enumerate(self.layers) if isinstance(m := own.mixer, Recurrent)}

    @property
    def input_width(self) -> int:
        """The columns of a token's embeddings: the first layer's input, and then each layer's."""
        return self.hidden + len(self.layers) * self.per_layer_width

    def limits(self, context: int | None = None, prefill_chunk: int | None = None) -> Limits:
        if context == -1 and "sliding_window_size" in self.mlc_config:
            context = None  # mlc-llm's own window slides for ever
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
        if self.task != "chat":  # such a model takes each input in one step
            return Limits(context, context)
        return Limits(context, prefill_chunk or min(context, self.default_chunk))

    def params(self) -> list[Param]:
        """Every parameter, in the order that a forward pass meets them."""
        inputs = [role for role in self.parts if role in _BEFORE_LAYERS]
        modules = [self._outer(role) for role in inputs]
        for number, layer in enumerate(self.layers):
            modules += [self._inner(role, number) for role in layer.parts]
        modules += [self._outer(role) for role in self.parts if role not in inputs]
        return [param for params in modules for param in params]

    def used_weights(self, param: Param) -> int:
        """How many of a parameter's weights one token is multiplied by."""
        copies = self.layers[param.layer or 0].mlp.copies if param.experts else 1
        return math.prod(param.shape) // (param.experts or 1) * copies

    def output_scale(self, role: Role, layer: int | None) -> float:
        """A library's factor on a matrix's result."""
        if role == "per_layer_projection":  # which reads the embeddings before they are scaled
            return self.embedding_scale / math.sqrt(self.hidden)
        if role in ("per_layer_gate", "per_layer_out"):
            return PER_LAYER_HEADROOM
        if layer is None:
            return self.logit_scale
        residual, headroom = self.layers[layer].residual_scale, self.layers[layer].mlp.headroom
        return {"out": residual, "up": 1 / headroom, "down": residual * headroom}.get(role, 1.0)

    @property
    def has_experts(self) -> bool:
        return any(layer.mlp.experts for layer in self.layers)

    @property
    def has_fused_rope(self) -> bool:
        """Whether one matrix makes each layer's heads, with no norm and the same rope for all."""
        rope, parts = next(iter(self.attentions.values())).rope, [own.parts for own in self.layers]
        return all(
            attention.rope == rope
            and not attention.query_growth
            and "qkv" in parts[number]
            and "query_norm" not in parts[number]
            for number, attention in self.attentions.items()
        )

    @property
    def largest_layer(self) -> int:
        """The most weights that one layer has."""
        return max(
            sum(math.prod(p.shape) for role in layer.parts for p in self._inner(role, number))
            for number, layer in enumerate(self.layers)
        )

    def _outer_shapes(self) -> dict[Role, tuple[int, ...]]:
        """The shape of each part that may lie outside the layers, but the stream's norms."""
        every_layers = self.input_width - self.hidden
        rows: dict[Role, int] = {
            "embed": self.vocab_size,
            "positions": self.position_offset + self.context,
            "token_types": self.token_types,
            "per_layer_projection": every_layers,
            "head": self.vocab_size,
            "pooler": self.hidden,
            "classifier": 1,
        }
        return {
            **{role: (count, self.hidden) for role, count in rows.items()},
            "per_layer_embed": (self.vocab_size, every_layers),
            "per_layer_norm": (self.per_layer_width,),
        }

    def _outer(self, role: Role) -> Iterator[Param]:
        rows, *columns = self._outer_shapes().get(role, (self.hidden,))
        return _params(self.parts[role], role, None, [rows], *columns)

    def _inner(self, role: Role, number: int) -> Iterator[Param]:
        layer = self.layers[number]
        mlp, experts = layer.mlp, layer.mlp.experts.count if layer.mlp.experts else 0
        matrices: Shapes = {
            **layer.mixer.shapes(self.hidden),
            "router": ([experts], self.hidden),
            "out": ([self.hidden], layer.mixer.width),
            "per_layer_gate": ([self.per_layer_width], self.hidden),
            "per_layer_out": ([self.hidden], self.per_layer_width),
            "layer_scale": ([1],),
            "up": ([mlp.intermediate] * (1 + mlp.gated), self.hidden),
            "down": ([self.hidden], mlp.intermediate),
        }
        part, sizes = layer.parts[role], matrices.get(role, ([self.hidden],))
        return _params(part, role, number, *sizes, experts=experts if part.fused else 0)


def _params(
    part: Part, role: Role, layer: int | None, rows: list[int], *columns: int, experts: int = 0
) -> Iterator[Param]:
    """A module's weight and bias. `rows` are those of each source module that it may stack."""
    names, copies = part.sources or (part.name,), experts or 1
    modules = [name.format(layer, expert=n) for n in range(copies) for name in names]
    counts = (rows if len(names) > 1 else [sum(rows)]) * copies

    def sources(kind: str) -> dict[str, int]:
        ending = "" if part.is_tensor else f".{kind}"
        return {name + ending: n for name, n in zip(modules, counts, strict=True)}

    name, shape = part.name.format(layer), (sum(counts), *columns)
    weight = Param(name, "weight", role, layer, shape, sources("weight"), part, experts)
    yield weight
    if part.bias:
        yield replace(weight, kind="bias", shape=shape[:1], sources=sources("bias"))


class Family(Protocol):
    """A module that describes one architecture."""

    REVISION: int
    """Raised when the same source would give other files. Only this family is then rebuilt."""

    @property
    def CONFIG(self) -> type[Config]:  # noqa: N802
        """The class that reads the family's config.json."""

    def describe(self, raw: Mapping[str, Any]) -> Transformer: ...
