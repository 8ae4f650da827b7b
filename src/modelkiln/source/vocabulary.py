"""Reconciles a model's tokenizer files with each other and with the size of its embedding."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln._util import text
from modelkiln.errors import InputError
from modelkiln.runtime.chat.prompter import load_tokenizer, start_tokens
from modelkiln.source import tekken, tokenizer_formats
from modelkiln.source.base import TEKKEN_FILE, TOKENIZER_FILES, WORDPIECE_FILE, Source
from modelkiln.source.tokenizer_settings import (
    Token,
    TokenizerSettings,
    added_token,
    read_settings,
    token_id,
)

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_DUMMY = re.compile(r"<dummy\d+>")
_PAD = re.compile(r"\W+pad(ding)?\W+", re.IGNORECASE)
Pairs = list[tuple[str, int]]


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: dict[str, Any]
    """The content of tokenizer.json, with every added token in it."""
    ids: dict[str, int]
    active_size: int
    """The number of real tokens. Ids from here on are padding."""
    bos: int | None
    eos: list[int]
    settings: TokenizerSettings
    dropped: list[str]
    """Tokens past the embedding, which nothing needs. Text that spells one stays text."""

    @cached_property
    def loaded(self) -> "Tokenizer":
        return load_tokenizer(json.dumps(self.tokenizer))

    @property
    def start(self) -> list[int]:
        """The tokens that transformers puts before a bare text, named in a config or not."""
        return start_tokens(self.loaded)

    @property
    def info(self) -> dict[str, object]:
        """`tokenizer_info` in mlc-chat-config.json."""
        decoders = tokenizer_formats.parts(self.tokenizer, "decoder")
        methods = {"ByteLevel": "byte_level", "ByteFallback": "byte_fallback"}
        found = [methods[p["type"]] for p in decoders if p.get("type") in methods]
        first = "".join(self.loaded.encode("a", add_special_tokens=False).tokens)
        return {
            "token_postproc_method": found[-1] if found else "byte_fallback",
            "prepend_space_in_encode": first.startswith(tokenizer_formats.SPACE),
            "strip_space_in_decode": tokenizer_formats.STRIP_SPACE in decoders,
        }

    def write(self, source: Source, folder: Path) -> list[str]:
        """Copy the tokenizer's files, as UTF-8 whatever they were. Returns their names."""
        names = [n for n in TOKENIZER_FILES if n in source.files or n == "tokenizer.json"]
        for name in names:
            if name == "tokenizer.json":
                data = json.dumps(self.tokenizer, ensure_ascii=False).encode()
            elif name == "tokenizer.model":
                data = (source.fetch([name]) / name).read_bytes()
            else:
                data = source.read_text(name).encode()
            (folder / name).write_bytes(data)
        return names


def _tokenizer(source: Source, settings: TokenizerSettings) -> dict[str, Any]:
    folder = source.fetch(source.small_files)
    if "tokenizer.json" in source.files:
        return tokenizer_formats.from_json(source.read_json("tokenizer.json"), settings)
    if "tokenizer.model" in source.files:
        return tokenizer_formats.from_sentencepiece(folder / "tokenizer.model", settings)
    if source.uses_tekken:
        return tekken.from_tekken(source.read_json(TEKKEN_FILE))
    if "merges.txt" not in source.files:
        return tokenizer_formats.from_wordpiece(folder / WORDPIECE_FILE, settings)
    return tokenizer_formats.from_merges(folder, settings)


def read_vocabulary(source: Source, rows: int) -> Vocabulary:
    if not source.has_tokenizer:
        raise InputError(
            f"{source.label} has no tokenizer. Add tokenizer.json, tokenizer.model, tekken.json, "
            "or vocab.json and merges.txt."
        )
    try:
        vocabulary = _read(source, rows)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The tokenizer files of {source.label} are malformed ({error!r}). Fetch them again."
        ) from None
    # tokenizers numbers added tokens itself, whatever the file says.
    added, loaded = vocabulary.tokenizer["added_tokens"], vocabulary.loaded
    for entry in added:
        content, number = entry["content"], entry["id"]
        if number < vocabulary.active_size and loaded.token_to_id(content) != number:
            raise InputError(
                f"The tokenizer of {source.label} has a gap in its ids, so {content!r} would get "
                f"{loaded.token_to_id(content)} in place of {number}. Add tokens for the ids "
                "before it."
            )
    return vocabulary


def _read(source: Source, rows: int) -> Vocabulary:
    settings = read_settings(source)
    tokenizer = tokenizer_formats.for_engines(_tokenizer(source, settings))
    vocab = tokenizer["model"]["vocab"]
    pieces = vocab.items() if isinstance(vocab, dict) else ((p[0], n) for n, p in enumerate(vocab))
    base = {piece: token_id(number) for piece, number in pieces}
    own = [added_token(entry) for entry in tokenizer.get("added_tokens") or []]
    added = _added_tokens(base, own, settings)
    unneeded = {settings.named.get(role) for role in ("pad", "unk", "sep", "cls", "mask")}
    unneeded -= {settings.named.get("bos"), settings.named.get("eos")}
    dropped = [
        content
        for content, entry in added.items()
        if entry["id"] >= rows and (content in unneeded or _PAD.fullmatch(content))
    ]
    own_pairs, extra_pairs = (
        [(t["content"], t["id"]) for t in tokens if t["content"] not in dropped]
        for tokens in (own, [*settings.numbered, *added.values()])
    )
    _refuse_conflicts(base, own_pairs, extra_pairs, rows, source.label)

    ids = base | dict(extra_pairs)
    active = 1 + max((n for piece, n in ids.items() if not _DUMMY.fullmatch(piece)), default=0)
    if early := [piece for piece, n in ids.items() if n < active and _DUMMY.fullmatch(piece)]:
        raise InputError(
            f"{source.label} has padding before real tokens, where it cannot be masked: "
            f"{text.some(early)}. Move it to the end of the vocabulary."
        )
    # Keys stay in their saved order, so that a file that was right keeps its bytes.
    as_saved = {t["content"]: t for t in tokenizer.get("added_tokens") or []}
    kept = [
        as_saved.get(t["content"], {}) | t
        for t in added.values()
        if t["id"] < active or (t in own and t["id"] < rows)
    ]
    tokenizer["added_tokens"] = sorted(kept, key=lambda t: t["id"])

    def active_ids(role: str) -> list[int]:
        found = _special_ids(role, source, ids.get(settings.named.get(role, "")), rows)
        return [number for number in found if 0 <= number < active]

    bos, eos, _ = map(active_ids, ("bos", "eos", "pad"))
    if bos and settings.given.get("add_bos_token") and "tokenizer.json" not in source.files:
        content = next(piece for piece, n in ids.items() if n == bos[0])
        tokenizer["post_processor"] = tokenizer_formats.bos_post_processor(content, bos[0])
    return Vocabulary(tokenizer, ids, active, bos[0] if bos else None, eos, settings, dropped)


def _added_tokens(
    base: dict[str, int], own: list[Token], settings: TokenizerSettings
) -> dict[str, Token]:
    """The added tokens by content. tokenizer_config.json wins, and then tokenizer.json."""
    listed = settings.numbered[: len(settings.given.get("added_tokens_decoder") or {})]
    added = {t["content"]: t for t in (*settings.numbered, *own, *listed)}
    by_default = (added_token(t, special=True) for t in settings.named.values() if t in base)
    free = 1 + max([*base.values(), *(t["id"] for t in added.values())], default=-1)
    for entry in (*settings.special, *by_default):
        if (content := entry["content"]) not in added:
            added[content] = {"id": base.get(content, free)} | entry
            free += content not in base
    return added


def _special_ids(role: str, source: Source, own: int | None, rows: int) -> list[int]:
    """A role's ids: the tokenizer's own, then those of the first config that gives any."""
    key, found = f"{role}_token_id", [] if own is None else [own]
    configs = {"generation_config.json": source.read_json("generation_config.json")}
    for name, config in (configs | {"config.json": source.config}).items():
        if config.get(key) is None:
            continue
        for number in config[key] if isinstance(config[key], list) else [config[key]]:
            # Nothing reads the padding's id, and many configs have -1.
            if type(number) is not int or not (0 <= number < rows or role == "pad"):
                raise InputError(
                    f"{name} of {source.label} has the {key} {number!r}, and ids are whole "
                    f"numbers below {rows}. Correct it."
                )
            found.append(number)
        break
    return list(dict.fromkeys(found))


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
    duplicates += [f"{t!r} (listed twice)" for (t, _), count in Counter(own).items() if count > 1]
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
