"""Finds which of a model's files hold its weights, and refuses a model that has two sets."""

import re
from typing import Any, Protocol

from modelkiln._util import text
from modelkiln._util.tensors import FLOATS, FileTensor, same_values
from modelkiln.errors import InputError
from modelkiln.source.tensor_names import bare

INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d{1,5})(\.safetensors|\.bin)")
_CONSOLIDATED = re.compile(r"consolidated.*\.(safetensors|pth)")
_LAYER = re.compile(
    r"(layers|h)\.\d+\.(self_attn|attn|attention\.(dense|query)|mlp)|encoder\.layer"
)
"""A layer's tensor as transformers names it, and not as Meta's or Mistral's own files do."""


class Files(Protocol):
    """The part of a Source from which its weight files are chosen."""

    label: str
    files: frozenset[str]
    is_local: bool
    is_shared: bool

    def header(self, name: str) -> dict[str, FileTensor] | None: ...

    def read_json(self, name: str) -> dict[str, Any]: ...


def weight_files(source: Files) -> list[str]:
    safe = _listed(source, INDEXES[0])
    pickled = [] if safe else _listed(source, INDEXES[1])
    if safe and source.is_shared:
        return safe  # it is what transformers loads, and no user could tidy the rest away
    others = [
        name
        for name in sorted(source.files - {*safe, *pickled})
        if name.endswith(".safetensors") and _has_layers(source, name, spare=bool(safe or pickled))
    ]
    if chosen := safe or pickled:
        rivals = others or (_differing_pickle(source, safe) if safe and source.is_local else [])
        if rivals:
            raise _two_sets(source, chosen, rivals)
        return chosen
    shards = (name for name in sorted(source.files) if _SHARD.fullmatch(name))
    unlisted = others or [name for name in shards if not _CONSOLIDATED.fullmatch(name)]
    if not unlisted:
        refuse_consolidated(source)
        raise InputError(
            f"{source.label} has no weights: neither model.safetensors, pytorch_model.bin nor an "
            "index of shards. Give the model in Hugging Face's format, not GGUF or ONNX."
        )
    chosen = _series(source, unlisted[0])  # quantizing tools name their files as they please
    if rivals := [name for name in unlisted if name not in chosen]:
        raise _two_sets(source, chosen, rivals)
    return chosen


def refuse_consolidated(source: Files) -> None:
    """Refuse a source that has Mistral's or Meta's own files in place of Hugging Face's."""
    if found := sorted(filter(_CONSOLIDATED.fullmatch, source.files)):
        raise InputError(
            f"{source.label} has {text.some(found, 2)}, in Mistral's or Meta's own format, which "
            "modelkiln does not read. Give the model in Hugging Face's format, with config.json "
            "and model.safetensors or its shards. transformers' convert_mistral_weights_to_hf.py "
            "and convert_llama_weights_to_hf.py make those."
        )


def _listed(source: Files, index: str) -> list[str]:
    """The files that a shard index lists, or the single file that stands in its place."""
    single = list(source.files & {index.removesuffix(".index.json")})
    if index not in source.files:
        return single
    weight_map = source.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index} of {source.label} has no weight_map. Fetch it again.")
    shards = sorted({str(name) for name in weight_map.values()})
    missing = [name for name in shards if name not in source.files]
    if single and (source.is_shared or missing == shards):
        return single
    if single and single != shards:
        raise _two_sets(source, single, shards)
    if missing:
        raise InputError(f"{source.label} lacks {text.some(missing)}, which {index} lists. Add it.")
    return shards


def _series(source: Files, name: str) -> list[str]:
    """All the shards of the series that a name such as model-00001-of-00003.bin belongs to."""
    if (shard := _SHARD.fullmatch(name)) is None:
        return [name]
    stem, number, count, suffix = shard.groups()
    names = [f"{stem}-{n:0{len(number)}}-of-{count}{suffix}" for n in range(1, int(count) + 1)]
    if missing := [name for name in names if name not in source.files]:
        raise InputError(f"{source.label} lacks the shard {text.some(missing)}. Add it.")
    return names


def _has_layers(source: Files, name: str, *, spare: bool) -> bool:
    """Whether a file holds layers' weights. A `spare` one may be unreadable, as an LFS pointer."""
    try:
        header = source.header(name) or {}
    except InputError:
        if spare:
            return False
        raise
    return any(_LAYER.match(bare(key)) for key in header if "lora_" not in key)


def _differing_pickle(source: Files, chosen: list[str]) -> list[str]:
    """The PyTorch files, if their weights differ from those of the chosen safetensors.

    A clone from the Hub has both kinds, alike, and saving into it replaces only one.
    """
    try:
        pickled = _listed(source, INDEXES[1])
        theirs = _floats(source, pickled)
    except InputError:
        return []  # one that cannot be read is no set of weights
    ours = _floats(source, chosen) if theirs else {}
    alike = all(same_values(ours[name], theirs[name], 1) for name in ours.keys() & theirs.keys())
    return [] if alike else pickled


def _floats(source: Files, files: list[str]) -> dict[str, FileTensor]:
    found = (item for file in files for item in (source.header(file) or {}).items())
    return {bare(name): t for name, t in found if t.dtype in FLOATS and len(t.shape) == 2}


def _two_sets(source: Files, first: list[str], second: list[str]) -> InputError:
    return InputError(
        f"{source.label} holds two sets of weights: {text.some(first, 2)}, and "
        f"{text.some(second, 2)}. Move away the one that is not meant."
    )
