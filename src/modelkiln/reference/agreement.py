"""Checks a build's settings and weights against transformers' reading of the source.

Four bits can move a model further than two swapped layers do, so no figure of quality tells a
fault from rounding. These checks do.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from modelkiln.errors import CheckError
from modelkiln.families import Param
from modelkiln.reference.layerwise import TABLE_ROWS, Loaded, Network
from modelkiln.reference.original import Original
from modelkiln.source.tensor_names import bare
from modelkiln.weights.formats import Format, format_of

_ROUNDING = 2**-7
"""The relative error allowed: twice that of bfloat16, in which float32 weights are stored."""
_TINY = 1e-6
"""The absolute error allowed, since float16 and its scales lose precision below it."""
_ROWS = 64
"""The rows compared at a time. Whole matrices would fragment the heap more with each layer."""


def disagreement(what: str) -> CheckError:
    return CheckError(
        f"This build is not the model that transformers reads from the source: {what}. Check the "
        "source's files. If transformers runs it well, the fault is modelkiln's: report it."
    )


def require_settings(network: Network, context: int) -> None:
    """Check the layers, norms, windows and rope, whose effect a short text may not show."""
    transformer, model = network.transformer, network.model
    if len(transformer.layers) != len(network.layers):
        raise disagreement(f"it has {len(transformer.layers)} layers, not {len(network.layers)}")
    assigned = {
        (id(module), name.rpartition(".")[2])
        for param in network.params
        if param.role != "head"
        for name, module in zip(param.loaded, network.modules(param), strict=True)
    }
    for name, module in model.named_modules():
        for kind, _ in module.named_parameters(recurse=False):
            if (id(module), kind) not in assigned:
                raise disagreement(f"it lacks {name}.{kind}")
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if epsilon and not math.isclose(epsilon, transformer.norm_epsilon):
            raise disagreement(
                f"its norms' epsilon is {transformer.norm_epsilon:g}, not {epsilon:g}"
            )
    for number in transformer.attentions:
        _require_attention(network, number, context)


def _require_attention(network: Network, number: int, context: int) -> None:
    ours, config = network.transformer.layers[number].attention, network.model.config
    kinds = getattr(config, "layer_types", None)
    rope = getattr(config, "rope_parameters", None) or {}
    growth = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    if ours.query_growth not in (None, growth):
        raise disagreement(f"its queries grow by {ours.query_growth}, not by {growth}")
    kind = kinds[number] if kinds else "sliding_attention"
    window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
    if min(ours.window or context, context) != min(window or context, context):
        raise disagreement(f"layer {number}'s sliding window is {ours.window}, not {window}")
    rotary: Any = getattr(network.model, "rotary_emb", None)
    theirs = []
    if rotary and getattr(getattr(network.layers[number], "self_attn", None), "use_rope", True):
        own = f"{kind}_" if hasattr(rotary, f"{kind}_inv_freq") else ""
        steps, gain = (getattr(rotary, own + name) for name in ("inv_freq", "attention_scaling"))
        theirs = [*steps.tolist(), gain]
    angles, gain = ours.rope.table(context) if ours.rope else ([], 1.0)
    table = [*angles, gain] if angles else []
    if len(table) != len(theirs) or not all(
        math.isclose(a, b, rel_tol=1e-4) for a, b in zip(table, theirs, strict=True)
    ):
        raise disagreement("its rotary frequencies differ")


def _is_rounded(ours: torch.Tensor, theirs: torch.Tensor, form: Format, param: Param) -> bool:
    size = theirs.abs()
    allowed = _ROUNDING * (size + int(param.part.plus_one)) + _TINY
    if form.bits:  # half a step, of the largest scale that the row can have
        allowed += size.amax(1, keepdim=True) * (0.5 / form.largest + _ROUNDING)
    return bool(((ours - theirs).abs() <= allowed).all())


def require_rounded(
    param: Param, name: str, ours: torch.Tensor, theirs: torch.Tensor, quantization: str | None
) -> None:
    """Check that a tensor is the source's, to within a quantization's rounding or with none."""
    excess = f" by more than {quantization} rounds" if quantization else " as it is read"
    theirs, form = theirs.to(ours.device, torch.float32), format_of(param, quantization or "q0f32")
    if ours.shape != theirs.shape:
        raise disagreement(f"{name} is {tuple(ours.shape)}, not {tuple(theirs.shape)}")
    if param.experts:
        ours, theirs = ours.flatten(0, 1), theirs.flatten(0, 1)
    if param.part.transposed:
        ours, theirs = ours.t(), theirs.t()
    blocks = zip(ours.split(_ROWS), theirs.split(_ROWS), strict=True)
    if not all(_is_rounded(*block, form, param) for block in blocks):
        raise disagreement(f"{name} differs{excess}")


class WeightCheck:
    """Checks that each stored weight is the source's, to within its format's rounding."""

    def __init__(self, stored: Loaded, original: Original, quantization: str | None) -> None:
        """Without a quantization, `stored` is the converter's reading of the source."""
        self.stored, self.original, self.quantization = stored, original, quantization

    def _require(self, param: Param, name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        require_rounded(param, name, ours, theirs, self.quantization)

    def _theirs(self, name: str) -> Any:
        module, _, kind = bare(name).rpartition(".")
        return getattr(self.original.model.get_submodule(module), kind)

    def require_outer(self) -> None:
        network = self.stored.network
        outer = [param for param in network.params if param.layer is None and param.role != "head"]
        pairs = [(param, name, self._theirs(name)) for param in outer for name in param.sources]
        pairs.append((network.head, "the output layer", self.original.head.weight))
        for param, name, theirs in pairs:
            for start in range(0, max(len(theirs), param.shape[0]), TABLE_ROWS):
                ours = self.stored.read(param, start, start + TABLE_ROWS)
                ours -= int(param.part.plus_one)
                self._require(param, name, ours, theirs[start : start + TABLE_ROWS])

    def _require_layer(self, number: int) -> None:
        network = self.stored.network
        with self.original.widened(self.original.layers[number]):
            for param in (param for param in network.params if param.layer == number):
                for name, module in zip(param.loaded, network.modules(param), strict=True):
                    ours = getattr(module, name.rpartition(".")[2])
                    self._require(param, name, ours, self._theirs(name))

    def require_all(self) -> None:
        self.require_outer()
        for number in range(len(self.stored.network.layers)):
            self.stored.load(number)
            self._require_layer(number)
            self.stored.unload(number)

    @contextmanager
    def requiring_layers(self) -> Iterator[None]:
        """Check each layer as it runs during the block, so that no weight is read twice."""
        with ExitStack() as hooks:
            for number, layer in enumerate(self.stored.network.layers):
                hook = layer.register_forward_hook(lambda *_, n=number: self._require_layer(n))
                hooks.enter_context(hook)
            yield
