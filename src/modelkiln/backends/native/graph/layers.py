"""What a model's layers compute, as calls of kernels in a Relax function that is being built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelkiln._util.tensors import width
from modelkiln.backends.native.cpu import linear as cpu_linear
from modelkiln.backends.native.cuda import linear as cuda_linear
from modelkiln.backends.native.cuda import lora as cuda_lora
from modelkiln.backends.native.graph import operators
from modelkiln.backends.native.ops import experts, norms
from modelkiln.backends.native.ops.linear import Linear
from modelkiln.families import Param
from modelkiln.families.layer import Experts, Mlp, Role
from modelkiln.targets import MAX_RANK
from modelkiln.tir import Expr, relax
from modelkiln.weights.design import Design
from modelkiln.weights.formats import Stored, main_format
from modelkiln.weights.lora import lora_modules

_SHARED_BYTES = 2**15
"""The most that a normed token may take of a block's shared memory."""
OfLayer = Callable[[Expr, int], Expr]
"""A step that takes a tensor and a layer's number."""


@dataclass(frozen=True)
class _FusedNorm:
    """A norm that the linear kernels after it compute for themselves."""

    kind: norms.Norm
    arguments: list[Expr]


class Layers:
    is_encoder = False
    """Whether whole sequences come in one step, with no KV cache."""

    def __init__(self, design: Design, target: Any, builder: Any = None) -> None:
        self.design = design
        self.transformer = design.transformer
        self.target = target
        self.gpu: bool = target.kind.name == "cuda"
        self.dtype = main_format(design.quantization).dtype
        self.builder = builder or relax.BlockBuilder()
        self.stored = design.stored
        self._slots = {stored.name: slot for slot, stored in enumerate(self.stored)}
        self._params = {(p.role, p.layer, p.kind): p for p in self.transformer.params()}
        self._kernels: dict[object, Expr] = {}
        self._weights: Expr = None
        self._adapters: list[Expr] = []
        """In a function that takes adapters, those of the tokens and of the rows of logits."""
        self.lora_modules = lora_modules(self.transformer) if design.lora else []

    @property
    def _one_token(self) -> bool:
        """Whether this is a GPU's `decode`, in which every shape is fixed, the weights' too."""
        return isinstance(self._weights.ty, relax.TupleType)

    @property
    def listed_params(self) -> list[dict[str, object]]:
        """The stored tensors, as a library's metadata lists them."""
        usual = {"preprocs": [], "pipeline_stages": [0]}
        return [{"name": s.name, "dtype": s.dtype, "shape": s.shape, **usual} for s in self.stored]

    def linear_kernel(self, layer: Linear) -> Any:
        return (cuda_linear if self.gpu else cpu_linear).kernel(layer)

    def _blocks(self, state: Expr, mix: OfLayer, finish: OfLayer = lambda x, _: x) -> Expr:
        """Takes the residual stream through every layer, whose last step is `finish`."""
        for number, layer in enumerate(self.transformer.layers):
            if layer.post_norm:
                state = self._post_norm_block(number, state, mix)
                continue
            normed = self._norm("attention_norm", number, state, lazy=True)
            mixed = mix(normed, number)
            attended = self._add(state, "out", "attention_post_norm", number, mixed)
            source = state if layer.parallel_residual else attended
            normed = self._norm("mlp_norm", number, source, lazy=not layer.mlp.experts)
            if layer.mlp.experts:
                state = self._experts(number, layer.mlp.experts, attended, normed)
                continue
            inner = self._inner(number, normed)
            state = finish(self._add(attended, "down", "mlp_post_norm", number, inner), number)
        return state

    def _post_norm_block(self, layer: int, state: Expr, mix: OfLayer) -> Expr:
        x = self._apply(operators.cast, state, dtype=self.dtype)
        mixed = mix(x, layer)
        added = self._linear("out", layer, mixed, "float32", state)
        state = self._norm("attention_norm", layer, added, wide=True)
        inner = self._inner(layer, self._apply(operators.cast, state, dtype=self.dtype))
        added = self._linear("down", layer, inner, "float32", state)
        return self._norm("mlp_norm", layer, added, wide=True)

    def _experts(self, layer: int, kind: Experts, state: Expr, x: Expr) -> Expr:
        """`state` plus the output of each token's experts."""
        choices, slots = (x.ty.shape[0], kind.chosen), (x.ty.shape[0] * kind.chosen,)
        scores = self._linear("router", layer, x, "float32")
        results = [(choices, "int32"), (choices, "float32")]
        ids, shares = self._call("experts_choose", experts.top_k, kind, [scores], *results)
        lists = [(shape, "int32") for shape in (choices, slots, slots, (kind.count + 1,))]
        slot_of, token_of, expert_of, starts = self._call(
            "experts_sort", experts.sort, kind, [ids], *lists
        )
        x, routes = self._apply(operators.take_rows, x, token_of), (starts, expert_of)
        x = self._linear("down", layer, self._inner(layer, x, routes), "float32", routes=routes)
        return self._apply(experts.combine, state, x, slot_of, shares, experts=kind)

    def _inner(self, layer: int, x: Expr, routes: tuple[Expr, ...] = ()) -> Expr:
        """An MLP's up projection, with its gate and activation."""
        return self._linear("up", layer, x, routes=routes, mlp=self.transformer.layers[layer].mlp)

    def _call(
        self,
        name: str,
        make: Callable[..., Any],
        kind: object,
        arguments: list[Expr],
        *results: Any,
    ) -> list[Expr]:
        """Calls the kernel that `make` builds, which layers of one `kind` share.

        `name` is its symbol in the library, and `results` are its outputs' shapes and dtypes.
        """
        if (make, kind) not in self._kernels:
            self._kernels[make, kind] = self.builder.add_func(make(kind, gpu=self.gpu), name)
        types = [relax.TensorType(*result) for result in results]
        made = self.builder.emit(relax.call_tir(self._kernels[make, kind], arguments, types))
        return [self.builder.emit(made[n]) for n in range(len(types))] if types[1:] else [made]

    def _add(self, state: Expr, role: Role, post_norm: Role, layer: int, x: Expr) -> Expr:
        """`state` plus a block's output."""
        if post_norm not in self.transformer.layers[layer].parts:
            return self._linear(role, layer, x, "float32", state)
        return self._norm(post_norm, layer, self._linear(role, layer, x, "float32"), state)

    def _reshape(self, x: Expr, shape: tuple[Expr, ...]) -> Expr:
        return self.builder.emit(relax.op.reshape(x, shape))

    def _apply(self, operator: Callable[..., Expr], *arguments: Expr, **options: object) -> Expr:
        return self.builder.emit_te(
            lambda *a: operator(*a, **options), *arguments, primfunc_name_hint=operator.__name__
        )

    def _tensors(self, role: Role, layer: int | None, kind: Any = "weight") -> list[Expr]:
        """A parameter's stored tensors, or none if the model lacks it."""
        param = self._params.get((role, layer, kind))
        if param is None:
            return []
        stored = self.design.format_of(param).stored(param)
        return [self.builder.emit(self._weight(tensor)) for tensor in stored]

    def _weight(self, stored: Stored) -> Expr:
        slot = self._slots[stored.name]
        if self._one_token:
            return relax.TupleGetItem(self._weights, slot)
        return relax.call_pure_packed(
            "vm.builtin.tuple_getitem",
            self._weights,
            relax.prim_value(slot),
            ty_args=relax.TensorType(stored.shape, stored.dtype),
        )

    def _lookup(self, role: Role, ids: Expr) -> Expr:
        param = self._params[role, None, "weight"]
        options = {"form": self.design.format_of(param), "width": param.shape[1]}
        return self._apply(operators.lookup, ids, *self._tensors(role, None), **options)

    def _norm(
        self,
        role: Role,
        layer: int | None,
        x: Expr,
        residual: Expr = None,
        *,
        lazy: bool = False,
        wide: bool = False,
    ) -> Expr:
        """Norms `x`, into float32 if `wide`. With `lazy`, the linear layers after it may do so."""
        weights = [*self._tensors(role, layer), *self._tensors(role, layer, "bias")]
        kind = norms.Norm(
            self.transformer.hidden,
            centred=self.transformer.norm == "layer" and role != "projector_norm",
            epsilon=self.transformer.norm_epsilon,
            weight_dtype=str(weights[0].ty.dtype),
            bias=len(weights) > 1,
            out_dtype="float32" if wide or residual is not None else self.dtype,
            residual=residual is not None,
        )
        arguments = [x, *weights, residual] if kind.residual else [x, *weights]
        if lazy and self._one_token and kind.width * width(self.dtype) <= _SHARED_BYTES:
            return _FusedNorm(kind, arguments)
        result = (x.ty.shape, kind.out_dtype)
        return self._call("norms_kernel", norms.kernel, kind, arguments, result)[0]

    def _linear(
        self,
        role: Role,
        layer: int | None,
        x: Expr,
        dtype: str | None = None,
        residual: Expr = None,
        routes: tuple[Expr, ...] = (),
        mlp: Mlp | None = None,
    ) -> Expr:
        param, bias = self._params[role, layer, "weight"], self._tensors(role, layer, "bias")
        rows, columns = param.shape[0] // (param.experts or 1), param.shape[1]
        norm, inputs = (x.kind, x.arguments) if isinstance(x, _FusedNorm) else (None, [x])
        lora_rows, of_lora = self._lora(param, inputs, norm) if self._adapters else ((), [])
        kind = Linear(
            self.design.format_of(param),
            rows,
            columns,
            out_dtype=dtype or self.dtype,
            bias_dtype=str(bias[0].ty.dtype) if bias else None,
            residual=residual is not None,
            experts=param.experts,
            chosen=self.transformer.layers[layer or 0].mlp.copies if param.experts else 1,
            activation=mlp.activation if mlp else None,
            gated=bool(mlp and mlp.gated),
            norm=norm,
            output_scale=self.transformer.output_scale(role, layer),
            lora_rows=lora_rows,
            of_encoder=self.is_encoder,
        )
        if kind not in self._kernels:
            name = f"norm_linear_{role}" if norm else f"linear_{role}"
            name += "_with_lora" if lora_rows else ""
            self._kernels[kind] = self.builder.add_func(self.linear_kernel(kind), name)
        added = [*bias, residual] if kind.residual else bias
        arguments = [*inputs, *self._tensors(role, layer), *added, *routes, *of_lora]
        result = relax.TensorType((inputs[0].ty.shape[0], kind.outputs), kind.out_dtype)
        return self.builder.emit(relax.call_tir(self._kernels[kind], arguments, result))

    def _lora(
        self, param: Param, inputs: list[Expr], norm: norms.Norm | None
    ) -> tuple[tuple[int, ...], list[Expr]]:
        """The rows of the modules that a parameter stacks, and its kernel's further arguments."""
        own = {n: m.rows for n, m in enumerate(self.lora_modules) if m.param.name == param.name}
        if not own:
            return (), []
        rows, adapters = tuple(own.values()), self._adapters[1 if param.layer is None else 0]
        chosen = [adapters, relax.const(np.array([min(own)], "int32"))]
        if not self.gpu:
            return rows, chosen
        kind = cuda_lora.Shrink(rows, param.shape[1], self.dtype, norm)
        if kind not in self._kernels:
            self._kernels[kind] = self.builder.add_func(
                cuda_lora.shrink(kind), f"shrink_{param.role}"
            )
        result = relax.TensorType((inputs[0].ty.shape[0], len(rows), MAX_RANK), "float32")
        shrunk = relax.call_tir(self._kernels[kind], [*inputs, *chosen], result)
        return rows, [*chosen, self.builder.emit(shrunk)]
