"""Reconciles a model's tokenizer files with each other and with the size of its embedding."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln._util import text
from modelkiln.errors import InputError
from modelkiln.source import tokenizer_formats
from modelkiln.source.base import TOKENIZER_FILES, Source

_DUMMY = re.compile(r"<dummy\d+>")
Pairs = list[tuple[str, int]]


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: dict[str, Any]
    """The content of tokenizer.json, with every added token in it."""
    ids: dict[str, int]
    active_size: int
    """Ids from here on are padding."""
    bos: int | None
    eos: list[int]
    chat_template: str

    @property
    def info(self) -> dict[str, object]:
        """`tokenizer_info` in mlc-chat-config.json."""

        def parts(key: str) -> list[dict[str, Any]]:
            whole = self.tokenizer.get(key) or {}
            return list(whole[f"{key}s"]) if whole.get("type") == "Sequence" else [whole]

        methods = {"ByteLevel": "byte_level", "ByteFallback": "byte_fallback"}
        found = [methods[p["type"]] for p in parts("decoder") if p.get("type") in methods]
        prepend = {"type": "Prepend", "prepend": tokenizer_formats.SPACE}
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        return {
            "token_postproc_method": found[-1] if found else "byte_fallback",
            "prepend_space_in_encode": prepend in parts("normalizer"),
            "strip_space_in_decode": strip in parts("decoder"),
        }

    def write(self, source: Source, folder: Path) -> list[str]:
        """Copy the tokenizer's files, as UTF-8 whatever they were. Returns their names."""
        names = [n for n in TOKENIZER_FILES if n in source.files or n == "tokenizer.json"]
        for name in names:
            if name == "tokenizer.json":
                data = json.dumps(self.tokenizer, ensure_ascii=False).encode()
            else:
                data = (source.fetch([name]) / name).read_bytes()
                data = data if name == "tokenizer.model" else text.decode(data).encode()
            (folder / name).write_bytes(data)
        return names


def has_tokenizer(source: Source) -> bool:
    files = source.files
    return (
        bool({"tokenizer.json", "tokenizer.model"} & files) or {"vocab.json", "merges.txt"} <= files
    )


def _tokenizer(source: Source, folder: Path) -> dict[str, Any]:
    if not has_tokenizer(source):
        raise InputError(
            f"{source.label} has no tokenizer. Add tokenizer.json, tokenizer.model, or vocab.json "
            "and merges.txt."
        )
    if "tokenizer.json" in source.files:
        return source.read_json("tokenizer.json")
    if "tokenizer.model" in source.files:
        return tokenizer_formats.from_sentencepiece(folder / "tokenizer.model")
    return tokenizer_formats.from_merges(folder)


def read_vocabulary(source: Source, rows: int) -> Vocabulary:
    folder = source.fetch(source.small_files)
    tokenizer, settings = _tokenizer(source, folder), source.read_json("tokenizer_config.json")
    try:
        vocab = tokenizer["model"]["vocab"]
        base = dict(vocab) if isinstance(vocab, dict) else {p[0]: i for i, p in enumerate(vocab)}
        own = [(t["content"], int(t["id"])) for t in tokenizer.get("added_tokens") or []]
        listed = (settings.get("added_tokens_decoder") or {}).items()
        extra = [(token["content"], int(number)) for number, token in listed]
        if source.read_json("added_tokens.json"):
            content = text.decode((folder / "added_tokens.json").read_bytes())
            extra += [(token, int(n)) for token, n in json.loads(content, object_pairs_hook=list)]
        _refuse_conflicts(base, own, extra, rows, source.label)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The tokenizer files of {source.label} are malformed ({error!r}). Fetch them again."
        ) from None
    ids = base | dict(own) | dict(extra)
    active = 1 + max((n for token, n in ids.items() if not _DUMMY.fullmatch(token)), default=0)
    if early := [token for token, n in ids.items() if n < active and _DUMMY.fullmatch(token)]:
        raise InputError(
            f"{source.label} has padding before real tokens, where it cannot be masked: "
            f"{text.some(early)}. Move it to the end of the vocabulary."
        )
    lacking = sorted((n, token) for token, n in set(extra) - set(own) if n < active)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": token, **flags, "special": True} for n, token in lacking]
    tokenizer["added_tokens"] = sorted(
        [*(tokenizer.get("added_tokens") or []), *added], key=lambda t: t["id"]
    )

    named = source.read_json("special_tokens_map.json") | {k: v for k, v in settings.items() if v}
    configs = [source.read_json("generation_config.json"), source.config]
    bos = _special_ids("bos", named, configs, ids, active)
    return Vocabulary(
        tokenizer,
        ids,
        active,
        bos[0] if bos else None,
        _special_ids("eos", named, configs, ids, active),
        text.decode((folder / "chat_template.jinja").read_bytes())
        if "chat_template.jinja" in source.files
        else str(settings.get("chat_template") or ""),
    )


def _special_ids(
    kind: str,
    named: dict[str, Any],
    configs: list[dict[str, Any]],
    ids: dict[str, int],
    active: int,
) -> list[int]:
    """The tokenizer's own token first, then those of the first config that gives any."""
    token = named.get(f"{kind}_token")
    found = (
        [ids.get(str(token.get("content") if isinstance(token, dict) else token))] if token else []
    )
    given: Any = next(
        (c[f"{kind}_token_id"] for c in configs if c.get(f"{kind}_token_id") is not None), []
    )
    found += given if isinstance(given, list) else [given]
    return list(dict.fromkeys(n for n in found if isinstance(n, int) and 0 <= n < active))


def _refuse_conflicts(
    base: dict[str, int], own: Pairs, extra: Pairs, rows: int, label: str
) -> None:
    added = {*own, *extra}
    numbers: dict[str, set[int]] = defaultdict(set)
    tokens: dict[int, set[str]] = defaultdict(set)
    for token, number in added:
        numbers[token] |= {number, base.get(token, number)}
        tokens[number].add(token)
    for token, number in base.items():
        if number in tokens:
            tokens[number].add(token)
    duplicates = [f"{t!r} (ids {sorted(ns)})" for t, ns in sorted(numbers.items()) if len(ns) > 1]
    duplicates += [f"id {n} ({sorted(ts)})" for n, ts in sorted(tokens.items()) if len(ts) > 1]
    duplicates += [
        f"{pair[0]!r} (listed twice)" for pair, count in Counter(own).items() if count > 1
    ]
    beyond = sorted({(n, t) for t, n in (*base.items(), *added) if not 0 <= n < rows})
    problems = []
    if duplicates:
        problems.append(f"duplicate tokens: {text.some(duplicates)}")
    if beyond:
        listing = text.some([f"{token!r} ({number})" for number, token in beyond])
        problems.append(f"ids past the embedding's {rows} rows: {listing}")
    if problems:
        raise InputError(
            f"The tokenizer of {label} has {'; and '.join(problems)}. Remove them from its files, "
            "or resize the embedding."
        )
