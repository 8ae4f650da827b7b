"""Arguments as Gemma 4 writes them: `{city:<|"|>Oslo<|"|>,days:3}`.

Keys are bare and sorted. A string lies between two of one token, and has no escapes.
"""

import re
from collections.abc import Iterable, Sequence

from modelkiln.runtime.chat.arguments.grammar import ArgumentsGrammar
from modelkiln.runtime.chat.arguments.lark import other_than, quoted
from modelkiln.runtime.chat.arguments.nested import NestedReader
from modelkiln.runtime.chat.arguments.raw_text import raw_text
from modelkiln.runtime.chat.arguments.schema import Schema
from modelkiln.runtime.chat.arguments.syntax import Step, Syntax, before_mark, in_json, to_json

_QUOTE = '<|"|>'
_BARE_KEY = r"[^\s\x1c-\x1f:)}<][^:}\n]*"


def _write(value: object) -> str:
    if isinstance(value, dict):
        members = (f"{key}:{_write(value[key])}" for key in sorted(value, key=str.lower))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else to_json(value)


class _Reader(NestedReader):
    quotes = (_QUOTE,)

    def _bare_key(self, text: str) -> Step:
        key, colon, _ = text.partition(":")
        return (f"{to_json(key)}: ", len(key) + 1) if colon else None

    def _in_string(self, text: str) -> Step:
        if text.startswith(_QUOTE):
            self.quote = ""
            return '"', len(_QUOTE)
        part = before_mark(text, _QUOTE)
        return (in_json(part), len(part)) if part else None


class _Grammar(ArgumentsGrammar):
    python_words = True  # some of its templates write None

    def arguments(self, option: Schema) -> str:
        return self.option(option)

    def order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=str.lower)

    def string(self, option: Schema) -> str:
        text = raw_text(option, _QUOTE, self.flat.unenforced)
        return f"{self.lark.literal(_QUOTE)} {self.lark.ended(text, _QUOTE)}"

    def key(self, name: str) -> str:
        if re.fullmatch(_BARE_KEY, name):
            return quoted(f"{name}:")
        return f'{self.string({"enum": [name]})} ":"'

    def other_key(self, listed: Sequence[str]) -> str:
        return self.lark.ended(other_than(f"/{_BARE_KEY}/", listed), ":")


SYNTAX = Syntax("{", _write, _Reader, _Grammar.write, _QUOTE)
