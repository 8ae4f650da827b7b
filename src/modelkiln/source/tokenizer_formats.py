"""Makes a tokenizer.json from older files, so that special tokens in a prompt stay whole."""

import json
from pathlib import Path
from typing import Any

from modelkiln._util import text
from modelkiln.errors import InputError

SPACE = "\u2581"


def from_sentencepiece(path: Path) -> dict[str, Any]:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2 as schema
    from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

    data = path.read_bytes()
    text.refuse_lfs_pointer(path, data)
    try:
        model = schema.ModelProto.FromString(data)
    except DecodeError:
        raise InputError(f"{path} is not a SentencePiece model. Add a tokenizer.json.") from None
    pieces, training, normal = model.pieces, model.trainer_spec, model.normalizer_spec
    if training.model_type == training.BPE:
        ids = {piece.piece: number for number, piece in enumerate(pieces)}
        ordinary = sorted((p for p in pieces if p.type == p.NORMAL), key=lambda p: -p.score)
        splits = ((p.piece[:i], p.piece[i:]) for p in ordinary for i in range(1, len(p.piece)))
        merges = [(left, right) for left, right in splits if left in ids and right in ids]
        unknown = pieces[training.unk_id].piece
        core: Any = models.BPE(
            ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=training.byte_fallback
        )
    else:
        scores = [(piece.piece, piece.score) for piece in pieces]
        core = models.Unigram(scores, training.unk_id, training.byte_fallback)
    tokenizer = Tokenizer(core)
    prefix = normal.add_dummy_prefix
    tokenizer.normalizer = normalizers.Sequence(
        (
            [normalizers.Precompiled(normal.precompiled_charsmap)]
            if normal.precompiled_charsmap
            else []
        )
        + [normalizers.Prepend(SPACE)] * prefix
        + [normalizers.Replace(" ", SPACE)]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", 1, 0)] * prefix
    )
    whole = [p for p in pieces if p.type in (p.CONTROL, p.UNKNOWN, p.USER_DEFINED)]
    tokenizer.add_tokens(
        [AddedToken(p.piece, normalized=False, special=p.type != p.USER_DEFINED) for p in whole]
    )
    return dict(json.loads(tokenizer.to_str()))


def from_merges(folder: Path) -> dict[str, Any]:
    """GPT-2's byte-level pair of files."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    ids = text.read_json(folder / "vocab.json")
    lines = text.decode((folder / "merges.txt").read_bytes()).splitlines()
    merges = [(a, b) for a, _, b in (line.partition(" ") for line in lines) if a + b in ids and b]
    tokenizer = Tokenizer(models.BPE(ids, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([token for token in ("<|endoftext|>",) if token in ids])
    return dict(json.loads(tokenizer.to_str()))
