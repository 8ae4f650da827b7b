"""What each syntax of a tool call's arguments provides."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from modelkiln.runtime.chat.arguments.lark import Lark
from modelkiln.runtime.chat.arguments.schema import Schema

Step = tuple[str, int] | None
"""A piece of JSON and the length of the text that gave it, or None if more text is needed."""


class Reader(ABC):
    """Turns one call's arguments into a JSON object, as their text comes."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.done = schema, False

    def read(self, text: str) -> tuple[str, str]:
        """The JSON that a text makes final, and the rest of the text, which must come again."""
        pieces = []
        while text and not self.done and (step := self._step(text)):
            pieces.append(step[0])
            text = text[step[1] :]
        return "".join(pieces), text

    @abstractmethod
    def _step(self, text: str) -> Step:
        """Read the text's first element. After the last of the arguments, set `done`."""


class Syntax(NamedTuple):
    opening: str
    """The character with which arguments begin."""
    write: Callable[[dict[str, Any]], str]
    reader: Callable[[Schema], Reader]
    grammar: Callable[[Schema, Lark], str]
    """Adds the rules for arguments that conform to a schema, and returns their expression."""
    texts: str = ""
    """The syntax's own text, in which its tokens can be looked for."""


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def in_json(text: str) -> str:
    """A text as a part of a JSON string."""
    return to_json(text)[1:-1]


def before_mark(text: str, mark: str) -> str:
    """The text before a mark, or before an end that may yet become the mark."""
    before, found, _ = text.partition(mark)
    begun = 0 if found else max(n for n in range(len(mark)) if text.endswith(mark[:n]))
    return before[: len(before) - begun]
