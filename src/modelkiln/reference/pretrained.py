"""Lays a source out as a folder for `from_pretrained`."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from modelkiln._util import text
from modelkiln._util.machine import require_disk
from modelkiln._util.tensors import FLOATS, width
from modelkiln.errors import CheckError
from modelkiln.reference.process import with_torch
from modelkiln.source import Source, checkpoint, packed, tekken
from modelkiln.source.adapted import AdaptedSource
from modelkiln.source.base import (
    ADAPTER_FILES,
    PROCESSOR_FILES,
    TEKKEN_FILE,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
)
from modelkiln.source.packed.layer import model_dtype
from modelkiln.source.tensor_names import unwrapped


@dataclass(frozen=True)
class Pretrained:
    model: Path
    dtype: str | None = None
    """The dtype of most of the weights, or None if they are not laid out."""
    adapter: Path | None = None
    renamed: dict[str, str] = field(default_factory=dict)
    """The tensors whose names have a wrapper's prefix, which transformers does not take off."""


def _lay(source: Source, names: list[str], folder: Path) -> Path:
    """Put files into a folder: weights as links, and text as UTF-8, which transformers needs."""
    folder.mkdir(exist_ok=True)
    present = [name for name in names if name in source.files]
    fetched = source.fetch(present).absolute() if present else folder
    for name in present:
        (folder / name).parent.mkdir(exist_ok=True)
        if name.endswith((".model", ".safetensors", ".bin")):
            (folder / name).symlink_to(fetched / name)
        else:
            (folder / name).write_bytes(source.read_text(name).encode())
    return folder


def _lay_tekken(source: Source, folder: Path) -> None:
    """Put tekken.json into a folder, with what transformers would need mistral-common to know."""
    content, name = source.read_json(TEKKEN_FILE), "tokenizer_config.json"
    listed = {"special_tokens": tekken.special_tokens(content)}
    text.write_json(folder / TEKKEN_FILE, content | listed)
    text.write_json(folder / name, tekken.SETTINGS | source.read_json(name))


def is_dequantized(config: dict[str, Any]) -> bool:
    """Whether laying out a source's weights takes a copy of them in floats."""
    return packed.method(config) in packed.FORMATS.keys() - {"gptq"}


def _write_floats(places: dict[str, Path], config: dict[str, Any], dtype: str, to: Path) -> None:
    from modelkiln.reference import dequantized

    try:
        dequantized.write(places, config["quantization_config"], dtype, to)
    except (MemoryError, OSError):
        raise
    except Exception as error:  # torch and the library raise every kind
        raise CheckError(
            f"compressed-tensors cannot dequantize this source ({type(error).__name__}: "
            f"{str(error)[:400]}), so nothing can vouch for the build. Use the base model, or "
            "force a run with KILN_QUALITY=false."
        ) from error


def _dequantize(source: Source, folder: Path) -> None:
    fetched = source.fetch(source.weight_files).absolute()
    stored = checkpoint.joined({n: checkpoint.read_file(fetched / n) for n in source.weight_files})
    dtype, places = model_dtype(stored), {name: tensor.path for name, tensor in stored.items()}
    count = sum(math.prod(t.shape) for t in packed.unpacked(stored, source.config).values())
    require_disk(folder, count * width(dtype), "Free some, or point KILN_SCRATCH at a larger disk.")
    folder.mkdir()
    call = partial(_write_floats, places, source.config, dtype, folder)
    with_torch(call, "Dequantizing the source")


def _lay_floats(source: Source, floats: Path, model: Path) -> list[str]:
    """Put a packed source's weights into `model` as floats. Returns the names of their files."""
    if not floats.exists():
        _dequantize(source, floats)
    config = text.read_json(model / "config.json")
    config.pop("quantization_config", None)
    text.write_json(model / "config.json", config)
    names = sorted(path.name for path in floats.iterdir())
    for name in names:
        (model / name).symlink_to(floats.absolute() / name)
    return names


def lay_out(
    source: Source, folder: Path, *, weights: bool, floats: Path | None = None
) -> Pretrained:
    """Lay a source out under `folder`, with links that may last only as long as `source`.

    transformers cannot unpack GPTQ by itself, so such weights are left out. Other packed weights
    are dequantized into `floats`, which the sources that have one base may share.
    """
    names = ["config.json", *TOKENIZER_FILES, *TEMPLATE_FILES, *PROCESSOR_FILES]
    model = _lay(source, [*names, *source.sentence_files], folder / "model")
    if source.uses_tekken:
        _lay_tekken(source, model)
    if not weights or packed.method(source.config) == "gptq":
        return Pretrained(model)
    source.make_room()
    if is_dequantized(source.config):
        laid = _lay_floats(source, floats or folder / "floats", model)
    else:
        _lay(source, laid := source.weight_files, model)
    files = {name: checkpoint.read_file(model / name) for name in laid}
    first, *others = files
    usual = "model.safetensors" if first.endswith(".safetensors") else "pytorch_model.bin"
    if others:
        weight_map = {key: name for name, tensors in files.items() for key in tensors}
        text.write_json(model / f"{usual}.index.json", {"metadata": {}, "weight_map": weight_map})
    else:
        (model / first).rename(model / usual)
    counts: Counter[str] = Counter()
    for tensor in (t for tensors in files.values() for t in tensors.values() if t.dtype in FLOATS):
        counts[tensor.dtype] += math.prod(tensor.shape)
    adapter = None
    if isinstance(source, AdaptedSource):
        adapter = _lay(source.adapter, [ADAPTER_FILES[0], source.adapter_file], folder / "adapter")
    renamed = {k: unwrapped(k) for tensors in files.values() for k in tensors if unwrapped(k) != k}
    return Pretrained(model, counts.most_common(1)[0][0], adapter, renamed)
