"""Arguments as Qwen3.5 writes them: `<parameter=city>`, `Oslo` and `</parameter>`, a line each.

A string is written as it is, and any other value as JSON, so only the schema tells them apart.
Where it allows both, a text that reads as another allowed type has that type.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from modelkiln.runtime.chat.arguments.grammar import (
    JSON_WORDS,
    ArgumentsGrammar,
    scalars,
    unwritable,
)
from modelkiln.runtime.chat.arguments.lark import either, other_than, quoted
from modelkiln.runtime.chat.arguments.raw_text import raw_text
from modelkiln.runtime.chat.arguments.schema import FlatSchema, Schema, Subschema, property_of
from modelkiln.runtime.chat.arguments.syntax import (
    Reader,
    Step,
    Syntax,
    before_mark,
    in_json,
    to_json,
)

_OPEN, _OPENED, _CLOSE, _END = "<parameter=", ">\n", "</parameter>", "</function>"
_AFTER = f"\n{_CLOSE}"
_HEAD = re.compile(rf"\n?(?:{_END}|{_OPEN}(.*){_OPENED})")
_INTEGER = "-?(0|[1-9][0-9]*)"
_LOOKS = {
    "null": "null|None",
    "boolean": "true|True|false|False",
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}
"""The texts that may be a value of each type but "string"."""
_UNLIKE = {"array": r"/([^\[](?s:.*))?/", "object": r"/([^{](?s:.*))?/"}
"""The other texts, with no negation, which beside a `maxLength` exhausts llguidance's lexer."""
_SPACE = r"/ |\n[ \t]{0,20}/?"


def _write(arguments: dict[str, Any]) -> str:
    texts = {k: v if isinstance(v, str) else to_json(v) for k, v in arguments.items()}
    return "".join(f"{_OPEN}{key}{_OPENED}{text}{_AFTER}\n" for key, text in texts.items()) + _END


def _types(flat: FlatSchema, objects: list[Schema], name: str) -> set[str]:
    """The types that a parameter has in any of these objects."""
    return {option["type"] for each in objects for option in flat.options(property_of(each, name))}


def _value(text: str, types: Collection[str]) -> str:
    """The JSON of a parameter's text."""
    value = JSON_WORDS.get(text, text)
    if "string" not in types:
        return value
    if any(re.fullmatch(_LOOKS[kind], text) for kind in types if kind in _LOOKS):
        with suppress(ValueError, RecursionError):
            json.loads(value, parse_constant=int)  # which refuses NaN
            return value
    return to_json(text)


class _Reader(Reader):
    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._count = 0
        self._types: set[str] | None = None
        """The types of the parameter that is being read, if one is."""

    def _step(self, text: str) -> Step:
        if self._types is None:
            return self._head(text)
        if self._types == {"string"}:
            return self._in_string(text)
        value, closed, _ = text.partition(_AFTER)
        if not closed:
            return None
        types, self._types = self._types, None
        return _value(value, types), len(value + closed)

    def _head(self, text: str) -> Step:
        if not (head := _HEAD.match(text)):
            return None
        if (name := head[1]) is None:
            self.done = True
            return "}" if self._count else "{}", head.end()
        flat = FlatSchema(self.schema)
        self._types = _types(flat, flat.options(self.schema), name)
        before, quote = ", " if self._count else "{", '"' if self._types == {"string"} else ""
        self._count += 1
        return f"{before}{to_json(name)}: {quote}", head.end()

    def _in_string(self, text: str) -> Step:
        """Read a part of a string. A model may leave out the line break before its end."""
        if end := next(filter(text.startswith, (_AFTER, _CLOSE)), None):
            self._types = None
            return '"', len(end)
        part = min(before_mark(text, _AFTER), before_mark(text, _CLOSE), key=len)
        return (in_json(part), len(part)) if part else None


class _Grammar(ArgumentsGrammar):
    """The values within a parameter's array or object are JSON."""

    comma, padding = f'"," {_SPACE}', _SPACE

    def string(self, option: Schema) -> str:
        return self.json(option)

    def key(self, name: str) -> str:
        return f"{quoted(to_json(name))} /: ?/"

    def other_key(self, listed: Sequence[str]) -> str:
        key = other_than(r'/"[^"\\\x00-\x1f]*"/', list(map(to_json, listed)))
        return f"{self.lark.terminal(key)} /: ?/"

    def arguments(self, option: Schema) -> str:
        members = self.members(option, self._listed, self._other, "")
        return f"{members} {self.lark.literal(_END)}"

    @cached_property
    def _objects(self) -> list[Schema]:
        return self.flat.options(self.schema)

    def _listed(self, name: str, node: Subschema) -> str:
        if "\n" in name:
            raise unwritable(name)
        value = self._value(node, _types(self.flat, self._objects, name))
        return f'{self.lark.literal(_OPEN)} {quoted(name + _OPENED)} {value} "\\n"'

    def _other(self, listed: Sequence[str], node: Subschema) -> str:
        """Any parameter that no object of the schema lists, since its types would be others."""
        listed = [*listed, *(name for each in self._objects for name in each.get("properties", ()))]
        name = self.lark.ended(other_than(r"/[^<>\n]+/", listed), _OPENED)
        value = self._value(node, _types(self.flat, self._objects, "\n"))
        return f'{self.lark.literal(_OPEN)} {name} {value} "\\n"'

    def _value(self, node: Subschema, types: set[str]) -> str:
        """The expression for a value and its closing tag, where the reader expects these types.

        A string and the scalars that it could be are one terminal, as a lexer never goes back.
        """
        options, texts, others = self.flat.options(node), [], []
        if types == {"string"} and options == [{"type": "string"}]:
            return self.lark.ended(raw_text(options[0], _CLOSE, self.flat.unenforced), _CLOSE)
        for option in options:
            kind = option["type"]
            if kind == "string":
                texts.append(self._text(option, options, types))
            elif "enum" in option or kind in ("boolean", "null"):
                texts.append(scalars(option, python=True))
            elif kind in ("integer", "number") and "string" in types:
                texts.append(f"/{_LOOKS[kind]}/")
                self.flat.unenforced |= option.keys() - {"type"}
            else:
                others.append(f"{self.option(option)} {self.lark.literal(_AFTER)}")
        return either([*others, self.lark.ended(either(texts), _AFTER)] if texts else others)

    def _text(self, string: Schema, options: list[Schema], types: set[str]) -> str:
        """A string's text, less what would be read as another type that it may not fit."""
        is_free = string == {"type": "string"}
        unfit = [
            _UNLIKE.get(kind, f"~/{look}/")
            for kind, look in _LOOKS.items()
            if kind in types and not (is_free and {"type": kind} in options)
        ]
        return " & ".join([raw_text(string, _CLOSE, self.flat.unenforced), *unfit])


SYNTAX = Syntax("<", _write, _Reader, _Grammar.write, f"{_OPEN}\n{_CLOSE}\n{_END}")
