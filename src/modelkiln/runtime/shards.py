"""Finds the tensors in MLC's weight shards."""

import json
from pathlib import Path
from typing import Any

from modelkiln._util.tensors import FileTensor
from modelkiln.errors import InputError

INDEX_NAMES = ("tensor-cache.json", "ndarray-cache.json")
"""The shards' index. TVM 0.22 and later open only the first name, and earlier ones the second."""


def is_weight_file(name: str) -> bool:
    return name in INDEX_NAMES or name.startswith("params_shard_")


def weight_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if is_weight_file(path.name)]


def read_shards(folder: Path, prefix: str = "") -> dict[str, FileTensor]:
    """Each tensor as it lies in its shard, where float32 is bfloat16.

    `prefix` stands before the names of the index and of its shards.
    """
    index = folder / (prefix + INDEX_NAMES[0])
    try:
        return locate(folder, json.loads(index.read_bytes())["records"], prefix)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read {index}: {error}. Pull the model again.") from None


def locate(folder: Path, shards: list[dict[str, Any]], prefix: str = "") -> dict[str, FileTensor]:
    tensors = {}
    for shard in shards:
        for record in shard["records"]:
            narrowed = (record["dtype"], record["format"]) == ("float32", "f32-to-bf16")
            tensors[record["name"]] = FileTensor(
                folder / (prefix + shard["dataPath"]),
                record["byteOffset"],
                tuple(record["shape"]),
                "bfloat16" if narrowed else record["dtype"],
            )
    return tensors
