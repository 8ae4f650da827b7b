"""A decoder's layers around the KV cache, and its logits."""

from functools import partial

from modelkiln.backends.native.graph import operators
from modelkiln.backends.native.graph.layers import Layers
from modelkiln.backends.native.ops.attention import IMAGE
from modelkiln.families.layer import Role
from modelkiln.tir import Expr, relax


class DecoderLayers(Layers):
    def _layers(self, x: Expr, cache: Expr, *, is_image: bool = False) -> Expr:
        transformer = self.transformer
        positions, learned = None, []
        if "positions" in transformer.parts or not transformer.has_fused_rope:
            asking = relax.call_pure_packed(
                "vm.builtin.attention_kv_cache_get_query_positions",
                cache,
                ty_args=relax.TensorType((x.ty.shape[0],), "int32"),
            )
            positions = self.builder.emit(asking)
        if "positions" in transformer.parts:
            learned.append(self._lookup("positions", positions))
        state = self._apply(operators.widen, x, *learned, scale=transformer.embedding_scale)
        return self._blocks(
            state, positions, partial(self._attend, cache, IMAGE if is_image else 1)
        )

    def _attend(self, cache: Expr, mark: float, qkv: Expr, layer: int) -> Expr:
        attention, tokens = self.transformer.layers[layer].attention, qkv.ty.shape[0]
        slides = self.design.window(self.transformer.layers[layer])
        scale = attention.score_scale(layer) * (-mark if slides else mark)  # see ops/attention
        fused = self._reshape(
            qkv, (tokens, attention.heads + 2 * attention.kv_heads, attention.head_dim)
        )
        mixed = relax.call_dps_packed(
            "vm.builtin.attention_kv_cache_attention_with_fused_qkv",
            [cache, relax.prim_value(layer), relax.prim_value(scale), fused],
            relax.TensorType((tokens, attention.heads, attention.head_dim), self.dtype),
        )
        return self._reshape(self.builder.emit(mixed), (tokens, attention.query_width))

    def _logits(self, states: Expr) -> Expr:
        role: Role = "head" if "head" in self.transformer.parts else "embed"
        logits = self._linear(role, None, self._norm("final_norm", None, states), "float32")
        limit = self.transformer.logit_cap
        return self._apply(operators.cap, logits, limit=limit) if limit else logits
