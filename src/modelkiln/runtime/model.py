"""Loads a model folder and a library as MLC's engine does, and steps it."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError, KilnError
from modelkiln.runtime.loading import importing_tvm
from modelkiln.runtime.shards import read_shards

with importing_tvm():
    import tvm
    from tvm.runtime.vm import VirtualMachine

_PAGE = 16


def _builtin(name: str) -> Any:
    return tvm.get_global_func(f"vm.builtin.{name}")


class Model:
    """Sequences are known by numbers of the caller's choice, and start when first prefilled."""

    def __init__(
        self,
        folder: Path,
        library: Path,
        *,
        threads: int,
        gpu: bool = False,
        capacity: int = 512,
        sequences: int = 1,
    ) -> None:
        os.environ.setdefault("TVM_NUM_THREADS", str(threads))
        os.environ.setdefault("TVM_BIND_THREADS", "0")  # pinned threads collide between builds
        if gpu and not tvm.runtime.enabled("cuda"):
            raise KilnError(
                "There is a GPU, but TVM's CUDA runtime did not load. It needs libcudart.so.13 on "
                "the library path, and a driver for CUDA 13."
            )
        self.device = tvm.cuda() if gpu else tvm.cpu()
        self.vm = VirtualMachine(tvm.runtime.load_module(str(library.absolute())), self.device)
        self.metadata: dict[str, Any] = json.loads(self.vm["_metadata"]())
        self.capacity = min(capacity, self.metadata["context_window_size"] * sequences)
        self.chunk = min(self.metadata["prefill_chunk_size"], self.capacity)
        self.params = self._load_weights(folder)
        sizes = (sequences, self.capacity + _PAGE * sequences, max(self.chunk, sequences), _PAGE, 0)
        self.cache = self.vm["create_tir_paged_kv_cache"](
            *(tvm.runtime.ShapeTuple([n]) for n in sizes)
        )
        self._started: set[int] = set()

    def _load_weights(self, folder: Path) -> Any:
        shards, loaded = read_shards(folder), []
        for wanted in self.metadata["params"]:
            stored = shards.get(wanted["name"])
            if stored is None or list(stored.shape) != wanted["shape"]:
                raise CheckError(
                    f"The library wants {wanted['name']} as {wanted['shape']}, and {folder} has "
                    f"{list(stored.shape) if stored else 'none'}. They are from different builds."
                )
            loaded.append(self.tensor(stored.whole(), wanted["dtype"]))
        return tvm.runtime.convert(loaded)

    def tensor(self, values: Any, dtype: str) -> Any:
        return tvm.runtime.tensor(np.asarray(values).astype(dtype, copy=False), self.device)

    def step(self, function: str, tokens: dict[int, Sequence[int]]) -> Array:
        """Run one of the four step functions. Returns each sequence's last logits."""
        for sequence in tokens.keys() - self._started:
            _builtin("kv_state_add_sequence")(self.cache, sequence)
            self._started.add(sequence)
        lengths = [len(part) for part in tokens.values()]
        ids = self.tensor([token for part in tokens.values() for token in part], "int32")
        embedded = self.vm["embed"](ids, self.params)
        count, hidden = embedded.shape
        shape = (count, 1, hidden) if function.endswith("decode") else (1, count, hidden)
        arguments = [_builtin("reshape")(embedded, tvm.runtime.ShapeTuple(shape))]
        if function == "batch_prefill":
            arguments.append(self.tensor(np.cumsum(lengths) - 1, "int32"))
        _builtin("kv_state_begin_forward")(
            self.cache, tvm.runtime.ShapeTuple(list(tokens)), tvm.runtime.ShapeTuple(lengths)
        )
        logits: Array = self.vm[function](*arguments, self.cache, self.params)[0].numpy()
        _builtin("kv_state_end_forward")(self.cache)
        return logits.reshape(len(tokens), -1)

    def prefill(self, tokens: Sequence[int], sequence: int = 0) -> Array:
        for start in range(0, len(tokens), self.chunk):
            logits = self.step("prefill", {sequence: tokens[start : start + self.chunk]})
        return np.asarray(logits[0])

    def decode(self, token: int, sequence: int = 0) -> Array:
        return np.asarray(self.step("decode", {sequence: [token]})[0])

    def forget(self, sequence: int = 0) -> None:
        _builtin("kv_state_remove_sequence")(self.cache, sequence)
        self._started.remove(sequence)

    def sample(self, logits: Array, temperature: float, random: np.random.Generator) -> int:
        if not np.isfinite(logits).all():
            raise CheckError(
                "The model gave logits that are not finite. Its values outgrow float16, or its "
                "weights are damaged. Try q4f32_1 or q0f32."
            )
        probs = self.vm["softmax_with_temperature"](
            self.tensor(logits[None, None], "float32"), self.tensor([temperature], "float32")
        ).numpy()[0, 0]
        if temperature == 0:
            return int(probs.argmax())
        return int(random.choice(len(probs), p=probs / probs.sum(dtype=np.float64)))

    def generate(
        self,
        prompt: Sequence[int],
        limit: int,
        stop: Collection[int] = (),
        temperature: float = 0,
        seed: int | None = None,
    ) -> Iterator[int]:
        random = np.random.default_rng(seed)
        count = min(limit, self.capacity - len(prompt))
        logits = self.prefill(prompt)
        try:
            for made in range(1, count + 1):
                token = self.sample(logits, temperature, random)
                if token in stop:
                    return
                yield token
                if made < count:
                    logits = self.decode(token)
        finally:
            self.forget()
