"""Finds a model's tensors in its safetensors or PyTorch files."""

import json
import math
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

from modelkiln._util import text
from modelkiln._util.tensors import FileTensor, truncated, width
from modelkiln.errors import InputError
from modelkiln.source.torch_file import read_torch_file

_MAX_HEADER = 100_000_000
_DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


def from_header(path: Path, header: Mapping[str, Any], start: int = 0) -> dict[str, FileTensor]:
    """The tensors that a safetensors header lists. Their data begins at `start`."""
    tensors, spans = {}, []
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        begin, end = entry["data_offsets"]
        if not all(type(n) is int and n >= 0 for n in (begin, end, *entry["shape"])):
            raise _malformed(path, f"the offsets and shape of {name} are not all whole numbers")
        dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
        tensor = tensors[name] = FileTensor(path, start + begin, tuple(entry["shape"]), dtype)
        if entry["dtype"] in _DTYPES and end - begin != math.prod(tensor.shape) * width(dtype):
            raise _malformed(path, f"the offsets of {name} do not fit its shape")
        spans.append((begin, end, name))
    for (_, end, first), (begin, _, second) in pairwise(sorted(spans)):
        if begin < end:
            raise _malformed(path, f"{first} and {second} overlap")
    return tensors


def _malformed(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Fetch or save it again.")


def read_header(file: IO[bytes], path: Path, size: int) -> dict[str, FileTensor]:
    """The tensors of a safetensors file of `size` bytes, from a stream at its start."""
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, _MAX_HEADER)))
        tensors = from_header(path, header, 8 + length)
        end = max((header[name]["data_offsets"][1] for name in tensors), default=0)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise truncated(path) from error
    if 8 + length + end > size:
        raise truncated(path)
    return tensors


def read_file(path: Path) -> dict[str, FileTensor]:
    with path.open("rb") as file:
        text.refuse_lfs_pointer(path, file.read(64))
        if path.suffix != ".safetensors":
            return read_torch_file(path)
        file.seek(0)
        return read_header(file, path, path.stat().st_size)


def joined(files: Mapping[str, Mapping[str, FileTensor]]) -> dict[str, FileTensor]:
    """The tensors of all of a checkpoint's files."""
    stored: dict[str, FileTensor] = {}
    for file, tensors in files.items():
        if twice := sorted(stored.keys() & tensors.keys()):
            raise InputError(
                f"{twice[0]} is in both {stored[twice[0]].path.name} and {file}, so these shards "
                "are not of one checkpoint. Save it again into an empty folder."
            )
        stored |= tensors
    return stored
