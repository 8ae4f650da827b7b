"""Makes the tokenizer.json that gives transformers' ids, from whichever files a model has."""

import json
import re
from pathlib import Path
from typing import Any

from modelkiln._util import text
from modelkiln.errors import InputError
from modelkiln.source.tokenizer_settings import TokenizerSettings, token_id

SPACE = "\u2581"
STRIP_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
Json = dict[str, Any]


def parts(tokenizer: Json, key: str) -> list[Json]:
    """The steps of a tokenizer's "normalizer" or "decoder"."""
    whole = tokenizer.get(key) or {}
    return list(whole[f"{key}s"]) if whole.get("type") == "Sequence" else [whole]


def from_json(tokenizer: Json, settings: TokenizerSettings) -> Json:
    """A tokenizer.json, with the space before a word where transformers' Llama class puts it."""
    byte_level = any(part.get("type") == "ByteLevel" for part in parts(tokenizer, "decoder"))
    if settings.kind != "Llama" or byte_level or tokenizer["model"].get("type", "BPE") != "BPE":
        return tokenizer
    prefix = settings.given.get("add_prefix_space") is not False
    scheme = "never" if not prefix else "always" if settings.given.get("legacy") else "first"
    return tokenizer | {
        "normalizer": None,
        "pre_tokenizer": _metaspace(scheme),
        "decoder": _piece_decoder(prefix),
    }


def _metaspace(scheme: str) -> Json:
    return {
        "type": "Metaspace",
        "replacement": SPACE,
        "add_prefix_space": scheme != "never",  # tokenizers before 0.19 requires it
        "prepend_scheme": scheme,
        "split": False,
    }


def _piece_decoder(prefix: bool) -> Json:
    steps: list[Json] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    steps += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefix:
        steps.append(STRIP_SPACE)
    return {"type": "Sequence", "decoders": steps}


def _read_sentencepiece(path: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2 as schema

    data = path.read_bytes()
    text.refuse_lfs_pointer(path, data)
    try:
        return schema.ModelProto.FromString(data)
    except DecodeError:
        raise InputError(f"{path} is not a SentencePiece model. Add a tokenizer.json.") from None


def _piece_model(model: Any, *, own_class: bool) -> Any:
    """SentencePiece's model in tokenizers. Llama's and Gemma's merge by id, others by score."""
    from tokenizers import models

    pieces, training = model.pieces, model.trainer_spec
    if training.model_type != training.BPE and not own_class:
        scores = [(piece.piece, piece.score) for piece in pieces]
        return models.Unigram(scores, training.unk_id, training.byte_fallback)
    ids = {piece.piece: number for number, piece in enumerate(pieces)}
    ordinary = [p for p in pieces if p.type == p.NORMAL and " " not in p.piece]
    ranked = ordinary if own_class else sorted(ordinary, key=lambda p: -p.score)
    splits = ((p.piece[:i], p.piece[i:]) for p in ranked for i in range(1, len(p.piece)))
    return models.BPE(
        ids,
        [(left, right) for left, right in splits if left in ids and right in ids],
        unk_token=pieces[training.unk_id].piece,
        fuse_unk=True,
        byte_fallback=training.byte_fallback,
        ignore_merges=not own_class and any(p.type == p.USER_DEFINED for p in pieces),
    )


def from_sentencepiece(path: Path, settings: TokenizerSettings) -> Json:
    from tokenizers import AddedToken, Regex, Tokenizer, normalizers

    model, own_class = _read_sentencepiece(path), settings.kind in ("Llama", "Gemma")
    tokenizer, normal = Tokenizer(_piece_model(model, own_class=own_class)), model.normalizer_spec
    prefix = normal.add_dummy_prefix and not own_class
    everywhere = prefix and settings.given.get("legacy", True)
    steps: list[Any] = []
    if normal.precompiled_charsmap and not own_class:
        steps.append(normalizers.Precompiled(normal.precompiled_charsmap))
    if normal.remove_extra_whitespaces and not own_class:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z"), ""))
        steps.append(normalizers.Replace(Regex(" +"), " "))
    if everywhere:
        steps.append(normalizers.Prepend(SPACE))
    steps.append(normalizers.Replace(" ", SPACE))
    tokenizer.normalizer = normalizers.Sequence(steps)
    defined = [p.piece for p in model.pieces if p.type == p.USER_DEFINED]
    special = [p.piece for p in model.pieces if p.type in (p.CONTROL, p.UNKNOWN)]
    whole = [AddedToken(piece, normalized=False, special=True) for piece in special]
    tokenizer.add_tokens(whole + [AddedToken(p, normalized=False) for p in defined if own_class])

    made = json.loads(tokenizer.to_str()) | {"decoder": _piece_decoder(prefix)}
    splitters = [_metaspace("first")] if prefix and not everywhere else []
    if defined and not own_class:
        words = {"Regex": "|".join(map(re.escape, sorted(defined, key=len, reverse=True)))}
        split = {"type": "Split", "pattern": words, "behavior": "Isolated", "invert": False}
        splitters.append(split)
    if splitters:
        made["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splitters}
    return from_json(made, settings)


def from_merges(folder: Path, settings: TokenizerSettings) -> Json:
    """The tokenizer.json of vocab.json and merges.txt, which splits words as its class does."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    if settings.kind not in ("", "GPT2", "GPTNeoX", "Qwen2"):
        raise InputError(
            f"vocab.json and merges.txt do not say how a {settings.kind}Tokenizer splits text. "
            "Save the tokenizer again with transformers, which writes a tokenizer.json."
        )
    ids = {piece: token_id(n) for piece, n in text.read_json(folder / "vocab.json").items()}
    lines = text.read_text(folder / "merges.txt").splitlines()
    merges = [(a, b) for a, _, b in (line.partition(" ") for line in lines) if a + b in ids and b]
    try:
        tokenizer = Tokenizer(models.BPE(ids, merges))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(error) from None
    prefix, qwen = bool(settings.given.get("add_prefix_space")), settings.kind == "Qwen2"
    tokenizer.pre_tokenizer = bytewise = pre_tokenizers.ByteLevel(prefix, use_regex=not qwen)
    if qwen:
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, bytewise])
    if qwen or settings.kind == "GPTNeoX":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([token for token in ("<|endoftext|>",) if token in ids])
    return dict(json.loads(tokenizer.to_str()))


def from_wordpiece(path: Path, settings: TokenizerSettings) -> Json:
    """The tokenizer.json of BERT's vocab.txt."""
    from tokenizers import BertWordPieceTokenizer

    if settings.kind != "Bert":
        raise InputError(
            "vocab.txt says how only a BertTokenizer splits text. Save the tokenizer again with "
            "transformers, which writes a tokenizer.json."
        )
    lines, given = text.read_text(path).removesuffix("\n").split("\n"), settings.given
    tokenizer = BertWordPieceTokenizer(
        {line.removesuffix("\r"): number for number, line in enumerate(lines)},
        lowercase=given.get("do_lower_case", True),
        strip_accents=given.get("strip_accents"),
        handle_chinese_chars=given.get("tokenize_chinese_chars", True),
    )
    return dict(json.loads(tokenizer.to_str()))


def bos_post_processor(content: str, number: int) -> Json:
    """The post-processor that puts this token first."""
    first = {"SpecialToken": {"id": content, "type_id": 0}}
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [first, a],
        "pair": [first, a, first, b],
        "special_tokens": {content: {"id": content, "ids": [number], "tokens": [content]}},
    }


def for_engines(tokenizer: Json) -> Json:
    """A tokenizer.json with no truncation or padding, and merges as text, which older MLC needs."""
    made: Json = tokenizer | {key: None for key in ("truncation", "padding") if tokenizer.get(key)}
    merges = made["model"].get("merges")
    # A piece with a space in it has no such form.
    if merges and not any(isinstance(pair, str) or " " in "".join(pair) for pair in merges):
        made["model"] = made["model"] | {"merges": [" ".join(pair) for pair in merges]}
    return made
