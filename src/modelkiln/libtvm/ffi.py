"""Calls TVM's functions through libtvm_ffi, which must be loaded.

TVM's own binding is compiled for one version of Python. This one runs on any, so a GPU kit can go
from one machine to another. The numbers and layouts are those of tvm/ffi/c_api.h.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from modelkiln.errors import KilnError

_NONE, _INT, _BOOL, _FLOAT, _POINTER, _DTYPE, _DEVICE, _C_STRING = 0, 1, 2, 3, 4, 5, 6, 8
_SHORT_STRING, _FIRST_OBJECT, _STRING, _ARRAY = 11, 64, 65, 71
_VALUE = struct.Struct("=iI8s")
_Result = ctypes.c_char * _VALUE.size
_HEADER = 24
DTYPES = ("int", "uint", "float")

_process = ctypes.CDLL(None)


class TvmError(KilnError):
    """What TVM's runtime, or a library, raised."""


@dataclass(frozen=True)
class Plain:
    """A value that Python has no type for."""

    kind: int
    data: bytes


def device(kind: int) -> Plain:
    return Plain(_DEVICE, struct.pack("=ii", kind, 0))


def dtype(name: str) -> Plain:
    family = name.rstrip("0123456789")
    return Plain(_DTYPE, struct.pack("=BBH", DTYPES.index(family), int(name[len(family) :]), 1))


def pointer(address: int) -> Plain:
    return Plain(_POINTER, struct.pack("=Q", address))


CPU_KIND, GPU_KIND = 1, 2
CPU, GPU = device(CPU_KIND), device(GPU_KIND)


class Object:
    """A counted reference to one of TVM's objects. A function can be called."""

    def __init__(self, address: int) -> None:
        self.address, self._handle = address, ctypes.c_void_p(address)
        self._release = _process.TVMFFIObjectDecRef  # at exit, this module's names may be gone

    def __del__(self) -> None:
        self._release(self._handle)

    def keep(self) -> None:
        """Keep the object alive for as long as the process lasts."""
        _process.TVMFFIObjectIncRef(self._handle)

    def fields(self, layout: str) -> tuple[Any, ...]:
        """The first fields after the object's header, read with a `struct` layout."""
        size = struct.calcsize(layout)
        return struct.unpack(layout, ctypes.string_at(self.address + _HEADER, size))

    def __call__(self, *arguments: object) -> Any:
        """Call the function. A tuple goes as a shape, and a list goes and returns as an array."""
        return _unpack(*self.call(*arguments))

    def call(self, *arguments: object) -> tuple[Any, ...]:
        """Call the function, and return the raw kind, length and data of its result."""
        return _VALUE.unpack(self.bound(*arguments)().raw)

    def bound(self, *arguments: object) -> "Callable[[], ctypes.Array[ctypes.c_char]]":
        """A call whose arguments are packed already, since that takes longer than some kernels."""
        held = [_prepare(argument) for argument in arguments]
        packed = ctypes.create_string_buffer(b"".join(map(_pack, held)))

        def run() -> "ctypes.Array[ctypes.c_char]":
            result = _Result()
            _require(_process.TVMFFIFunctionCall(self._handle, packed, len(held), result))
            return result

        return run


def array(items: Sequence[object]) -> Object:
    *_, address = function("ffi.Array").call(*items)
    return Object(*struct.unpack("=Q", address))


def _prepare(value: object) -> object:
    if isinstance(value, tuple):
        return function("ffi.Shape")(*value)
    if isinstance(value, list):
        return array(value)
    if isinstance(value, str):
        return ctypes.create_string_buffer(value.encode(errors="surrogateescape"))
    return value


def _pack(value: Any) -> bytes:
    if isinstance(value, Plain):
        return _VALUE.pack(value.kind, 0, value.data)
    if isinstance(value, Object):
        kind = ctypes.c_int32.from_address(value.address + 8).value
        return struct.pack("=iIQ", kind, 0, value.address)
    if isinstance(value, ctypes.Array):
        return struct.pack("=iIQ", _C_STRING, 0, ctypes.addressof(value))
    if isinstance(value, float):
        return struct.pack("=iId", _FLOAT, 0, value)
    kind = _NONE if value is None else _BOOL if isinstance(value, bool) else _INT
    return struct.pack("=iIq", kind, 0, value or 0)


def _unpack(kind: int, length: int, data: bytes) -> Any:
    (number,) = struct.unpack("=q", data)
    if kind == _SHORT_STRING:
        return data[:length].decode()
    if kind < _FIRST_OBJECT:
        return {_NONE: None, _INT: number, _BOOL: bool(number)}[kind]
    found = Object(number)
    if kind == _STRING:
        return ctypes.string_at(*found.fields("PN")).decode()
    if kind == _ARRAY:
        count = function("ffi.ArraySize")(found)
        return [function("ffi.ArrayGetItem")(found, index) for index in range(count)]
    return found


def _require(status: int) -> None:
    if status:
        raised = ctypes.c_void_p()
        _process.TVMFFIErrorMoveFromRaised(ctypes.byref(raised))
        error = Object(raised.value or 0)
        message = ctypes.string_at(*error.fields("PNPN")[2:]).decode(errors="replace")
        raise TvmError(f"TVM said: {message.strip()[:1500]}")


def find(name: str) -> Object | None:
    """The runtime's function of that name, if it has one."""
    text, found = ctypes.create_string_buffer(name.encode()), ctypes.c_void_p()
    key = struct.pack("PN", ctypes.addressof(text), len(text.value))
    _require(_process.TVMFFIFunctionGetGlobal(key, ctypes.byref(found)))
    return Object(found.value) if found.value else None


@cache
def function(name: str) -> Object:
    if found := find(name):
        return found
    raise TvmError(f"This TVM runtime has no {name}. Install modelkiln's `serve` extra.")


def function_names() -> list[str]:
    listing = function("ffi.FunctionListGlobalNamesFunctor")()
    return [listing(index) for index in range(listing(-1))]
