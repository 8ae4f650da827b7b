"""Writes MLC's weight shards and their index."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln._util import text
from modelkiln._util.tensors import Array, FileTensor, numpy_dtype
from modelkiln.runtime.shards import INDEX_NAMES, locate
from modelkiln.weights.formats import Stored

SHARD_BYTES = 32 * 2**20


class ShardWriter:
    """Writes shards with every tensor's place fixed first, so threads can go in any order."""

    def __init__(
        self, folder: Path, tensors: list[Stored], finished: Callable[[Path], object]
    ) -> None:
        self._folder = folder
        self._finished = finished
        self._lock = threading.Lock()
        self._places: dict[str, tuple[Path, int, Stored]] = {}
        self._unwritten: dict[Path, int] = {}
        self._shards: list[dict[str, Any]] = []
        for tensor in tensors:
            self._place(tensor)
        for path in self._unwritten:
            path.write_bytes(b"")

    def _place(self, tensor: Stored) -> None:
        if not self._shards or self._shards[-1]["nbytes"] + tensor.file_bytes > SHARD_BYTES:
            name = f"params_shard_{len(self._shards)}.bin"
            self._shards.append(
                {"dataPath": name, "format": "raw-shard", "nbytes": 0, "records": []}
            )
        shard = self._shards[-1]
        path = self._folder / shard["dataPath"]
        self._places[tensor.name] = (path, shard["nbytes"], tensor)
        shard["records"].append(
            {
                "name": tensor.name,
                "shape": list(tensor.shape),
                "dtype": tensor.dtype,
                "format": "f32-to-bf16",
                "nbytes": tensor.file_bytes,
                "byteOffset": shard["nbytes"],
            }
        )
        shard["nbytes"] += tensor.file_bytes
        self._unwritten[path] = shard["nbytes"]

    def write(self, name: str, first_row: int, rows: Array, *, transposed: bool = False) -> None:
        """Write some of a tensor's rows or, `transposed`, the same data as its columns."""
        path, offset, tensor = self._places[name]
        if rows.dtype == np.float32:
            rows = rows.astype(numpy_dtype("bfloat16"))
        if transposed:
            lines = np.ascontiguousarray(rows.T).view(np.uint8)
            start, stride = offset + first_row * rows.itemsize, tensor.shape[1] * rows.itemsize
        else:
            lines = np.ascontiguousarray(rows).reshape(1, -1).view(np.uint8)
            start, stride = offset + first_row * (rows.nbytes // len(rows)), 0
        descriptor = os.open(path, os.O_WRONLY)
        try:
            for number, line in enumerate(lines):
                done = 0
                while done < len(line):
                    done += os.pwrite(descriptor, line[done:], start + number * stride + done)
        finally:
            os.close(descriptor)
        with self._lock:
            self._unwritten[path] -= rows.nbytes
            whole = self._unwritten[path] == 0
        if whole:
            self._finished(path)

    def tensors(self) -> dict[str, FileTensor]:
        """The tensors in the shards, for reading back what has been written so far."""
        return locate(self._folder, self._shards)

    def close(self) -> None:
        if any(self._unwritten.values()):
            raise RuntimeError("a shard was left incomplete")
        total = sum(tensor.loaded_bytes for _, _, tensor in self._places.values())
        index = {
            "metadata": {"ParamSize": len(self._places), "ParamBytes": total},
            "records": self._shards,
        }
        for name in INDEX_NAMES:
            text.write_json(self._folder / name, index)
            self._finished(self._folder / name)
