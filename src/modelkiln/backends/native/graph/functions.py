"""The decoder as Relax functions, under the names and signatures that MLC's engine calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

from modelkiln.backends import memory
from modelkiln.backends.native.cuda import sampling as cuda_sampling
from modelkiln.backends.native.graph import operators
from modelkiln.backends.native.graph.decoder import DecoderLayers
from modelkiln.backends.native.graph.encoder import EncoderGraph
from modelkiln.backends.native.graph.kv_cache import add_cache_creator, cached_attention
from modelkiln.backends.native.graph.signatures import add_metadata, tensor
from modelkiln.backends.native.ops import sampling
from modelkiln.families.transformer import MAX_BATCH
from modelkiln.runtime.engine.draws import SAMPLER
from modelkiln.tir import Expr, relax, size


class Graph(DecoderLayers):
    @property
    def captures(self) -> bool:
        """Whether `decode` is made of CUDA graphs."""
        return bool(self.gpu)

    def module(self) -> Any:
        vocab = self.transformer.vocab_size
        with self.target:
            ids = tensor("ids", (size("tokens"),), "int32")
            self._function("embed", [ids], partial(self._lookup, "embed"), weights=True)
            self._add_steps()
            # If it knew the vocabulary's size, NVRTC would try to hold a whole row in registers.
            batch, any_vocab = size("batch"), size("vocab")
            logits = tensor("logits", (batch, 1, any_vocab), "float32")
            temperature = tensor("temperature", (batch,), "float32")
            softmax = partial(self._apply, operators.softmax, active=self.design.active_vocab_size)
            self._function("softmax_with_temperature", [logits, temperature], softmax)
            self.add_cache()
            sampling.add_logit_editors(self.builder, vocab, gpu=self.gpu)
            if self.gpu:
                sampling.add_gpu_sampler(self.builder, vocab)
                sampler = cuda_sampling.kernel(self.design.active_vocab_size)
                self.builder.add_func(sampler.with_attr("global_symbol", SAMPLER), SAMPLER)
        with self.builder.function("alloc_embedding_tensor", []):
            shape = relax.ShapeExpr([self.design.step_tokens, self.transformer.hidden])
            self.builder.emit_func_output(relax.op.builtin.alloc_tensor(shape, self.dtype, 0))
        add_metadata(self.builder, self._metadata() | self._add_tower())
        return self.builder.finalize()

    def _add_tower(self) -> dict[str, object]:
        """Adds the functions of an image tower, if there is one, and returns their metadata."""
        if not (tower := self.design.tower):
            return {}
        graph = EncoderGraph(self.design.of_tower, self.target, self.builder)
        hidden, vocab = self.transformer.hidden, self.transformer.vocab_size

        def prefill_image(x: Expr, cache: Expr) -> Expr:
            states = self._layers(self._reshape(x, x.ty.shape.values[1:]), cache, is_image=True)
            logits = self.builder.emit(self._logits(self._apply(operators.last_row, states)))
            return relax.Tuple([self._reshape(logits, (1, 1, vocab)), cache])

        with self.target:
            graph.add_encode_image(tower, 1 / self.transformer.embedding_scale)
            if tower.bidirectional:
                x = tensor("x", (1, size("tokens"), hidden), self.dtype)
                params = [x, relax.Var("cache", relax.AnyType())]
                self._function("prefill_image", params, prefill_image, weights=True)
        sizes = {name: getattr(tower, name) for name in ("tile", "patch", "merge", "bidirectional")}
        return {"vision": {**sizes, "params": graph.listed_params}}

    def add_cache(self) -> None:
        add_cache_creator(self.builder, self.design, self.dtype, self.target)

    def _metadata(self) -> dict[str, object]:
        transformer, limits = self.transformer, self.design.limits
        attention = cached_attention(self.design)
        lora = {"modules": [m.shape for m in self.lora_modules], "tokens": self.design.step_tokens}
        return {
            "model_type": transformer.model_type,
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
            "verifies_drafts": True,
            "samples": self.gpu,
            "kv_cache": {
                "num_hidden_layers": len(transformer.layers),
                "num_attention_heads": attention.heads,
                "num_key_value_heads": attention.kv_heads,
                "head_dim": attention.head_dim,
            },
            "params": self.listed_params,
            "memory_usage": {"batch_prefill": memory.scratch(self.design, lean=True)},
            **({"lora": lora} if self.design.lora else {}),
        }

    def _function(
        self,
        name: str,
        params: list[Expr],
        body: Callable[..., Expr],
        *,
        weights: bool = False,
        private: bool = False,
        captured: bool = False,
        lora: bool = False,
    ) -> Expr:
        """Adds a Relax function, whose memory is planned once, for the largest chunk and batch."""
        tokens = self.design.step_tokens
        bounds = {"tokens": tokens, "batch": MAX_BATCH, "vocab": self.transformer.vocab_size}
        attrs: dict[str, object] = {
            "tir_var_upper_bound": bounds,
            "relax.memory_plan_dynamic_func_output": not private,
        }
        listed = relax.AnyType()
        if captured:
            # `library` makes CUDA graphs in a function that says where its weights begin.
            attrs["num_input"] = len(params)
            listed = relax.TupleType([relax.TensorType(s.shape, s.dtype) for s in self.stored])
        self._weights = relax.Var("params", listed)
        self._adapters = [tensor(f"of_{n}", (tokens,), "int64") for n in ("tokens", "rows") if lora]
        name += "_with_lora" if lora else ""
        signature = [*params, self._weights, *self._adapters] if weights else params
        with self.builder.function(name, signature, attrs, private=private):
            with self.builder.dataflow():
                result = self.builder.emit_output(body(*params))
            return self.builder.emit_func_output(result)

    def _add_steps(self) -> None:
        """Adds the prefill and decode functions.

        They share one copy of the layers, which keeps compiling short. A GPU's `decode` has its
        own, with fewer launches. The twins that take adapters have copies of their own, which
        leaves the base its speed, and MLC's engine its signatures.
        """
        hidden, vocab, emit = (
            self.transformer.hidden,
            self.transformer.vocab_size,
            self.builder.emit,
        )

        def cache() -> Expr:
            return relax.Var("cache", relax.AnyType())

        def shared_layers(*, lora: bool) -> Expr:
            params = [tensor("x", (size("tokens"), hidden), self.dtype), cache()]
            return self._function(
                "layers", params, self._layers, weights=True, private=True, lora=lora
            )

        layers = {lora: shared_layers(lora=lora) for lora in sorted({False, self.design.lora})}

        def add(
            name: str,
            shape: tuple[Expr, Expr],
            out: tuple[Expr, Expr],
            pick: Expr = None,
            *more: Expr,
            lora: bool = False,
        ) -> None:
            captured = self.captures and name == "decode"

            def body(x: Expr, *rest: Expr) -> Expr:
                *positions, kv = rest
                flat = relax.TensorType((shape[0] * shape[1], hidden), "float32")
                x = self._reshape(x, flat.shape)
                if captured:
                    states = self._layers(x, kv)
                else:
                    call = layers[lora](x, kv, self._weights, *self._adapters)
                    states = self.builder.match_cast(call, flat)
                logits = self._logits(self._apply(pick, states, *positions) if pick else states)
                return relax.Tuple([self._reshape(emit(logits), (*out, vocab)), kv])

            params = [tensor("x", (*shape, hidden), self.dtype), *more, cache()]
            self._function(name, params, body, weights=True, captured=captured, lora=lora)

        add("prefill", (1, size("tokens")), (1, 1), operators.last_row)
        for lora in layers:
            batch, shape = size("batch"), (1, size("tokens"))
            positions = tensor("positions", (batch,), "int32")
            add("batch_prefill", shape, (1, batch), operators.take_rows, positions, lora=lora)
            add("decode", (1, 1), (1, 1), lora=lora)
        batch = size("batch")
        add("batch_decode", (batch, 1), (batch, 1))
