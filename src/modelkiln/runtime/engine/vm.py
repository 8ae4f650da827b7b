"""A library in TVM's virtual machine, and the tensors that it takes."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln._util.gpu import find_gpu
from modelkiln._util.tensors import Array
from modelkiln.errors import InputError
from modelkiln.libtvm import ffi, loading

_POOLED, _FREE_MEMORY = 2, 15
_DL_TENSOR = "PiiiBBHP"
"""The layout of a DLTensor: its data, device, number of axes, dtype and shape."""


def builtin(name: str) -> ffi.Object:
    return ffi.function(f"vm.builtin.{name}")


def shape_of(tensor: ffi.Object) -> tuple[int, ...]:
    *_, axes, _, _, _, shape = tensor.fields(_DL_TENSOR)
    return tuple((ctypes.c_int64 * axes).from_address(shape))


def address_of(tensor: ffi.Object) -> int:
    """Where a tensor that is no view lies in its device's memory."""
    return int(tensor.fields(_DL_TENSOR)[0])


def view(tensor: ffi.Object, shape: Sequence[int], dtype: str, offset: int = 0) -> Any:
    """Part of a tensor's memory, from `offset` bytes on, as another tensor."""
    create = ffi.function("runtime.TVMTensorCreateView")
    return create(tensor, tuple(shape), ffi.dtype(dtype), offset)


def to_numpy(tensor: ffi.Object) -> Array:
    *_, code, bits, _, _ = tensor.fields(_DL_TENSOR)
    values: Array = np.empty(shape_of(tensor), f"{ffi.DTYPES[code]}{bits}")
    if values.size:
        copy = ffi.function("runtime.TVMTensorCopyToBytes")
        copy(tensor, ffi.pointer(values.ctypes.data), values.nbytes)
    return values


def load_runtime(*, gpu: bool) -> None:
    loading.load_runtime()
    if gpu:
        found = find_gpu()
        if found is None:
            raise InputError("No NVIDIA GPU was found. Check the driver, or use a CPU library.")
        loading.load_cuda(found)


def free_gpu_memory() -> int:
    return int(ffi.function("runtime.GetDeviceAttr")(ffi.GPU_KIND, 0, _FREE_MEMORY))


class Vm:
    def __init__(self, library: Path, *, gpu: bool, threads: int) -> None:
        os.environ.setdefault("TVM_NUM_THREADS", str(threads))
        os.environ.setdefault("TVM_BIND_THREADS", "0")  # pinned threads collide between builds
        load_runtime(gpu=gpu)
        self.device = ffi.GPU if gpu else ffi.CPU
        self._functions: dict[str, ffi.Object] = {}
        self._module = ffi.function("ffi.ModuleLoadFromFile")(str(library.absolute()))
        self._module.keep()  # what its code made may outlive this
        self._module = self._find("vm_load_executable")()
        kinds = [ffi.GPU_KIND, ffi.CPU_KIND] if gpu else [ffi.CPU_KIND]
        self["vm_initialization"](*(n for kind in kinds for n in (kind, 0, _POOLED)))

    def _find(self, name: str) -> Any:
        found = ffi.function("ffi.ModuleGetFunction")(self._module, name, True)
        if found is None:
            raise InputError(f"The library has no function {name}. It is not an MLC model's.")
        return found

    def __getitem__(self, name: str) -> ffi.Object:
        if name not in self._functions:
            self._functions[name] = self._find(name)
        return self._functions[name]

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        allocate = ffi.function("runtime.TVMTensorAllocWithScope")
        return allocate(tuple(shape), ffi.dtype(dtype), self.device, None)

    def tensor(
        self, values: Any, dtype: str, room: ffi.Object | None = None, offset: int = 0
    ) -> Any:
        """Copy values to the device, into `room` if given: allocating on a GPU is slow."""
        array = np.ascontiguousarray(values, dtype)
        made = (
            self.empty(array.shape, dtype)
            if room is None
            else view(room, array.shape, dtype, offset)
        )
        if array.size:
            copy = ffi.function("runtime.TVMTensorCopyFromBytes")
            copy(made, ffi.pointer(array.ctypes.data), array.nbytes)
        return made

    def wait(self) -> None:
        """Wait until the device has done all that it was given."""
        ffi.function("runtime.Device_StreamSync")(self.device, 0)
