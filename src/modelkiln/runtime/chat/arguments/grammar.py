"""Writes a schema's grammar for a syntax that has JSON's structure, and strings of its own."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from modelkiln.runtime.chat.arguments.lark import Lark, either, quoted
from modelkiln.runtime.chat.arguments.schema import (
    FlatSchema,
    Schema,
    SchemaError,
    Subschema,
    property_of,
)

_JSON_OPTIONS = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
_PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}
JSON_WORDS = {python: word for word, python in _PYTHON_WORDS.items()}
Member = Callable[[str, Subschema], str]
"""Gives the expression for a listed property, from its name and its subschema."""
OtherMember = Callable[[Sequence[str], Subschema], str]
"""Gives the expression for any other property, from the listed names and its subschema."""


def unwritable(text: str) -> SchemaError:
    """The error for a schema's name or constant that a syntax has no way to write."""
    return SchemaError(
        f"This model's format of calls cannot hold the schema's {text[:100]!r}. Change it."
    )


def scalars(option: Schema, *, python: bool) -> str:
    """A terminal's expression for booleans, null or listed numbers, also in `python`'s words."""
    values = [True, False] if option["type"] == "boolean" else [None]
    words = list(map(json.dumps, option.get("enum", values)))
    words += [_PYTHON_WORDS[word] for word in words if python and word in _PYTHON_WORDS]
    return either(map(quoted, words))


class ArgumentsGrammar(ABC):
    """The grammar of one tool's arguments. A syntax says how it writes strings and keys."""

    comma, padding = '","', ""
    """The expressions between two items, and just inside the brackets."""
    python_words = False
    """Whether True, False and None may stand for JSON's words."""

    def __init__(self, schema: Schema, lark: Lark) -> None:
        self.schema, self.flat, self.lark = schema, FlatSchema(schema), lark
        self._rules: dict[str, str] = {}
        self._unwritten = deque[tuple[str, list[Schema]]]()

    @classmethod
    def write(cls, schema: Schema, lark: Lark) -> str:
        """Add the rules for arguments that conform to a schema, and return their expression."""
        self = cls(schema, lark)
        start = either(map(self.arguments, self.flat.options(schema)))
        while self._unwritten:
            name, options = self._unwritten.popleft()
            lark.define(name, either(map(self.option, options)))
        lark.unenforced |= self.flat.unenforced
        return start

    @abstractmethod
    def arguments(self, option: Schema) -> str:
        """The expression for a call's arguments, which are this object."""

    @abstractmethod
    def string(self, option: Schema) -> str:
        """The expression for a string, with its quotes."""

    @abstractmethod
    def key(self, name: str) -> str:
        """The expression for a listed property's name in an object, with its colon."""

    @abstractmethod
    def other_key(self, listed: Sequence[str]) -> str:
        """The expression for any other property's name in an object, with its colon."""

    def order(self, names: Iterable[str]) -> list[str]:
        """The order in which a model writes properties."""
        return list(names)

    def value(self, node: Subschema) -> str:
        """The name of a subschema's rule. Its body is written later, so that it can recur."""
        if (text := json.dumps(node)) not in self._rules:
            self._rules[text] = self.lark.reserve()
            self._unwritten.append((self._rules[text], self.flat.options(node)))
        return self._rules[text]

    def option(self, option: Schema) -> str:
        """The expression for a value that fits one option."""
        kind, padding = option["type"], self.padding
        if kind == "string":
            return self.string(option)
        if kind == "array":
            return f'"[" {padding} {self._items(option)} "]"'
        if kind == "object":
            members = self.members(
                option,
                lambda name, node: f"{self.key(name)} {self.value(node)}",
                lambda listed, node: f"{self.other_key(listed)} {self.value(node)}",
                self.comma,
                padding,
            )
            return f'"{{" {padding} {members} "}}"'
        if "enum" in option or kind in ("boolean", "null"):
            return self.lark.terminal(scalars(option, python=self.python_words))
        return self.json(option)

    def json(self, option: Schema) -> str:
        """The expression for a number or a string as JSON has it."""
        return self.lark.json(option | {"x-guidance": _JSON_OPTIONS})

    def members(
        self, option: Schema, member: Member, other: OtherMember, comma: str, end: str = ""
    ) -> str:
        """The expression for an object's properties: the listed in order, and then any others."""
        required = option.get("required", ())
        listed = self.order(dict.fromkeys([*option.get("properties", ()), *required]))
        # `rest` follows some property. `first` is the same, where none has been written.
        firsts, rest = [], end
        if self.flat.options(node := option.get("additionalProperties", True)):
            each = self.lark.rule(other(listed, node))
            rest = self.lark.rule(f"({comma} {each})* {end}")
            firsts.append(f"{each} {rest}")
        may_be_empty = True
        for name in reversed(listed):
            if not self.flat.options(node := property_of(option, name)):
                self.flat.unenforced.update(["required"] if name in required else [])
                continue
            each = self.lark.rule(member(name, node))
            if name in required:
                firsts, may_be_empty = [], False
            firsts.append(f"{each} {rest}")
            rest = self.lark.rule(f"({comma} {each}){'' if name in required else '?'} {rest}")
        if not firsts:
            return ""
        return f"{either(firsts)}?" if may_be_empty else either(firsts)

    def _items(self, option: Schema) -> str:
        prefix, others = option.get("prefixItems", []), option.get("items", True)
        if isinstance(others, list):  # as drafts before 2020-12 have it
            prefix, others = others, option.get("additionalItems", True)
        nodes = [*(prefix or [others]), others]
        fitting = next((n for n, node in enumerate(nodes) if not self.flat.options(node)), None)
        limits = [int(limit) for limit in (fitting, option.get("maxItems")) if limit is not None]
        least, most = int(option.get("minItems", 0)), min(limits, default=None)
        if most is not None and most < least:
            self.flat.unenforced.add("minItems")
            least = most
        heads, rest = nodes[:-1][:most], ""
        if most is None or most > len(heads):
            count = f"{max(least - len(heads), 0)},{'' if most is None else most - len(heads)}"
            rest = f"({self.comma} {self.value(others)}){{{count}}}"
        for number, node in reversed(list(enumerate(heads))):
            before, after = (self.comma, "") if number else ("", self.padding)
            rest = self.lark.rule(f"{before} {self.value(node)} {rest} {after}")
            rest = rest if number < least else f"{rest}?"
        return rest
