"""A tensor in a checkpoint file, read a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from modelkiln.errors import InputError

Array = NDArray[Any]
FLOATS = ("bfloat16", "float16", "float32")
_BLOCK_ROWS = 256


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16" and not name.startswith("float8"):
        return np.dtype(name)
    import ml_dtypes  # this takes most of a second, so converting works on bare bits instead

    narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return narrow


def width(dtype: str) -> int:
    if dtype.startswith("float8"):
        return 1
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    def rows(self, start: int, stop: int) -> Array: ...

    def bits_of_rows(self, start: int, stop: int) -> Array:
        """The same bytes as `rows`, in an array of any dtype of their width."""

    def transposed(self) -> "Tensor": ...


@dataclass(frozen=True)
class FileTensor:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None
    """The strides in elements, or None for row-major order."""

    @property
    def steps(self) -> tuple[int, ...]:
        return self.strides or self._row_major

    @property
    def _row_major(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def span(self) -> int:
        """How many elements lie between the first and the last."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.steps, strict=True))

    def transposed(self) -> "FileTensor":
        return replace(self, shape=self.shape[::-1], strides=self.steps[::-1])

    def as_matrix(self) -> "FileTensor":
        """A stack of matrices, as their rows one after another."""
        if len(self.shape) > 2 and self.steps != self._row_major:
            raise InputError(f"{self.path} has experts out of order. Save it as safetensors.")
        rows = (math.prod(self.shape[:-1]), self.shape[-1])
        return replace(self, shape=rows, strides=None) if len(self.shape) > 2 else self

    def whole(self) -> Array:
        return self.rows(0, self.shape[0])

    def rows(self, start: int, stop: int) -> Array:
        return self.bits_of_rows(start, stop).view(numpy_dtype(self.dtype))

    def bits_of_rows(self, start: int, stop: int) -> Array:
        dtype = np.dtype(f"u{width(self.dtype)}")
        if self.steps != self._row_major:
            raw = np.memmap(self.path, dtype, "r", self.offset, self.span)
            steps = [step * dtype.itemsize for step in self.steps]
            view = np.lib.stride_tricks.as_strided(raw, self.shape, steps)
            return np.array(view[start:stop], order="C")
        data = np.empty((stop - start) * self.steps[0] * dtype.itemsize, np.uint8)
        first = self.offset + start * self.steps[0] * dtype.itemsize
        with self.path.open("rb") as file:
            file.seek(first)
            if file.readinto(data.data) < data.size:
                raise truncated(self.path)
        return data.view(dtype).reshape(stop - start, *self.shape[1:])


def blocks(tensor: Tensor) -> Iterator[Array]:
    """A tensor's values in float32, a few rows at a time."""
    count = tensor.shape[0]
    for start in range(0, count, _BLOCK_ROWS):
        yield tensor.rows(start, min(start + _BLOCK_ROWS, count)).astype(np.float32)


def same_values(a: Tensor, b: Tensor, limit: int | None = None) -> bool:
    """Whether two tensors agree in their first `limit` blocks, up to rounding if dtypes differ."""
    slack = 0 if a.dtype == b.dtype else 2**-8
    pairs = islice(zip(blocks(a), blocks(b), strict=True), limit)
    return a.shape == b.shape and all(np.allclose(x, y, slack, slack**3) for x, y in pairs)


def truncated(path: Path) -> InputError:
    return InputError(f"{path} is truncated or damaged. Delete it and download it again.")
