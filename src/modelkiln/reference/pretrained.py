"""Lays a source out as a folder for `from_pretrained`, without reading any weight's value."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln._util import text
from modelkiln._util.tensors import FLOATS
from modelkiln.source import Source, checkpoint, packed
from modelkiln.source.adapted import AdaptedSource
from modelkiln.source.base import ADAPTER_FILES, PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILES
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


def lay_out(source: Source, folder: Path, *, weights: bool) -> Pretrained:
    """Lay a source out under `folder`, with links that may last only as long as `source`.

    transformers cannot unpack GPTQ by itself, so such weights are left out.
    """
    names = ["config.json", *TOKENIZER_FILES, *TEMPLATE_FILES, *PROCESSOR_FILES]
    model = _lay(source, [*names, *source.sentence_files], folder / "model")
    if not weights or packed.method(source.config):
        return Pretrained(model)
    source.make_room()
    _lay(source, source.weight_files, model)
    files = {name: checkpoint.read_file(model / name) for name in source.weight_files}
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
