"""Mistral's tekken.json: byte-level BPE as tiktoken ranks it, after a run of special tokens."""

import json
from base64 import b64decode
from collections.abc import Mapping
from typing import Any

SETTINGS = {
    "add_bos_token": True,
    "bos_token": "<s>",
    "eos_token": "</s>",
    "pad_token": "<pad>",
    "unk_token": "<unk>",
}
"""What mistral-common does for every such file, in the words of tokenizer_config.json."""
_UNLISTED = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""
"""The special tokens of a file that lists none, as only those up to version 7 may."""
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SPELLING = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - {*_PRINTABLE}))}
"""The characters that stand for the other bytes in a byte-level tokenizer.json."""


def special_tokens(tekken: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The entries of `special_tokens`, whether or not the file lists them."""
    if (listed := tekken.get("special_tokens")) is not None:
        return list(listed)
    if int((version := tekken["config"]["version"]).removeprefix("v")) > 7:
        raise ValueError(f"tekken.json of {version} has no special_tokens")
    return [{"rank": n, "token_str": token} for n, token in enumerate(_UNLISTED.split())]


def _require_ranks(entries: list[dict[str, Any]], count: int, key: str) -> None:
    if [entry["rank"] for entry in entries] != list(range(count)):
        raise ValueError(f"the ranks of {key} in tekken.json are not 0 to {count - 1}")


def from_tekken(tekken: Mapping[str, Any]) -> dict[str, Any]:
    """The tokenizer.json that gives mistral-common's ids."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    config, listed = tekken["config"], special_tokens(tekken)
    first, size = config["default_num_special_tokens"], config["default_vocab_size"]
    if not (type(first) is type(size) is int and 0 < first < size <= 2**22):
        raise ValueError(f"tekken.json gives {first!r} special tokens among {size!r}")
    ordinary = tekken["vocab"][: size - first]  # the file has more tokens than the model uses
    _require_ranks(listed, min(len(listed), first), "special_tokens")
    _require_ranks(ordinary, size - first, "vocab")
    special = [entry["token_str"] for entry in listed]
    special += [f"<SPECIAL_{number}>" for number in range(len(special), first)]
    spelled = (b64decode(entry["token_bytes"], validate=True) for entry in ordinary)
    pieces = [data.decode("latin-1").translate(_SPELLING) for data in spelled]
    ids = {piece: number for number, piece in enumerate([*special, *pieces])}
    if len(ids) < size:
        raise ValueError("tekken.json has a token twice")

    # tiktoken joins the two neighbours whose result has the lowest rank, however it is split.
    known, merges = set(pieces), []
    for piece in pieces:
        splits = ((piece[:at], piece[at:]) for at in range(1, len(piece)))
        pairs = (pair for pair in splits if known.issuperset(pair))
        merges += sorted(pairs, key=lambda pair: ids[pair[0]])
    try:
        words = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"the pattern of tekken.json: {error}") from None
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, bytewise])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return dict(json.loads(tokenizer.to_str()))
