"""The decoder as Relax functions, under the names and signatures that MLC's engine calls."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from modelkiln.backends import memory
from modelkiln.backends.native.cuda import sampling as cuda_sampling
from modelkiln.backends.native.graph import operators, rnn_state
from modelkiln.backends.native.graph.decoder import DecoderLayers, Past
from modelkiln.backends.native.graph.encoder import EncoderGraph
from modelkiln.backends.native.graph.kv_cache import add_cache_creators, cached_attention
from modelkiln.backends.native.graph.signatures import add_metadata, tensor
from modelkiln.backends.native.ops import sampling
from modelkiln.families.transformer import MAX_BATCH
from modelkiln.runtime.engine.draws import SAMPLER
from modelkiln.tir import Expr, relax, size
from modelkiln.weights.cache_layout import CacheLayout, by_layer, in_mlc


def _past_params(layout: CacheLayout) -> list[Expr]:
    names = ["cache"] if layout.is_stock else ["cache", "state"]
    return [relax.Var(name, relax.AnyType()) for name in names]


class Graph(DecoderLayers):
    """Where the layers keep more than TVM's cache holds, modelkiln's engine calls functions of its
    own, `_with_state`. MLC's are there too, unless the layers differ too much for its one cache."""

    @cached_property
    def _by_layer(self) -> CacheLayout:
        return by_layer(self.design)

    @cached_property
    def _in_mlc(self) -> CacheLayout | None:
        return in_mlc(self.design)

    @property
    def captures(self) -> bool:
        """Whether `decode` is made of CUDA graphs."""
        return bool(self.gpu)

    def module(self) -> Any:
        vocab = self.transformer.vocab_size
        with self.target:
            ids = tensor("ids", (size("tokens"),), "int32")
            self._function("embed", [ids], self._embed, weights=True)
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
            shape = relax.ShapeExpr([self.design.step_tokens, self.transformer.input_width])
            self.builder.emit_func_output(relax.op.builtin.alloc_tensor(shape, self.dtype, 0))
        add_metadata(self.builder, self._metadata() | self._add_tower())
        return self.builder.finalize()

    def _add_tower(self) -> dict[str, object]:
        """Adds the functions of an image tower, if there is one, and returns their metadata."""
        if not (tower := self.design.tower):
            return {}
        graph = EncoderGraph(self.design.of_tower, self.target, self.builder)
        hidden, vocab = self.transformer.hidden, self.transformer.vocab_size

        def prefill_image(x: Expr, cache: Expr, *state: Expr) -> Expr:
            past = Past(self._by_layer, cache, *state)
            states = self._layers(self._reshape(x, x.ty.shape.values[1:]), past, is_image=True)
            logits = self.builder.emit(self._logits(self._apply(operators.last_row, states)))
            return relax.Tuple([self._reshape(logits, (1, 1, vocab)), cache])

        with self.target:
            graph.add_encode_image(tower, 1 / self.transformer.embedding_scale)
            if tower.bidirectional:
                x = tensor("x", (1, size("tokens"), hidden), self.dtype)
                params = [x, *_past_params(self._by_layer)]
                self._function("prefill_image", params, prefill_image, weights=True)
        sizes = {name: getattr(tower, name) for name in ("tile", "patch", "merge", "bidirectional")}
        return {"vision": {**sizes, "params": graph.listed_params}}

    def add_cache(self) -> None:
        layouts = {
            "create_tir_paged_kv_cache": self._in_mlc,
            "create_kv_cache_with_state": not self._by_layer.is_stock and self._by_layer,
        }
        counts = {name: len(layout.paged) for name, layout in layouts.items() if layout}
        add_cache_creators(self.builder, self.design, counts, self.target)
        if self._in_mlc and self._in_mlc.offsets:
            rnn_state.add_creator(self.builder, self._in_mlc.state_bytes, gpu=self.gpu)

    def _state_metadata(self) -> dict[str, object]:
        """What modelkiln's engine keeps beside TVM's cache."""
        attentions, layout = self.transformer.attentions, self._by_layer
        pools = [
            [window, [(attentions[n].kv_heads, attentions[n].head_dim) for n in layers]]
            for window, layers in layout.pools.items()
        ]
        own = {"bytes": layout.state_bytes, "pools": pools, "dtype": self.dtype}
        return {} if layout.is_stock else {"state": own}

    def _metadata(self) -> dict[str, object]:
        transformer, limits = self.transformer, self.design.limits
        attention = cached_attention(self.design)
        kind = "hybrid" if transformer.recurrents else "kv_cache"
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
            "kv_state_kind": kind if self._in_mlc else "none",
            "active_vocab_size": self.design.active_vocab_size,
            "verifies_drafts": True,
            "samples": self.gpu,
            "kv_cache": {
                "num_hidden_layers": len((self._in_mlc or self._by_layer).paged),
                "num_attention_heads": attention.heads,
                "num_key_value_heads": attention.kv_heads,
                "head_dim": attention.head_dim,
            },
            "params": self.listed_params,
            "memory_usage": {"batch_prefill": memory.scratch(self.design, lean=True)},
            **({"lora": lora} if self.design.lora else {}),
            **self._state_metadata(),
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

        Those with one layout of the cache share a copy of the layers, which keeps compiling short.
        A GPU's `decode` has its own, with fewer launches. The twins that take adapters have copies
        of their own, which leaves the base its speed, and MLC's engine its signatures.
        """
        ours, theirs, loras = self._by_layer, self._in_mlc, sorted({False, self.design.lora})
        self._shared = {(False, lora): self._add_layers(ours, lora) for lora in loras}
        if theirs and theirs != ours:
            self._shared[True, False] = self._add_layers(theirs, False)
        if theirs and theirs.is_stock:
            self._add_step("prefill", theirs)
        for lora in loras:
            for name in ("batch_prefill", "decode"):
                self._add_step(name, ours, lora=lora, suffix="" if ours.is_stock else "_with_state")
        if theirs:
            shared = [] if theirs.offsets else ["decode"]
            for name in [*([] if ours.is_stock else ["batch_prefill", *shared]), "batch_decode"]:
                self._add_step(name, theirs)

    def _add_layers(self, layout: CacheLayout, lora: bool) -> Expr:
        x = tensor("x", (size("tokens"), self.transformer.input_width), self.dtype)

        def body(x: Expr, *past: Expr) -> Expr:
            return self._layers(x, Past(layout, *past))

        name, params = "layers" if layout == self._by_layer else "mlc_layers", _past_params(layout)
        return self._function(name, [x, *params], body, weights=True, private=True, lora=lora)

    def _add_step(
        self, name: str, layout: CacheLayout, *, lora: bool = False, suffix: str = ""
    ) -> None:
        """Adds one of MLC's four functions or, with a `suffix`, its twin for modelkiln's engine."""
        transformer, batch, tokens = self.transformer, size("batch"), size("tokens")
        shapes: dict[str, tuple[Any, Any, Any]] = {
            "prefill": ((1, tokens), (1, 1), operators.last_row),
            "batch_prefill": ((1, tokens), (1, batch), operators.take_rows),
            "decode": ((1, 1), (1, 1), None),
            "batch_decode": ((batch, 1), (batch, 1), None),
        }
        (shape, out, pick), captured = shapes[name], self.captures and name == "decode"
        x, past = tensor("x", (*shape, transformer.input_width), self.dtype), _past_params(layout)
        lasts = [tensor("positions", (batch,), "int32")] if name == "batch_prefill" else []

        def body(*_: Expr) -> Expr:
            count, given = shape[0] * shape[1], past
            flat = self._reshape(x, (count, transformer.input_width))
            if layout.offsets and not suffix:  # MLC's engine gives TVM's RNN state
                addresses = self.builder.emit(rnn_state.addresses(past[1], batch))
                positions = self._positions(past[0], count)
                spans = self._apply(rnn_state.spans, addresses, positions, *lasts)
                given = [past[0], relax.Tuple([spans])]
            if captured:
                states = self._layers(flat, Past(layout, *given))
            else:
                layers = self._shared[layout != self._by_layer, lora]
                call = layers(flat, *given, self._weights, *self._adapters)
                kind = relax.TensorType((count, transformer.hidden), "float32")
                states = self.builder.match_cast(call, kind)
            logits = self._logits(self._apply(pick, states, *lasts) if pick else states)
            logits = self._reshape(self.builder.emit(logits), (*out, transformer.vocab_size))
            return relax.Tuple([logits, past[0]])

        params = [x, *lasts, *past]
        self._function(name + suffix, params, body, weights=True, captured=captured, lora=lora)
