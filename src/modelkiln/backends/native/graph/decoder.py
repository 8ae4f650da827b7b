"""A decoder's layers around their caches, and its logits."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from modelkiln.backends.native.cpu import attention as cpu_attention
from modelkiln.backends.native.cpu import gated_delta, short_conv
from modelkiln.backends.native.cuda import attention as cuda_attention
from modelkiln.backends.native.cuda import recurrent as cuda_recurrent
from modelkiln.backends.native.graph import operators
from modelkiln.backends.native.graph.attention import AttentionLayers
from modelkiln.backends.native.ops import pool
from modelkiln.backends.native.ops.attention import IMAGE
from modelkiln.backends.native.ops.recurrent import Mixing
from modelkiln.families.layer import Attention, GatedDelta, Role
from modelkiln.families.transformer import PER_LAYER_HEADROOM
from modelkiln.runtime.engine.page_pool import Tables
from modelkiln.tir import Expr, relax
from modelkiln.weights.cache_layout import CacheLayout


@dataclass(frozen=True)
class Past:
    """A function's arguments that hold its sequences' earlier tokens."""

    layout: CacheLayout
    cache: Expr
    """TVM's KV cache."""
    state: Expr = None
    """A list: the recurrent layers' spans, each pool's `Tables`, and each pooled layer's pages."""


def _pooled_attention(kind: tuple[Attention, str], *, gpu: bool) -> Any:
    return (cuda_attention if gpu else cpu_attention).kernel(*kind, "pooled")


def _recurrent(kind: Mixing, *, gpu: bool) -> Any:
    if isinstance(kind.mixer, GatedDelta):
        return (cuda_recurrent.gated_delta if gpu else gated_delta.kernel)(kind)
    return (cuda_recurrent.short_conv if gpu else short_conv.kernel)(kind)


class DecoderLayers(AttentionLayers):
    def _embed(self, ids: Expr) -> Expr:
        x = self._lookup("embed", ids)
        if not self.transformer.per_layer_width:
            return x
        return self._apply(operators.join, x, self._lookup("per_layer_embed", ids))

    def _layers(self, x: Expr, past: Past, *, is_image: bool = False) -> Expr:
        transformer = self.transformer
        positions, learned, layer_inputs = None, [], None
        if "positions" in transformer.parts or not transformer.has_fused_rope or past.layout.pools:
            positions = self._positions(past.cache, x.ty.shape[0])
        if "positions" in transformer.parts:
            learned.append(self._lookup("positions", positions))
        if transformer.per_layer_width:
            x, layer_inputs = self._per_layer_inputs(x)
        state = self._apply(operators.widen, x, *learned, scale=transformer.embedding_scale)
        attend = self._attending(
            positions, partial(self._attend, past, is_image), past.layout.paged
        )

        def mix(x: Expr, layer: int) -> Expr:
            return self._recur(past, x, layer) if layer in past.layout.offsets else attend(x, layer)

        return self._blocks(state, mix, partial(self._finish_layer, layer_inputs))

    def _positions(self, cache: Expr, tokens: Expr) -> Expr:
        asking = relax.call_pure_packed(
            "vm.builtin.attention_kv_cache_get_query_positions",
            cache,
            ty_args=relax.TensorType((tokens,), "int32"),
        )
        return self.builder.emit(asking)

    def _of_state(self, past: Past, place: int, axes: int, dtype: str) -> Expr:
        kind = relax.TensorType(dtype=dtype, ndim=axes)
        arguments = "vm.builtin.tuple_getitem", past.state, relax.prim_value(place)
        return self.builder.emit(relax.call_pure_packed(*arguments, ty_args=kind))

    def _attend(self, past: Past, is_image: bool, qkv: Expr, layer: int) -> Expr:
        """A layer that shares keys gives its owner's again, which leaves that cache as it was."""
        attention, tokens = self.transformer.attentions[layer], qkv.ty.shape[0]
        owner = layer if attention.keys_from is None else attention.keys_from
        if owner in past.layout.paged:
            mixed = self._attend_paged(past, is_image, qkv, layer, owner)
        else:
            mixed = self._attend_pooled(past, is_image, qkv, layer, owner)
        return self._reshape(mixed, (tokens, attention.query_width))

    def _attend_paged(self, past: Past, is_image: bool, qkv: Expr, layer: int, owner: int) -> Expr:
        attention, tokens = self.transformer.attentions[layer], qkv.ty.shape[0]
        scale = attention.score_scale(layer) * (IMAGE if is_image else 1)  # see ops/attention
        scale *= -1 if self.design.window(attention) else 1
        fused = self._reshape(
            qkv, (tokens, attention.heads + 2 * attention.kv_heads, attention.head_dim)
        )
        place = relax.prim_value(past.layout.paged.index(owner))
        mixed = relax.call_dps_packed(
            "vm.builtin.attention_kv_cache_attention_with_fused_qkv",
            [past.cache, place, relax.prim_value(scale), fused],
            relax.TensorType((tokens, attention.heads, attention.head_dim), self.dtype),
        )
        return self.builder.emit(mixed)

    def _attend_pooled(self, past: Past, is_image: bool, qkv: Expr, layer: int, owner: int) -> Expr:
        attention, layout, count = self._scoring(layer), past.layout, len(Tables._fields)
        if is_image:
            attention = replace(attention, mask="bidirectional")
        first = bool(layout.offsets) + count * list(layout.pools).index(attention.window)
        places, query_starts, *tables = (
            self._of_state(past, first + n, 1, "int32") for n in range(count)
        )
        place = bool(layout.offsets) + count * len(layout.pools) + layout.pooled.index(owner)
        pages = self._of_state(past, place, 5, self.dtype)
        rows = qkv.ty.shape[0], attention.heads
        result = (*rows, attention.head_dim), self.dtype
        kind = pool.Append(attention.heads, attention.kv_heads, attention.head_dim, self.dtype)
        (queries,) = self._call("pool_append", pool.append, kind, [qkv, places, pages], result)
        arguments, results = [queries, query_starts, pages, *tables], [result, (rows, "float32")]
        scoring = attention, self.dtype
        return self._call("attention_pooled", _pooled_attention, scoring, arguments, *results)[0]

    def _recur(self, past: Past, x: Expr, layer: int) -> Expr:
        mixer, bias = self.transformer.recurrents[layer], self._tensors("conv", layer, "bias")
        is_delta = isinstance(mixer, GatedDelta)
        matrices: tuple[Role, ...] = ("qkv", "decay", "beta", "gate") if is_delta else ("conv_in",)
        vectors: tuple[Role, ...] = ("conv", "decay_rate", "decay_bias", "gate_norm")
        arguments = [self._linear(role, layer, x) for role in matrices]
        shape = arguments[0].ty.shape[0], mixer.width
        arguments += [tensor for role in vectors for tensor in self._tensors(role, layer)]
        offset = relax.const([past.layout.offsets[layer]], "int64")
        arguments += [*bias, self._of_state(past, 0, 2, "int64"), offset]
        results = [(shape, self.dtype), *([(shape, "float32")] if is_delta and self.gpu else [])]
        kind = Mixing(mixer, self.dtype, self.transformer.norm_epsilon, bool(bias))
        name = "gated_delta" if is_delta else "short_conv"
        return self._call(name, _recurrent, kind, arguments, *results)[0]

    def _per_layer_inputs(self, embeddings: Expr) -> tuple[Expr, Expr]:
        """The first layer's input, and what each layer gets of the tokens beside the stream."""
        transformer = self.transformer
        x = self._apply(operators.first_columns, embeddings, count=transformer.hidden)
        projected = self._linear("per_layer_projection", None, x, "float32")
        squares = self._apply(operators.group_squares, projected, width=transformer.per_layer_width)
        arguments = projected, squares, *self._tensors("per_layer_norm", None), embeddings
        epsilon = transformer.norm_epsilon
        return x, self._apply(operators.per_layer_inputs, *arguments, epsilon=epsilon)

    def _finish_layer(self, layer_inputs: Expr, state: Expr, layer: int) -> Expr:
        """Adds a layer's own embedding to the stream and scales it, in the models that do."""
        if layer_inputs is not None:
            x = self._apply(operators.cast, state, dtype=self.dtype, scale=1 / PER_LAYER_HEADROOM)
            gates = self._linear("per_layer_gate", layer, x, "float32")
            number = relax.const([layer], "int64")
            activation = self.transformer.layers[layer].mlp.activation
            x = self._apply(
                operators.gate_layer_input, gates, layer_inputs, number, activation=activation
            )
            state = self._add(state, "per_layer_out", "per_layer_post_norm", layer, x)
        factor = self._tensors("layer_scale", layer)
        return self._apply(operators.rescale, state, *factor) if factor else state

    def _logits(self, states: Expr) -> Expr:
        role: Role = "head" if "head" in self.transformer.parts else "embed"
        logits = self._linear(role, None, self._norm("final_norm", None, states), "float32")
        limit = self.transformer.logit_cap
        return self._apply(operators.cap, logits, limit=limit) if limit else logits
