"""Quantizes a model a layer at a time, so that each matrix makes up for the errors before it.

Two copies of the calibration text go through the layers: one through the source's weights and one
through the quantized ones. Each matrix is first moved towards the one that would turn the second
copy's inputs into the first copy's outputs, and is then rounded with error feedback.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from modelkiln import families
from modelkiln._util.tensors import Tensor
from modelkiln.families import Param
from modelkiln.quantization.calibrated.rounding import Rounder
from modelkiln.quantization.plain import write_rounded, write_rows
from modelkiln.reference.layerwise import (
    TABLE_ROWS,
    Network,
    Reader,
    source_reader,
    start_torch,
    stored_reader,
    times,
)
from modelkiln.settings import Settings
from modelkiln.weights.formats import format_of, stored_tensors
from modelkiln.weights.kernels import Kernels
from modelkiln.weights.mapping import map_checkpoint
from modelkiln.weights.packing import pack
from modelkiln.weights.shards import ShardWriter

_MATRICES = ("qkv", "out", "up", "down")
_DAMPING = 0.2
"""Far more than GPTQ's usual 0.01, which overfits a text of a few thousand tokens."""
_TABLE_DAMPING = 0.5
_CORRECTION = 0.5
"""How far a matrix moves towards cancelling the errors before it. All the way overfits."""


class _Reached(Exception):
    """Ends a layer's forward pass once the wanted input is known."""


def calibrate(
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    quantization: str,
    folder: Path,
    sequences: list[list[int]],
    settings: Settings,
) -> None:
    _Calibration(config, tensors, quantization, folder, settings).run(torch.tensor(sequences))


class _Calibration:
    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        quantization: str,
        folder: Path,
        settings: Settings,
    ) -> None:
        self.decoder = decoder = families.describe(config)
        self.quantization, self.settings = quantization, settings
        self.kernels = Kernels(settings.cache)
        self.mapped = {item.param.name: item for item in map_checkpoint(decoder, tensors)}
        self.source = source_reader(decoder, tensors, self.kernels)
        self.network = Network(config, decoder, start_torch(settings.thread_count))
        self.writer = ShardWriter(folder, stored_tensors(decoder, quantization), lambda _: None)
        self.stored = stored_reader(self.writer.tensors(), quantization)
        self.calls: dict[int, tuple[tuple[Any, ...], dict[str, Any]]] = {}

    def run(self, ids: torch.Tensor) -> None:
        network = self.network
        vectors = [item for item in self.mapped.values() if len(item.param.shape) == 1]
        write_rounded(self.writer, vectors, self.quantization, self.settings)
        exact = self._first_states(self.source, ids)
        self._tables(exact)
        rough = self._first_states(self.stored, ids)
        for layer in range(len(self.decoder.layers)):
            network.load(self.source, layer)
            exact, rough = self._layer(layer, exact, rough)
            network.unload(layer)
        self.writer.close()

    def _first_states(self, reader: Reader, ids: torch.Tensor) -> list[torch.Tensor]:
        """What enters the first layer. Also notes the masks and angles that each layer is given."""
        states: list[torch.Tensor] = []

        def record(layer: int, state: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            self.calls[layer] = (args, kwargs)
            states.extend([state] if layer == 0 else [])
            return state

        for number, module in enumerate(self.network.layers):
            module.forward = partial(record, number)
        for sequence in ids:
            self.network.forward(reader, sequence[None])
        for module in self.network.layers:
            del module.forward
        return states

    def _forward(self, layer: int, state: torch.Tensor) -> torch.Tensor:
        args, kwargs = self.calls[layer]
        result: torch.Tensor = self.network.layers[layer](state, *args, **kwargs)
        return result

    def _tables(self, states: list[torch.Tensor]) -> None:
        """The output layer is rounded for the source's last states. Other tables have no inputs."""
        network = self.network
        for layer in range(len(self.decoder.layers)):
            network.load(self.source, layer)
            states = [self._forward(layer, state) for state in states]
            network.unload(layer)
        last = network.modules(network.param("final_norm"))[0](torch.cat(states)).flatten(0, 1)
        for param in network.params:
            if param.role in ("embed", "positions", "head"):
                identity = torch.eye(self.decoder.hidden, device=last.device)
                rounder = Rounder(
                    last.T @ last if param == network.head else identity, _TABLE_DAMPING
                )
                for start in range(0, param.shape[0], TABLE_ROWS):
                    self._round(
                        rounder, param, start, self._weights(param, start, start + TABLE_ROWS)
                    )

    def _weights(self, param: Param, start: int, stop: int) -> torch.Tensor:
        rows = self.mapped[param.name].rows(
            self.kernels, start, min(stop, param.shape[0]), "float16"
        )
        return torch.from_numpy(rows).to(self.network.device).float()

    def _round(
        self, rounder: Rounder, param: Param, start: int, weights: torch.Tensor
    ) -> torch.Tensor:
        form = format_of(param, self.quantization)
        codes, scales, values = rounder.round(weights, form)
        write_rows(
            self.writer, param, form, start, (pack(codes.cpu().numpy(), form), scales.cpu().numpy())
        )
        return values

    def _inputs(
        self, params: list[Param], state: torch.Tensor, *, finish: bool
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """What these matrices are given as a state passes through their layer, and its output."""
        seen: dict[str, torch.Tensor] = {}

        def note(name: str, _module: Any, arguments: tuple[torch.Tensor, ...]) -> None:
            seen[name] = arguments[0].flatten(0, -2)
            if not finish:
                raise _Reached

        hooks = [
            self.network.modules(p)[0].register_forward_pre_hook(partial(note, p.name))
            for p in params
        ]
        with suppress(_Reached):
            state = self._forward(params[0].layer or 0, state)
        for hook in hooks:
            hook.remove()
        return [seen[param.name] for param in params], state

    def _layer(
        self, layer: int, exact: list[torch.Tensor], rough: list[torch.Tensor]
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        params = [self.network.param(role, layer) for role in _MATRICES]
        passes = [self._inputs(params, state, finish=True) for state in exact]
        outputs = [output for _, output in passes]
        # The next norm divides each token by its size, so its errors count relative to that.
        sizes = torch.cat(outputs).flatten(0, 1).norm(dim=1, keepdim=True)
        drift = (torch.cat(exact) - torch.cat(rough)).flatten(0, 1)
        for param in params:
            weights = self._weights(param, 0, param.shape[0])
            inputs = torch.cat(
                [self._inputs([param], state, finish=False)[0][0] for state in rough]
            )
            lack = torch.cat([seen.pop(0) for seen, _ in passes]).sub_(inputs)
            if param.role in ("qkv", "up"):
                across = inputs.T.contiguous()
                products = times(weights, times(across, lack.T))
            else:
                # These two add to the residual stream, so they can also undo its drift.
                miss = times(lack, weights)
                if "mlp_post_norm" not in self.decoder.layers[layer].parts:
                    miss += drift
                across = (inputs / sizes).T.contiguous()
                products = times((miss / sizes).T, across)
            del lack
            rounder = Rounder(times(across, across), _DAMPING)
            del across
            values = self._round(rounder, param, 0, weights + _CORRECTION * rounder.solve(products))
            self.network.assign(param, values)
            if param.role == "out":
                drift = miss + times(inputs, weights - values)
        return outputs, [self._forward(layer, state) for state in rough]
