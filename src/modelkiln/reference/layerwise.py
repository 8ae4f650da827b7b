"""Runs a model in transformers with one layer's weights in memory at a time.

The model is built without weights. Hooks fetch each layer's just before it runs and drop them
after, and the embedding reads only the rows that it needs. The rest is transformers' own code.
"""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from modelkiln._util.gpu import find_gpu
from modelkiln._util.tensors import Array, FileTensor, Tensor
from modelkiln.families import Param, Transformer
from modelkiln.families.layer import TABLES
from modelkiln.targets import host_cpu
from modelkiln.weights.formats import format_of
from modelkiln.weights.kernels import Kernels
from modelkiln.weights.mapping import map_checkpoint
from modelkiln.weights.packing import read_rows, stored_bits

log = logging.getLogger(__name__)
Reader = Callable[[Param, int, int], Array]
"""A function that gives rows of a parameter in float32, laid out as MLC has them."""
TABLE_ROWS = 4096


def start_torch(threads: int) -> torch.device:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # makes a GPU's sums repeatable
    torch.set_grad_enabled(False)
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gpu = find_gpu()  # first, since it can load a driver that torch would not find
    if torch.cuda.is_available():
        return torch.device("cuda")
    if gpu:
        log.warning(
            "torch %s cannot use this GPU, whose driver has CUDA %s, so the CPU measures and "
            "calibrates. Update the driver, or install a torch for it.",
            torch.__version__,
            gpu.cuda / 10,
        )
    return torch.device("cpu")


def times(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """a @ b.T, by oneDNN on x86-64: torch's default takes three times as long on AMD's CPUs."""
    if a.is_cpu and host_cpu() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            a.contiguous(), b.contiguous(), bias, "none", [], ""
        )
        return product
    return torch.nn.functional.linear(a, b, bias)


def source_reader(
    transformer: Transformer, tensors: Mapping[str, Tensor], kernels: Kernels
) -> Reader:
    mapped = {item.param.name: item for item in map_checkpoint(transformer, tensors)}
    return lambda param, start, stop: mapped[param.name].exact_rows(kernels, start, stop)


def stored_reader(shards: Mapping[str, FileTensor], quantization: str) -> Reader:
    def read(param: Param, start: int, stop: int) -> Array:
        form = format_of(param, quantization, stored_bits(shards, [param]))
        return read_rows(shards, param, form, start, stop)

    return read


def _without_data(_module: Any, _name: str, param: Any) -> Any:
    if param is None or param.is_meta:
        return None
    return torch.nn.Parameter(param.to("meta"), requires_grad=False)


def prepare(model: Any, device: torch.device) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = lambda input, m=module: times(input, m.weight, m.bias)  # type: ignore[method-assign,misc]
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def layers_of(model: Any) -> torch.nn.ModuleList:
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))


def final_logits(products: torch.Tensor, config: Any) -> torch.Tensor:
    """The output layer's products, scaled and capped as transformers' config says."""
    logits = products / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)
    return torch.tanh(logits / cap) * cap if cap else logits


def apply_rope_settings(config: Any) -> None:
    """Have transformers apply two settings of rope that it would pass over.

    vLLM scales YaRN by `attn_factor`. And LFM3's published config.json gives `default` rope a
    `partial_rotary_factor`, for which transformers' own default config has `proportional`.
    """
    ropes = getattr(config, "rope_parameters", None) or {}
    by_layer_type = {kind: rope for kind, rope in ropes.items() if isinstance(rope, dict)}
    for kind, rope in (by_layer_type or {None: ropes}).items():
        if rope.get("rope_type") == "yarn" and rope.get("attn_factor"):
            _, gain = ROPE_INIT_FUNCTIONS["yarn"](config, layer_type=kind)
            rope["attention_factor"] = rope.get("attention_factor") or gain * rope["attn_factor"]
        if config.model_type == "lfm3" and rope.get("rope_type") == "default":
            rope["rope_type"] = "proportional"


class Network:
    """transformers' model of a config, with no weights."""

    def __init__(
        self,
        config: Mapping[str, Any],
        transformer: Transformer,
        device: torch.device,
        context: int | None = None,
    ) -> None:
        """Given a library's `context`, use the one table of LongRoPE that the library has."""
        self.transformer, self.device = transformer, device
        self.params = transformer.params()
        dropped = ("quantization_config", "auto_map", "torch_dtype", "dtype")
        settings = transformers.AutoConfig.for_model(
            **{k: deepcopy(v) for k, v in config.items() if k not in dropped}
        ).get_text_config()
        apply_rope_settings(settings)
        scaling = getattr(settings, "rope_parameters", None) or {}
        trained = scaling.get("original_max_position_embeddings", 0)
        if "long_factor" in scaling and (context or 0) > trained:
            scaling["short_factor"] = scaling["long_factor"]
        with register_module_parameter_registration_hook(_without_data):
            self.model = transformers.AutoModel.from_config(settings, attn_implementation="eager")
        prepare(self.model.eval(), device)
        self.layers = layers_of(self.model)

    @property
    def head(self) -> Param:
        role = "head" if "head" in self.transformer.parts else "embed"
        return next(param for param in self.params if param.role == role)

    def modules(self, param: Param) -> list[Any]:
        """The source's modules that a parameter stacks."""
        prefix = f"{self.model.base_model_prefix}."
        names = [name.rpartition(".")[0].removeprefix(prefix) for name in param.loaded]
        return [self.model.get_submodule(name) for name in names]

    def assign(self, param: Param, values: torch.Tensor) -> None:
        """Undo what the converter does to a tensor, and give it to the source's modules."""
        if param.part.plus_one:
            values = values - 1
        pieces = as_sources(self.transformer, param, values).items()
        for (name, piece), module in zip(pieces, self.modules(param), strict=True):
            kind = name.rpartition(".")[2]
            held = module._buffers if kind in module._buffers else module._parameters
            held[kind] = torch.nn.Parameter(piece, False)


def as_sources(
    transformer: Transformer, param: Param, values: torch.Tensor
) -> dict[str, torch.Tensor]:
    """A parameter's values, laid out as the tensors that transformers loads."""
    if param.part.by_head:
        heads = transformer.layers[param.layer or 0].attention.heads
        values = values.reshape(3, heads, -1).transpose(0, 1).reshape(values.shape)
    found = {}
    for name, piece in zip(param.loaded, values.split(list(param.loaded.values())), strict=True):
        shaped = piece.unflatten(0, (param.experts, -1)) if param.experts else piece
        found[name] = shaped.t() if param.part.transposed else shaped
    return found


@dataclass(frozen=True)
class Loaded:
    """A network with one set of weights, which it reads as they are needed."""

    network: Network
    reader: Reader

    def read(self, param: Param, start: int = 0, stop: int | None = None) -> torch.Tensor:
        stop = min(stop or param.shape[0], param.shape[0])
        blocks = [self.reader(param, at, min(at + 512, stop)) for at in range(start, stop, 512)]
        return torch.from_numpy(np.concatenate(blocks)).to(self.network.device)

    def load(self, layer: int) -> None:
        for param in self.network.params:
            if param.layer == layer:
                self.network.assign(param, self.read(param))

    def unload(self, layer: int) -> None:
        self.network.layers[layer].to("meta")

    def _look_up(self, param: Param, ids: torch.Tensor) -> torch.Tensor:
        wanted, places = ids.unique(return_inverse=True)
        rows = torch.cat([self.read(param, row, row + 1) for row in wanted.tolist()])
        return rows[places] * getattr(self.network.modules(param)[0], "embed_scale", 1)

    def hidden_states(self, ids: torch.Tensor, **past: Any) -> Any:
        """The output layer's input, for a batch of sequences. `past` goes to transformers."""
        network = self.network
        for param in network.params:
            if param.role in TABLES:
                network.modules(param)[0].forward = partial(self._look_up, param)
            elif param.layer is None and param.role != "head":
                network.assign(param, self.read(param))
        with ExitStack() as hooks:
            for n, layer in enumerate(network.layers):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_, n=n: self.load(n)))
                hooks.enter_context(layer.register_forward_hook(lambda *_, n=n: self.unload(n)))
            output = network.model(input_ids=ids.to(network.device), use_cache=bool(past), **past)
        return output.last_hidden_state

    def logits(self, states: torch.Tensor, start: int) -> torch.Tensor:
        """The logits of TABLE_ROWS tokens of the vocabulary."""
        rows = self.read(self.network.head, start, start + TABLE_ROWS)
        return final_logits(times(states, rows), self.network.model.config)
