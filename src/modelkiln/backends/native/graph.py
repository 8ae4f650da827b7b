"""The decoder as Relax functions, under the names and signatures that MLC's engine calls."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from modelkiln.backends import memory
from modelkiln.backends.native import experts, heads, linear_cpu, linear_cuda, operators, sampling
from modelkiln.backends.native.cache import add_cache_creator, cached_attention, turns_in_cache
from modelkiln.backends.native.linear import Linear
from modelkiln.families.decoder import MAX_BATCH
from modelkiln.families.layer import SPLIT, Experts, Role
from modelkiln.weights.design import Design
from modelkiln.weights.formats import format_of, main_format, stored_tensors
from modelkiln.weights.ir import Expr, relax, size


def tensor(name: str, shape: tuple[Expr, ...], dtype: str) -> Expr:
    return relax.Var(name, relax.TensorType(shape, dtype))


class Graph:
    def __init__(self, design: Design, target: Any) -> None:
        self.design = design
        self.decoder = design.decoder
        self.target = target
        self.gpu = target.kind.name == "cuda"
        self.dtype = main_format(design.quantization).dtype
        self.builder = relax.BlockBuilder()
        self.stored = stored_tensors(self.decoder, design.quantization)
        self._slots = {stored.name: slot for slot, stored in enumerate(self.stored)}
        self._params = {(p.role, p.layer, p.kind): p for p in self.decoder.params()}
        self._kernels: dict[object, Expr] = {}
        self._weights: Expr = None

    def module(self) -> Any:
        vocab, hidden, chunk = (
            self.decoder.vocab_size,
            self.decoder.hidden,
            self.design.limits.prefill_chunk,
        )
        with self.target:
            self._add_embed()
            self._add_steps()
            batch = size("batch")
            self._function(
                "softmax_with_temperature",
                [
                    tensor("logits", (batch, 1, vocab), "float32"),
                    tensor("temperature", (batch,), "float32"),
                ],
                lambda *a: self._apply(operators.softmax, *a, active=self.design.active_vocab_size),
            )
            self.add_cache()
            sampling.add_logit_editors(self.builder, vocab, gpu=self.gpu)
            if self.gpu:
                sampling.add_gpu_sampler(self.builder, vocab)
        with self.builder.function("alloc_embedding_tensor", []):
            shape = relax.ShapeExpr([max(chunk, MAX_BATCH), hidden])
            self.builder.emit_func_output(relax.op.builtin.alloc_tensor(shape, self.dtype, 0))
        with self.builder.function("_metadata", []):
            self.builder.emit_func_output(relax.StringImm(json.dumps(self._metadata())))
        return self.builder.finalize()

    def add_cache(self) -> None:
        add_cache_creator(self.builder, self.design, self.dtype, self.target)

    def linear_kernel(self, layer: Linear) -> Any:
        return (linear_cuda if self.gpu else linear_cpu).kernel(layer)

    def _metadata(self) -> dict[str, object]:
        decoder, limits = self.decoder, self.design.limits
        attention = cached_attention(self.design)
        return {
            "model_type": decoder.model_type,
            "quantization": self.design.quantization,
            "context_window_size": limits.context,
            "prefill_chunk_size": limits.prefill_chunk,
            "sliding_window_size": -1,
            "attention_sink_size": -1,
            "max_batch_size": MAX_BATCH,
            "tensor_parallel_shards": 1,
            "pipeline_parallel_stages": 1,
            "kv_state_kind": "kv_cache",
            "active_vocab_size": self.design.active_vocab_size,
            "kv_cache": {
                "num_hidden_layers": len(decoder.layers),
                "num_attention_heads": attention.heads,
                "num_key_value_heads": attention.kv_heads,
                "head_dim": attention.head_dim,
            },
            "params": [
                {
                    "name": s.name,
                    "dtype": s.dtype,
                    "shape": s.shape,
                    "preprocs": [],
                    "pipeline_stages": [0],
                }
                for s in self.stored
            ],
            "memory_usage": {"batch_prefill": memory.scratch(decoder, self.dtype, limits)},
        }

    def _function(
        self,
        name: str,
        params: list[Expr],
        body: Callable[..., Expr],
        *,
        weights: bool = False,
        private: bool = False,
    ) -> Expr:
        """Memory is planned for the largest chunk and batch, so that every call reuses it."""
        bounds = {"tokens": max(self.design.limits.prefill_chunk, MAX_BATCH), "batch": MAX_BATCH}
        attrs = {
            "tir_var_upper_bound": bounds,
            "relax.memory_plan_dynamic_func_output": not private,
        }
        self._weights = relax.Var("params", relax.AnyType())
        with self.builder.function(
            name, params + [self._weights] * weights, attrs, private=private
        ):
            with self.builder.dataflow():
                result = self.builder.emit_output(body(*params))
            return self.builder.emit_func_output(result)

    def _add_embed(self) -> None:
        ids = tensor("ids", (size("tokens"),), "int32")
        self._function("embed", [ids], lambda ids: self._lookup("embed", ids), weights=True)

    def _add_steps(self) -> None:
        """The four steps share one copy of the layers, which keeps compiling short."""
        hidden, vocab, emit = self.decoder.hidden, self.decoder.vocab_size, self.builder.emit

        def cache() -> Expr:
            return relax.Var("cache", relax.AnyType())

        flat = tensor("x", (size("tokens"), hidden), self.dtype)
        layers = self._function("layers", [flat, cache()], self._layers, weights=True, private=True)

        def add(
            name: str,
            shape: tuple[Expr, Expr],
            out: tuple[Expr, Expr],
            pick: Expr = None,
            *more: Expr,
        ) -> None:
            def body(x: Expr, *rest: Expr) -> Expr:
                *positions, kv = rest
                count = shape[0] * shape[1]
                states = layers(self._reshape(x, (count, hidden)), kv, self._weights)
                states = self.builder.match_cast(
                    states, relax.TensorType((count, hidden), "float32")
                )
                logits = self._logits(self._apply(pick, states, *positions) if pick else states)
                return relax.Tuple([self._reshape(emit(logits), (*out, vocab)), kv])

            self._function(
                name,
                [tensor("x", (*shape, hidden), self.dtype), *more, cache()],
                body,
                weights=True,
            )

        add("prefill", (1, size("tokens")), (1, 1), operators.last_row)
        batch = size("batch")
        positions = tensor("positions", (batch,), "int32")
        add("batch_prefill", (1, size("tokens")), (1, batch), operators.take_rows, positions)
        add("decode", (1, 1), (1, 1))
        batch = size("batch")
        add("batch_decode", (batch, 1), (batch, 1))

    def _layers(self, x: Expr, cache: Expr) -> Expr:
        decoder = self.decoder
        positions, learned = None, []
        if "positions" in decoder.parts or not turns_in_cache(decoder):
            asking = relax.call_pure_packed(
                "vm.builtin.attention_kv_cache_get_query_positions",
                cache,
                ty_args=relax.TensorType((x.ty.shape[0],), "int32"),
            )
            positions = self.builder.emit(asking)
        if "positions" in decoder.parts:
            learned.append(self._lookup("positions", positions))
        state = self._apply(operators.widen, x, *learned, scale=decoder.embedding_scale)
        for number, layer in enumerate(decoder.layers):
            qkv = self._heads(number, self._norm("attention_norm", number, state), positions)
            attended = self._add(
                state, "out", "attention_post_norm", number, self._attend(qkv, cache, number)
            )
            normed = self._norm("mlp_norm", number, state if layer.parallel_residual else attended)
            if layer.mlp.experts:
                state = self._experts(number, layer.mlp.experts, attended, normed)
                continue
            inner = self._apply(
                operators.activate, self._linear("up", number, normed), mlp=layer.mlp
            )
            state = self._add(attended, "down", "mlp_post_norm", number, inner)
        return state

    def _heads(self, layer: int, x: Expr, positions: Expr) -> Expr:
        """Queries, keys and values in one tensor, as the cache takes them."""
        shape = self.decoder.layers[layer]
        roles: tuple[Role, ...] = ("qkv",) if "qkv" in shape.parts else SPLIT
        parts = [self._linear(role, layer, x) for role in roles]
        if turns_in_cache(self.decoder):
            return parts[0]
        attention, context = shape.attention, self.design.limits.context
        angles, gain = attention.rope.table(context) if attention.rope else ([], 1.0)
        gains = [*self._tensors("query_norm", layer), *self._tensors("key_norm", layer)]
        kind = heads.Heads(
            (attention.heads, attention.kv_heads, attention.kv_heads),
            attention.head_dim,
            self.dtype,
            fused=len(parts) == 1,
            epsilon=self.decoder.norm_epsilon if gains else None,
            pairs=len(angles),
            gain=gain,
        )
        arguments = [*parts, *gains, positions, relax.const(np.array(angles or [0], "float32"))]
        fused = ((x.ty.shape[0], attention.query_width + 2 * attention.key_width), self.dtype)
        return self._call(heads.kernel, kind, arguments, fused)[0]

    def _experts(self, layer: int, kind: Experts, state: Expr, x: Expr) -> Expr:
        """`state` plus the output of each token's experts."""
        choices, slots = (x.ty.shape[0], kind.chosen), (x.ty.shape[0] * kind.chosen,)
        scores = self._linear("router", layer, x, "float32")
        ids, shares = self._call(
            experts.choose, kind, [scores], (choices, "int32"), (choices, "float32")
        )
        lists = [(shape, "int32") for shape in (choices, slots, slots, (kind.count + 1,))]
        slot_of, token_of, expert_of, starts = self._call(experts.sort, kind, [ids], *lists)
        x, routes = self._apply(operators.take_rows, x, token_of), (starts, expert_of)
        x = self._linear("up", layer, x, routes=routes)
        x = self._apply(operators.activate, x, mlp=self.decoder.layers[layer].mlp)
        x = self._linear("down", layer, x, "float32", routes=routes)
        return self._apply(experts.combine, state, x, slot_of, shares, experts=kind)

    def _call(
        self, make: Callable[..., Any], kind: object, arguments: list[Expr], *results: Any
    ) -> list[Expr]:
        """`results` are shapes and dtypes. Layers of one `kind` share a kernel."""
        if (make, kind) not in self._kernels:
            name = f"{make.__module__.rpartition('.')[2]}_{make.__name__}"
            self._kernels[make, kind] = self.builder.add_func(make(kind, gpu=self.gpu), name)
        types = [relax.TensorType(*result) for result in results]
        made = self.builder.emit(relax.call_tir(self._kernels[make, kind], arguments, types))
        return [self.builder.emit(made[n]) for n in range(len(types))] if types[1:] else [made]

    def _add(self, state: Expr, role: Role, post_norm: Role, layer: int, x: Expr) -> Expr:
        """`state` plus a block's output."""
        if post_norm not in self.decoder.layers[layer].parts:
            return self._linear(role, layer, x, "float32", state)
        return self._norm(post_norm, layer, self._linear(role, layer, x, "float32"), state)

    def _attend(self, qkv: Expr, cache: Expr, layer: int) -> Expr:
        attention, tokens = self.decoder.layers[layer].attention, qkv.ty.shape[0]
        scale = attention.score_scale(layer)
        scale *= -1 if self.design.window(self.decoder.layers[layer]) else 1  # see `attention`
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
        role: Role = "head" if "head" in self.decoder.parts else "embed"
        logits = self._linear(role, None, self._norm("final_norm", None, states), "float32")
        limit = self.decoder.logit_cap
        return self._apply(operators.cap, logits, limit=limit) if limit else logits

    def _reshape(self, x: Expr, shape: tuple[Expr, ...]) -> Expr:
        return self.builder.emit(relax.op.reshape(x, shape))

    def _apply(self, operator: Callable[..., Expr], *arguments: Expr, **options: object) -> Expr:
        return self.builder.emit_te(
            lambda *a: operator(*a, **options), *arguments, primfunc_name_hint=operator.__name__
        )

    def _tensors(self, role: Role, layer: int | None, kind: Any = "weight") -> list[Expr]:
        """A parameter's stored tensors, if the model has it. The kernels check their shapes."""
        param = self._params.get((role, layer, kind))
        if param is None:
            return []
        return [
            self.builder.emit(
                relax.call_pure_packed(
                    "vm.builtin.tuple_getitem",
                    self._weights,
                    relax.prim_value(self._slots[stored.name]),
                    ty_args=relax.TensorType(stored.shape, stored.dtype),
                )
            )
            for stored in format_of(param, self.design.quantization).stored(param)
        ]

    def _lookup(self, role: Role, ids: Expr) -> Expr:
        form = format_of(self._params[role, None, "weight"], self.design.quantization)
        return self._apply(
            operators.lookup, ids, *self._tensors(role, None), form=form, width=self.decoder.hidden
        )

    def _norm(self, role: Role, layer: int | None, x: Expr, residual: Expr = None) -> Expr:
        (weight,), (bias,) = (
            self._tensors(role, layer),
            self._tensors(role, layer, "bias") or [None],
        )
        dtype = self.dtype if residual is None else "float32"
        return self._apply(
            operators.norm, x, weight, bias, residual, decoder=self.decoder, dtype=dtype
        )

    def _linear(
        self,
        role: Role,
        layer: int | None,
        x: Expr,
        dtype: str | None = None,
        residual: Expr = None,
        routes: tuple[Expr, ...] = (),
    ) -> Expr:
        param, bias = self._params[role, layer, "weight"], self._tensors(role, layer, "bias")
        rows, columns = param.shape[0] // (param.experts or 1), param.shape[1]
        kind = Linear(
            format_of(param, self.design.quantization),
            rows,
            columns,
            out_dtype=dtype or self.dtype,
            bias_dtype=str(bias[0].ty.dtype) if bias else None,
            residual=residual is not None,
            experts=param.experts,
        )
        if kind not in self._kernels:
            self._kernels[kind] = self.builder.add_func(self.linear_kernel(kind), f"linear_{role}")
        arguments = [x, *self._tensors(role, layer), *bias, *[residual] * kind.residual, *routes]
        result = relax.TensorType((x.ty.shape[0], rows), kind.out_dtype)
        return self.builder.emit(relax.call_tir(self._kernels[kind], arguments, result))
