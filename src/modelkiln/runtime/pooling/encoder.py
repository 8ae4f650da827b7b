"""Loads an embedder's or a reranker's library, and pools what it gives for a batch."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.libtvm import ffi
from modelkiln.runtime.engine.vm import Vm, to_numpy
from modelkiln.runtime.engine.weights import load_weights
from modelkiln.runtime.pooling.settings import Mode, Pooling

_CPU_STEP = 768
"""The tokens from which a longer step is no faster on a CPU, and only makes others wait."""


class Input(NamedTuple):
    """The tokens of a text, or of a query with a document."""

    ids: list[int]
    types: list[int] | None = None
    """Each token's segment, if they are not all the first."""
    unpooled: int = 0
    """How many of the first tokens are a prompt that pooling passes over."""


_POOLS: dict[Mode, Callable[[Array, Array], Array]] = {
    "cls": lambda states, _: states[0],
    "lasttoken": lambda states, _: states[-1],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / math.sqrt(len(states)),
    "weightedmean": lambda states, places: np.average(states, 0, places + 1),
}
"""Each mode's result from a sequence's states and their positions."""


def unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


class Encoder:
    def __init__(
        self, folder: Path, library: Path, *, pooling: Pooling, threads: int, gpu: bool = False
    ) -> None:
        self.vm, self._pooling = Vm(library, gpu=gpu, threads=threads), pooling
        self.metadata: dict[str, Any] = json.loads(self.vm["_metadata"]())
        most, context = (self.metadata[f"{n}_size"] for n in ("prefill_chunk", "context_window"))
        self.step_tokens: int = most if gpu else _CPU_STEP
        """The tokens that a batch should have at most, unless one input is longer."""
        weights = load_weights(self.vm, self.metadata["params"], folder)
        self.params = ffi.array(list(weights.values()))
        self._rooms = [self.vm.empty([max(most, context) + 1], "int32") for _ in range(4)]
        scores = self.metadata["model_task"] == "rerank"
        self._head = [to_numpy(t).astype(np.float32) for t in list(weights.values())[-4:] if scores]

    def states(self, inputs: Sequence[Input]) -> Array:
        """The last state of every token of one batch."""
        lengths, metadata = [len(each.ids) for each in inputs], self.metadata
        ids = np.concatenate([each.ids for each in inputs])
        types = np.concatenate([each.types or [0] * len(each.ids) for each in inputs])
        positions = np.concatenate([np.arange(n) for n in lengths]) + metadata["position_offset"]
        types, starts = types.clip(max=metadata["token_types"] - 1), np.cumsum([0, *lengths])
        pairs = zip((ids, types, positions, starts), self._rooms, strict=True)
        tensors = [self.vm.tensor(values, "int32", room) for values, room in pairs]
        return to_numpy(self.vm["encode"](*tensors, self.params))

    def step(self, inputs: Sequence[Input]) -> Array:
        """A row for each input of one batch: its whole vector, or its score."""
        ends = np.cumsum([len(each.ids) for each in inputs])
        pairs = zip(inputs, np.split(self.states(inputs), ends[:-1]), strict=True)
        return np.array([self._pooled(states, each.unpooled) for each, states in pairs], np.float32)

    def encode(self, inputs: Sequence[Input]) -> Array:
        """A row for each of any number of inputs."""
        rows: list[Array] = []
        while rest := inputs[len(rows) :]:
            rows.extend(self.step(rest[: max(fitting(rest, self.step_tokens), 1)]))
        return np.array(rows)

    def _pooled(self, states: Array, unpooled: int) -> Array:
        pooling, places = self._pooling, np.arange(min(unpooled, len(states) - 1), len(states))
        pooled = np.concatenate([_POOLS[m](states[places[0] :], places) for m in pooling.modes])
        if not self._head:
            return unit(pooled) if pooling.normalize else pooled
        dense, dense_bias, classifier, bias = self._head
        logit: Array = (classifier * np.tanh((dense * pooled).sum(1) + dense_bias)).sum(1) + bias
        return 0.5 + 0.5 * np.tanh(logit / 2) if pooling.sigmoid else logit


def fitting(inputs: Iterable[Input], room: int) -> int:
    """How many of the first inputs fit in `room` tokens."""
    totals = accumulate(len(each.ids) for each in inputs)
    return sum(1 for _ in takewhile(lambda total: total <= room, totals))
