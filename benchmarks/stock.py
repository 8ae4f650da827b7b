"""Our graph with TVM's own parts in the place of ours: dlight's matmuls, and TIRPagedKVCache.

python -m benchmarks.stock FOLDER TARGET OUTPUT
"""

import sys
from pathlib import Path
from typing import Any

from modelkiln.backends.native import library
from modelkiln.backends.native.graph.functions import Graph
from modelkiln.backends.native.graph.kv_cache import cached_attention
from modelkiln.backends.native.ops.activations import activate
from modelkiln.backends.native.ops.linear import Linear
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.targets import Target
from modelkiln.tir import Expr, relax, size, te, tirx
from modelkiln.weights.design import own_design

QUANTIZATION = "q4f16_1"
"""dlight's rules cannot follow the q4f16_ft layout."""


class StockGraph(Graph):
    captures = False

    def _inner(self, layer: int, x: Expr, routes: tuple[Expr, ...] = ()) -> Expr:
        mlp = self.transformer.layers[layer].mlp

        def gate(both: Expr) -> Expr:
            def value(t: Expr, i: Expr) -> Expr:
                first, second = (both[t, i + n].astype("float32") for n in (0, mlp.intermediate))
                return (activate(mlp.activation, first) * second).astype(self.dtype)

            return te.compute((both.shape[0], mlp.intermediate), value, name="gate")

        return self._apply(gate, self._linear("up", layer, x, routes=routes))

    def linear_kernel(self, layer: Linear) -> Any:
        tokens, k = size("tokens"), te.reduce_axis((0, layer.columns), "k")
        x = te.placeholder((tokens, layer.columns), "float16")
        codes, scales = map(
            te.placeholder, layer.form.shapes(layer.rows, layer.columns), ("uint32", "float16")
        )
        residual = [te.placeholder((tokens, layer.rows), "float32")] * layer.residual

        def weight(row: Expr, column: Expr) -> Expr:
            code = codes[row, column // 8] >> (column % 8 * 4).astype("uint32") & tirx.const(
                15, "uint32"
            )
            return (code.astype("float16") - tirx.const(7, "float16")) * scales[row, column // 32]

        weights = te.compute((layer.rows, layer.columns), weight, name="dequantize")
        shape = (tokens, layer.rows)
        sums = te.compute(
            shape,
            lambda t, n: te.sum(x[t, k].astype("float32") * weights[n, k].astype("float32"), k),
            name="matmul",
        )
        out = te.compute(
            shape,
            lambda t, n: sum((r[t, n] for r in residual), sums[t, n]).astype(layer.out_dtype),
            name="out",
        )
        return te.create_prim_func([x, codes, scales, *residual, out], "int64").without_attr(
            "global_symbol"
        )

    def add_cache(self) -> None:
        from tvm.relax.frontend.nn.llm.kv_cache import RopeMode, TIRPagedKVCache

        sizes = [size(f"size{n}") for n in range(5)]
        params = [relax.Var(f"shape{n}", relax.ShapeType([s])) for n, s in enumerate(sizes)]
        attention, layers = cached_attention(self.design), len(self.transformer.layers)
        width = attention.head_dim
        shapes = (layers, attention.heads, attention.kv_heads, width, width, 0, 0)
        rope = (RopeMode.NORMAL, 1, attention.rope.theta, {}, relax.prim_value(0), width)
        with self.builder.function("create_tir_paged_kv_cache", params):
            cache = TIRPagedKVCache(
                "mha",
                *sizes,
                relax.ShapeExpr([0, layers]),
                *shapes,
                *rope,
                False,
                self.dtype,
                self.target,
            )
            self.builder.emit_func_output(cache._expr)


def main(folder: str, target_name: str, output: str) -> None:
    from tvm.s_tir import dlight

    target = Target.parse(target_name)
    device = library.tvm_target(target)
    module = StockGraph(
        own_design(open_source(folder).config, QUANTIZATION, {}, None), device
    ).module()
    module = relax.transform.LegalizeOps(enable_warning=False, skip_ops=["relax.reshape"])(module)
    rules = (dlight.gpu.Matmul(), dlight.gpu.GEMV(), dlight.gpu.Reduction())
    library.export(
        library.lower(module, device, *rules), target, Path(output), load_settings().thread_count
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
