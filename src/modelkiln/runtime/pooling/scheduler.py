"""Runs the inputs of several requests together, a batch at a time."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError, InputError
from modelkiln.runtime.pooling.encoder import Encoder, Input, fitting


@dataclass(eq=False)
class PoolingRequest:
    inputs: list[Input]
    rows: list[Array] = field(default_factory=list)
    """The results so far, in the order of the inputs."""
    aborted: bool = False

    @property
    def tokens(self) -> int:
        return sum(len(each.ids) for each in self.inputs)

    @property
    def left(self) -> list[Input]:
        return self.inputs[len(self.rows) :]


class PoolingOutput(NamedTuple):
    """The end of a request."""

    request: PoolingRequest
    error: InputError | None
    finish_reason: str = "stop"


class PoolingEngine:
    """Requests may be added and aborted while another thread is in `step`."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.requests: list[PoolingRequest] = []
        self.running: list[PoolingRequest] = []
        self._passed_over: PoolingRequest | None = None

    def add(self, request: PoolingRequest) -> None:
        self.requests.append(request)

    def _next_batch(self) -> dict[PoolingRequest, list[Input]]:
        """Least left first, so a query need not wait for an index. The oldest never misses two."""
        waiting, room = list(self.requests), self._encoder.step_tokens
        batch: dict[PoolingRequest, list[Input]] = {}
        for request in sorted(waiting, key=lambda r: (r is not self._passed_over, len(r.left))):
            if count := fitting(request.left, room) or int(not batch):
                batch[request] = request.left[:count]
                room -= sum(len(each.ids) for each in batch[request])
        self._passed_over = next((r for r in waiting[:1] if r not in batch), None)
        return batch

    def step(self) -> list[PoolingOutput]:
        for request in [request for request in self.requests if request.aborted]:
            self.requests.remove(request)
        if not (batch := self._next_batch()):
            return []
        self.running, outputs = list(batch), []
        rows = iter(self._encoder.step([each for inputs in batch.values() for each in inputs]))
        for request, inputs in batch.items():
            request.rows += islice(rows, len(inputs))
            if not request.left:
                self.requests.remove(request)
                outputs.append(PoolingOutput(request, _fault(request.rows)))
        self.running = []
        return outputs


def _fault(rows: list[Array]) -> CheckError | None:
    if np.isfinite(rows).all():
        return None
    return CheckError(
        "The model's results are not finite. Its values outgrow float16, or its weights are "
        "damaged. Try q4f32_1 or q0f32."
    )
