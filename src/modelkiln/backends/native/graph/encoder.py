"""The Relax functions of what keeps no cache: embedders, rerankers and image towers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from modelkiln.backends import memory
from modelkiln.backends.native.cpu import packed_attention
from modelkiln.backends.native.cuda import attention as cuda_attention
from modelkiln.backends.native.graph import operators
from modelkiln.backends.native.graph.attention import AttentionLayers
from modelkiln.backends.native.graph.signatures import add_metadata, tensor
from modelkiln.families.layer import Attention
from modelkiln.families.siglip import Tower
from modelkiln.tir import Expr, relax, size


def _attention_kernel(kind: tuple[Attention, str], *, gpu: bool) -> Any:
    return (cuda_attention.packed_kernel if gpu else packed_attention.kernel)(*kind)


class EncoderGraph(AttentionLayers):
    """Sequences lie end to end, with no padding. `starts` has where each begins, and their end."""

    is_encoder = True

    def module(self) -> Any:
        """The library of an embedder or a reranker, which gives the last state of each token."""
        with self.target:
            tokens = size("tokens")
            packed = [tensor(name, (tokens,), "int32") for name in ("ids", "types", "positions")]
            starts = tensor("starts", (size("bounds"),), "int32")
            self._function("encode", [*packed, starts], self._encode, self.design.step_tokens)
            if self._is_bert:
                shape = size("batch"), size("length")
                padded = [tensor(name, shape, "int32") for name in ("inputs", "attention_mask")]
                self._function("prefill", padded, self._encode_padded, None)
        add_metadata(self.builder, self._metadata())
        return self.builder.finalize()

    def add_encode_image(self, tower: Tower, scale: float) -> None:
        """Adds the function from a tile to its tokens' embeddings, which it multiplies by `scale`.

        The patches of each token come together, so that merging them moves nothing.
        """

        def encode_image(patches: Expr, positions: Expr, starts: Expr) -> Expr:
            learned = self._apply(operators.widen, self._lookup("positions", positions), scale=1.0)
            state = self._linear("patches", None, patches, "float32", learned)
            state = self._blocks(state, self._attending(positions, partial(self._attend, starts)))
            group = tower.merge**2
            if tower.merging == "average":
                state = self._norm("final_norm", None, state, wide=True)
                means = self._apply(operators.mean_of_rows, state, group=group)
                merged = self._norm("projector_norm", None, means)
            else:
                shape = (tower.tokens, group * tower.hidden)
                merged = self._reshape(self._norm("final_norm", None, state), shape)
            projected = self._linear("projector", None, merged, "float32")
            return self._apply(operators.cast, projected, dtype=self.dtype, scale=scale)

        params = [
            tensor("patches", (tower.context, tower.patch_values), self.dtype),
            tensor("positions", (tower.context,), "int32"),
            tensor("starts", (2,), "int32"),
        ]
        self._function("encode_image", params, encode_image, tower.context)

    @property
    def _is_bert(self) -> bool:
        return "token_types" in self.transformer.parts

    def _function(
        self, name: str, params: list[Expr], body: Callable[..., Expr], most_tokens: int | None
    ) -> None:
        """Adds a Relax function. Given its `most_tokens`, its memory is planned once."""
        attrs = {
            "tir_var_upper_bound": {"tokens": most_tokens} if most_tokens else {},
            "relax.memory_plan_dynamic_func_output": bool(most_tokens),
        }
        self._weights = relax.Var("params", relax.AnyType())
        with self.builder.function(name, [*params, self._weights], attrs):
            with self.builder.dataflow():
                result = self.builder.emit_output(body(*params))
            self.builder.emit_func_output(result)

    def _encode(self, ids: Expr, types: Expr, positions: Expr, starts: Expr) -> Expr:
        transformer, learned = self.transformer, []
        if "positions" in transformer.parts:
            learned.append(self._lookup("positions", positions))
        x = self._lookup("embed", ids)
        state = self._apply(operators.widen, x, *learned, scale=transformer.embedding_scale)
        if self._is_bert:
            state = self._apply(
                operators.widen, state, self._lookup("token_types", types), scale=1.0
            )
            state = self._norm("embed_norm", None, state, wide=True)
        state = self._blocks(state, self._attending(positions, partial(self._attend, starts)))
        return state if self._is_bert else self._norm("final_norm", None, state, wide=True)

    def _encode_padded(self, inputs: Expr, mask: Expr) -> Expr:
        """`prefill` of mlc-llm's BERT. Each row's padding is taken for a sequence of its own."""
        batch, length = inputs.ty.shape
        offset = self.transformer.position_offset
        types = self._apply(operators.places, mask, step=0, offset=0)
        positions = self._apply(operators.places, mask, step=1, offset=offset)
        starts = self._apply(operators.padded_starts, mask)
        states = self._encode(self._reshape(inputs, (batch * length,)), types, positions, starts)
        narrow = self._apply(operators.cast, states, dtype=self.dtype)
        return self._reshape(narrow, (batch, length, self.transformer.hidden))

    def _attend(self, starts: Expr, qkv: Expr, number: int) -> Expr:
        attention = self._scoring(number)
        result = ((qkv.ty.shape[0], attention.query_width), self.dtype)
        kind = attention, self.dtype
        return self._call("attention_packed", _attention_kernel, kind, [qkv, starts], result)[0]

    def _metadata(self) -> dict[str, object]:
        design = self.design
        assert design.pooling
        return {
            "model_type": self.transformer.model_type,
            "model_task": self.transformer.task,
            **design.pooling.in_mlc(is_encoder=self._is_bert),
            "quantization": design.quantization,
            "context_window_size": design.limits.context,
            "prefill_chunk_size": design.step_tokens,
            "sliding_window_size": -1,
            "tensor_parallel_shards": 1,
            "pipeline_parallel_stages": 1,
            "hidden_size": self.transformer.hidden,
            "position_offset": self.transformer.position_offset,
            "token_types": self.transformer.token_types,
            "params": self.listed_params,
            "memory_usage": {"encode": memory.encoder_scratch(design)},
        }
