"""Arguments as Python's keyword arguments, as LFM2 writes them: `(city="Oslo", days=3)`.

Templates mix Python's literals with JSON's, so both are read. Some write a string in single quotes
with no escapes, so such a quote ends a string only where what follows could follow a string.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any

from modelkiln.runtime.chat.arguments.grammar import ArgumentsGrammar, unwritable
from modelkiln.runtime.chat.arguments.lark import either, other_than, quoted
from modelkiln.runtime.chat.arguments.nested import NestedReader
from modelkiln.runtime.chat.arguments.raw_text import raw_text
from modelkiln.runtime.chat.arguments.schema import Schema
from modelkiln.runtime.chat.arguments.syntax import Step, Syntax, in_json, to_json

_AFTER_STRING = r",:)\]}"
_STRING = rf"""/(?s)"([^"\\]|\\.)*"|'('*([^'\\{_AFTER_STRING}]|\\.)|[{_AFTER_STRING}])*'+/"""
_UNENDED = rf"/('*[^'{_AFTER_STRING}]|[{_AFTER_STRING}])*'*/"
"""The texts in which no single quote ends the string."""
_OTHER_KEY = r"""/"[^"\\\n]*"|'[^'\\\n]*'/"""
_KEYWORD = r"""[^\s\x1c-\x1f='")}][^=)\n]*"""
_COLON, _APOSTROPHE = "/: ?/", quoted("'")
_CODE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_PART_OF_CODE = re.compile(r"\\([xuU][0-9a-fA-F]*)?")
_ESCAPES = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True))


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{to_json(k)}: {_literal(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return to_json(value) if isinstance(value, str) else repr(value)


def _write(arguments: dict[str, Any]) -> str:
    return f"({', '.join(f'{key}={_literal(value)}' for key, value in arguments.items())})"


class _Reader(NestedReader):
    quotes = ('"', "'")

    def _bare_key(self, text: str) -> Step:
        key, equals, _ = text.partition("=")
        return (f"{to_json(key)}: ", len(key) + 1) if equals else None

    def _in_string(self, text: str) -> Step:
        if text[0] == "\\":
            return self._escape(text)
        if part := re.match(rf"[^\\{self.quote}]+", text):
            return in_json(part[0]), part.end()
        if self.quote == "'" and not re.match(f"'[{_AFTER_STRING}]", text):
            return ("'", 1) if text[1:] else None
        self.quote = ""
        return '"', 1

    def _escape(self, text: str) -> Step:
        """Read an escape. One that Python lacks stays as it is."""
        if code := _CODE.match(text):
            number = int(code[1][1:], 16)
            if number <= 0xFFFF:  # it may be half of a surrogate pair, which JSON joins
                return f"\\u{number:04x}", code.end()
            return chr(number) if number <= sys.maxunicode else in_json(code[0]), code.end()
        if _PART_OF_CODE.fullmatch(text):
            return None
        return in_json(_ESCAPES.get(text[1], text[:2])), 2


class _Grammar(ArgumentsGrammar):
    comma, python_words = "/, ?/", True

    def arguments(self, option: Schema) -> str:
        members = self.members(
            option,
            lambda name, node: f"{self._keyword(name)} {self.value(node)}",
            lambda listed, node: f"{self._other_keyword(listed)} {self.value(node)}",
            self.comma,
        )
        return f'"(" {members} ")"'

    def _keyword(self, name: str) -> str:
        if not re.fullmatch(_KEYWORD, name):
            raise unwritable(name)
        return quoted(f"{name}=")

    def _other_keyword(self, listed: Sequence[str]) -> str:
        return self.lark.ended(other_than("/[A-Za-z_][A-Za-z0-9_]*/", listed), "=")

    def string(self, option: Schema) -> str:
        if "enum" in option:
            spellings = (each for text in option["enum"] for each in _spellings(text))
            return self.lark.terminal(either(map(quoted, spellings)))
        if option.keys() == {"type"}:
            return self.lark.terminal(_STRING)
        # Keywords apply to what escapes stand for, so only JSON's quotes may have those here.
        text = raw_text(option, "\\", unenforced := set[str]())
        if unenforced:
            return self.json(option)
        plain = f"{_APOSTROPHE} ({text} & {_UNENDED}) {_APOSTROPHE}"
        return either([self.json(option), self.lark.terminal(plain)])

    def key(self, name: str) -> str:
        return f"{self.string({'enum': [name]})} {_COLON}"

    def other_key(self, listed: Sequence[str]) -> str:
        taken = [quote + name + quote for name in listed for quote in _Reader.quotes]
        return f"{self.lark.terminal(other_than(_OTHER_KEY, taken))} {_COLON}"


def _spellings(text: str) -> list[str]:
    """A string as JSON and Python write it, and in plain single quotes if they can hold it."""
    is_plain = not re.search(rf"\\|'[{_AFTER_STRING}]", text)
    return [to_json(text), f"'{text}'" if is_plain else repr(text)]


SYNTAX = Syntax("(", _write, _Reader, _Grammar.write)
