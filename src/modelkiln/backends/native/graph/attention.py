"""A layer's attention, from its normed input to what `out` reads, wherever its keys are kept."""

from collections.abc import Collection

import numpy as np

from modelkiln.backends.native.graph import operators
from modelkiln.backends.native.graph.layers import Layers, OfLayer
from modelkiln.backends.native.ops import qk_norm_rope
from modelkiln.families.layer import SPLIT, Attention
from modelkiln.tir import Expr, relax


class AttentionLayers(Layers):
    def _attending(
        self, positions: Expr, attend: OfLayer, rotated: Collection[int] = ()
    ) -> OfLayer:
        """The mixer of the layers that attend.

        `attend` takes fused queries, keys and values, and itself applies the RoPE of the `rotated`.
        """
        fused: dict[int, Expr] = {}

        def mix(x: Expr, layer: int) -> Expr:
            attention, parts = (
                self.transformer.attentions[layer],
                self.transformer.layers[layer].parts,
            )
            made = [self._linear(role, layer, x) for role in ("qkv", *SPLIT) if role in parts]
            if attention.keys_from is not None:
                made.append(fused[attention.keys_from])
            elif "key" in parts and "value" not in parts:  # the values are the keys, unnormed
                made.append(made[-1])
            is_ready = self.transformer.has_fused_rope and (layer in rotated or not attention.rope)
            fused[layer] = made[0] if is_ready else self._qk_norm_rope(layer, made, positions)
            mixed = attend(fused[layer], layer)
            if not attention.gate:
                return mixed
            by_column = attention.gate == "columns"
            gates = made[0] if by_column else self._linear("head_gate", layer, x)
            options = {"width": attention.head_dim, "by_column": by_column}
            return self._apply(operators.gate_heads, mixed, gates, **options)

        return mix

    def _qk_norm_rope(self, layer: int, parts: list[Expr], positions: Expr) -> Expr:
        """Queries, keys and values in one tensor, as a cache takes them."""
        attention, context = self.transformer.attentions[layer], self.design.limits.context
        angles, gain = attention.rope.table(context) if attention.rope else ([], 1.0)
        gains = [*self._tensors("query_norm", layer), *self._tensors("key_norm", layer)]
        kind = qk_norm_rope.QkNormRope(
            (attention.heads, attention.kv_heads, attention.kv_heads),
            attention.head_dim,
            self.dtype,
            fused=len(parts) == 1,
            epsilon=self.transformer.norm_epsilon if gains else None,
            pairs=len(angles),
            gain=gain,
            gated=attention.gate == "columns",
            value_norm=attention.value_norm,
            query_growth=attention.query_growth,
            shares_keys=attention.keys_from is not None,
        )
        arguments = [*parts, *gains, positions, relax.const(np.array(angles or [0], "float32"))]
        fused = (parts[0].ty.shape[0], attention.query_width + 2 * attention.key_width)
        result = (fused, self.dtype)
        return self._call("heads_kernel", qk_norm_rope.kernel, kind, arguments, result)[0]

    def _scoring(self, layer: int) -> Attention:
        """What a kernel of a layer's own needs of its attention. Like layers then share one."""
        own = self.transformer.attentions[layer]
        return Attention(
            heads=own.heads,
            kv_heads=own.kv_heads,
            head_dim=own.head_dim,
            rope=None,
            scale=own.score_scale(layer),
            window=self.design.window(own),
            cap=own.cap,
            mask=own.mask,
        )
